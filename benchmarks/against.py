"""Time this checkout beside an earlier commit, in turns, to see what a change has cost or saved.

FEDJAX_REC_DATA=... python benchmarks/against.py COMMIT [--million]

Both run on the keys of the earlier commit's presets, and in this environment, which must hold whatever that imports.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import command, print_machine, print_table

ROOT = Path(__file__).parents[1]
TURNS = 3
ML_100K = {"data": "ml-100k"}
LARGE = {"data": "synthetic", "data.clients": 100_000, "data.items": 10_000, "rounds": 10}
GEL = ML_100K | {"method": "fedrecgel", "preset": "paper", "rounds": 100, "eval.every": 100}
WRITE_KEYS = "import fedjax_rec as fr, sys; fr.run(config=%r | {'rounds': 1, 'eval.users': 10}, out=sys.argv[1])"


def row(label, unit, pairs):
    then, now = map(statistics.median, zip(*pairs, strict=True))
    print(f"{label}: {pairs}", file=sys.stderr)
    return [label, f"{then:.3g} {unit}", f"{now:.3g} {unit}", f"{then / now:.2f}×"]


def main(commit, scratch):
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "fedjax_rec"])
    subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)

    def its_keys(name, keys):
        """The path of a config.toml that the earlier commit wrote."""
        subprocess.run([sys.executable, "-c", WRITE_KEYS % keys, name], cwd=scratch, check=True)
        return Path(scratch, name, "config.toml")

    def both(keys, file, **options):
        return [command("run", {"eval.users": 0} | keys, file, source=source, **options) for source in (scratch, ROOT)]

    def turns(measure, keys, file, **options):
        return [[getattr(run, measure) for run in both(keys, file, **options)] for _ in range(TURNS)]

    print_machine()
    cache = str(Path(scratch, "compiled"))
    small = its_keys("small", ML_100K)
    large = its_keys("large", {"data.items": 10_000})
    rows = [
        row("100 rounds on ML-100K, empty cache", "s", turns("seconds", {"rounds": 100}, small, table=None)),
        row("10 rounds on 100,000 clients, empty cache", "s", turns("seconds", LARGE, large, table=None)),
        row("a round on ML-100K", "s", turns("round_s", {"rounds": 100}, small, cache=cache)),
        row("a round of `fedrecgel`, `paper`", "s", turns("round_s", GEL, its_keys("gel", GEL), cache=cache)),
    ]

    # The runs differ only in 10 more evaluations. The first fills the cache.
    idle = LARGE | {"participation": 0.001, "rounds": 11}
    _, few, many = (both(idle | {"eval.every": every}, large, cache=cache, table=None) for every in (1, 11, 1))
    each = [(b.seconds - a.seconds) / 10 for a, b in zip(few, many, strict=True)]
    rows.append(row("an evaluation of 100,000 clients", "s", [each]))
    if "--million" in sys.argv:
        pair = both(LARGE | {"data.clients": 1_000_000, "rounds": 3}, large)
        rows.append(row("a million clients: a round", "s", [[run.round_s for run in pair]]))
        rows.append(row("a million clients: the command", "s", [[run.seconds for run in pair]]))
        rows.append(row("a million clients: peak memory", "GB", [[run.peak_gb for run in pair]]))
    print_table(["Median", commit, "This checkout", "Gain"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], folder)
