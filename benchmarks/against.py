"""Time this checkout beside an earlier commit, in turns, to see what a change has cost or saved.

FEDJAX_REC_DATA=... python benchmarks/against.py COMMIT [--million]

Both run in this environment, which must hold whatever the earlier commit imports.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import command, print_machine, print_table

ROOT = Path(__file__).parents[1]
ROUNDS = {
    "a round of the default, ML-100K": {"data": "ml-100k"},
    "a round of `fedmf`, `paper`, ML-100K": {"data": "ml-100k", "method": "fedmf", "preset": "paper", "rounds": 30},
}
MILLION = {"data.clients": 1_000_000, "data.items": 10_000, "rounds": 3}


def row(label, unit, pairs):
    then, now = map(statistics.median, zip(*pairs, strict=True))
    return [label, f"{then:.3f} {unit}", f"{now:.3f} {unit}", f"{then / now:.2f}×"]


def main(commit, scratch):
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "fedjax_rec"])
    subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)

    def both(keys, **options):
        return [command("run", keys, source=source, **options) for source in (scratch, ROOT)]

    print_machine()
    firsts = [both({"data": "ml-100k", "rounds": 10}, table=None) for _ in range(5)]
    rows = [row("ten rounds on ML-100K, empty cache", "s", [[run.seconds for run in pair] for pair in firsts])]
    for label, keys in ROUNDS.items():
        pairs = [both(keys, cache=str(Path(scratch, "compiled"))) for _ in range(3)]
        rows.append(row(label, "s", [[run.round_s for run in pair] for pair in pairs]))
    if "--million" in sys.argv:
        pair = both(MILLION)
        rows.append(row("a million clients: a round", "s", [[run.round_s for run in pair]]))
        rows.append(row("a million clients: the command", "s", [[run.seconds for run in pair]]))
        rows.append(row("a million clients: peak memory", "GB", [[run.peak_gb for run in pair]]))
    print_table(["Median", commit, "This checkout", "Gain"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], folder)
