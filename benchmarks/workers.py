"""What workers gain, and what a run costs their driver:  python benchmarks/workers.py"""

import tempfile
import time

import psutil
from measure import command, print_machine, print_table

import fedjax_rec as fr

RUNS = 1000

if __name__ == "__main__":
    print_machine()
    keys = {"method": "fedmf", "rounds": 20}
    grid = "--grid", "model.dim=4,8,12,16,20,24,28,32"
    seconds = [command("sweep", keys, *grid, "--workers", str(x), table=None).seconds for x in (0, 2)]
    print_table(
        ["8 settings that each compile", "No workers", "Two", "Gain"],
        [["", *(f"{x:.1f} s" for x in seconds), f"{seconds[0] / seconds[1]:.2f}×"]],
    )

    tiny = {"method": "fedmf", "data.clients": 20, "data.items": 30, "model.dim": 2, "rounds": 1}
    marks = []

    def mark(row):
        marks.append(sum(psutil.Process().cpu_times()[:2]))

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        fr.sweep(config=tiny, seeds=RUNS, workers=2, out=folder, callback=mark)
    each = (marks[-1] - marks[0]) / (RUNS - 1)
    print(f"\n{RUNS:,} tiny runs take {time.perf_counter() - start:.0f} s.")
    print(f"Each costs the driver {1000 * each:.1f} ms of a core.")
