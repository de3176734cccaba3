"""A sweep on ML-100K against separate commands; a sweep over numbers of clients; and vmap against a loop.

FEDJAX_REC_DATA=... python benchmarks/sweep.py

The sweep compiles cold. The separate commands find a warm cache.
"""

import tempfile
from pathlib import Path

from measure import command, print_machine, print_table

KEYS = {"data": "ml-100k", "rounds": 20}
GRID = ["--grid", "server.lr=0.02,0.05,0.1,0.2", "--grid", "privacy.noise=0,0.001", "--seeds", "1"]


def main():
    print_machine()
    with tempfile.TemporaryDirectory() as cache:
        swept = command("sweep", KEYS, *GRID, cache=cache, table="results.csv")
        compiled = len(list(Path(cache).glob("jit_advance_rounds-*-cache")))
        command("run", KEYS, cache=cache)
        seconds, gap = 0.0, 0.0
        for row in swept.table.to_dict("records"):
            single = command(
                "run", KEYS | {key: row[key] for key in ("server.lr", "privacy.noise", "seed")}, cache=cache
            )
            seconds += single.seconds
            gap = max(gap, *(abs(row[name] - value) for name, value in single.summary["test"].items()))
    print(f"\nThe sweep: {swept.seconds:.0f} s, with {compiled} compilation of the round.")
    print(f"{len(swept.table)} commands: {seconds:.0f} s. Ratio {swept.seconds / seconds:.2f}.")
    print(f"Largest difference in a test metric: {gap:.1e}.")

    keys = {"data.items": 10_000, "rounds": 10, "eval.every": 10}
    sizes = command("sweep", keys, "--grid", "data.clients=1000,3000,10000,30000", "--seeds", "1", table="results.csv")
    rows = []
    for run in sizes.runs:
        clients = run["data"]["users"]
        timings = run["timing"], command("run", keys | {"data.clients": clients}).summary["timing"]
        rows.append([f"{clients:,}", *(f"{x['compile_s']:.1f} s" for x in timings)])
        rows[-1] += [f"{x['round_s']:.3f} s" for x in timings]
    print_table(["Clients", "Compiling, in the sweep", "Alone", "A round, in the sweep", "Alone"], rows)

    rows = []
    for clients in (20, 200):
        keys = {"data.clients": clients, "data.items": 200, "rounds": 50, "eval.every": 50}
        looped, mapped = (
            command("sweep", keys, "--seeds", "8", "--together", count, table="results.csv").table["round_s"].median()
            for count in "18"
        )
        rows.append([clients, f"{looped * 1e3:.2f} ms", f"{mapped * 1e3:.2f} ms"])
    print_table(["Clients", "A round, in a loop", "With 8 runs vmapped"], rows)


if __name__ == "__main__":
    main()
