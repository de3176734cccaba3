"""Time this checkout beside an earlier commit, in turns, to see what a change has cost or saved.

FEDJAX_REC_DATA=... python benchmarks/against.py COMMIT [--turns N] [--classes] [--million]

Both run on the keys of the earlier commit's presets, and in this environment, which must hold whatever that imports.
`--classes` adds a round in size classes, and an evaluation.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import ROOT, checked_out, command, print_machine, print_table

ML_100K = {"data": "ml-100k", "rounds": 100}
LARGE = {"data": "synthetic", "data.clients": 100_000, "data.items": 10_000, "rounds": 10}
SHORT = {"data": "synthetic", "data.clients": 8000, "data.items": 4000, "rounds": 4}
GEL = ML_100K | {"method": "fedrecgel", "preset": "paper", "eval.every": 100}
WRITE_KEYS = "import fedjax_rec as fr, sys; fr.run(config=%r | {'rounds': 1, 'eval.users': 10}, out=sys.argv[1])"
COMPILE = """
import gc, sys, time, jax, fedjax_rec as fr
fr.use_all_cores()
jax.config.update("jax_enable_compilation_cache", False)
jax.config.update("jax_traceback_in_locations_limit", 0)  # these two as in the command
gc.set_threshold(50_000)
sim = fr.build(config=sys.argv[1], **%r)
state = sim.init(jax.random.key(0))
start = time.perf_counter()
jax.jit(lambda sim, state: sim.round(state, sim.hyper), donate_argnums=1).lower(sim, state).compile()
print(time.perf_counter() - start)
"""


def row(label, unit, pairs):
    then, now = map(statistics.median, zip(*pairs, strict=True))
    print(f"{label}: {pairs}", file=sys.stderr)
    return [label, f"{then:.3g} {unit}", f"{now:.3g} {unit}", f"{then / now:.2f}×"]


def main(asked, scratch):
    sources = checked_out(asked.commit, scratch), ROOT

    def its_keys(name, keys):
        """The path of a config.toml that the earlier commit wrote."""
        subprocess.run([sys.executable, "-c", WRITE_KEYS % keys, name], cwd=scratch, check=True)
        return Path(scratch, name, "config.toml")

    def both(keys, file, **options):
        return [command("run", {"eval.users": 0} | keys, file, source=source, **options) for source in sources]

    def turns(measure, keys, file, **options):
        return [[getattr(run, measure) for run in both(keys, file, **options)] for _ in range(asked.turns)]

    def compiling(keys, file):
        words = [sys.executable, "-c", COMPILE % keys, file]
        return [[float(subprocess.check_output(words, cwd=source)) for source in sources] for _ in range(asked.turns)]

    print_machine()
    cache = str(Path(scratch, "compiled"))
    small = its_keys("small", ML_100K)
    large = its_keys("large", {"data.items": 10_000})
    rows = [
        row("the command, 100 rounds on ML-100K", "s", turns("seconds", ML_100K, small, table=None)),
        row("the command, 10 rounds on 100,000 clients", "s", turns("seconds", LARGE, large, table=None)),
        row("compiling for 100 rounds on ML-100K", "s", compiling(ML_100K, small)),
        row("compiling for 100 rounds on 100,000 clients", "s", compiling(LARGE | {"rounds": 100}, large)),
        row("a round on ML-100K", "s", turns("round_s", ML_100K, small, cache=cache)),
        row("a round of four, on 8,000 clients", "s", turns("round_s", SHORT, large, cache=cache)),
    ]
    if asked.classes:
        rows.append(
            row("a round of `fedrecgel`, `paper`", "s", turns("round_s", GEL, its_keys("gel", GEL), cache=cache))
        )
        # The runs differ only in 10 more evaluations. The first fills the cache.
        idle = LARGE | {"participation": 0.001, "rounds": 11}
        _, few, many = (both(idle | {"eval.every": every}, large, cache=cache, table=None) for every in (1, 11, 1))
        each = [(b.seconds - a.seconds) / 10 for a, b in zip(few, many, strict=True)]
        rows.append(row("an evaluation of 100,000 clients", "s", [each]))
    if asked.million:
        pair = both(LARGE | {"data.clients": 1_000_000, "rounds": 3}, large)
        rows.append(row("a million clients: a round", "s", [[run.round_s for run in pair]]))
        rows.append(row("a million clients: the command", "s", [[run.seconds for run in pair]]))
        rows.append(row("a million clients: peak memory", "GB", [[run.peak_gb for run in pair]]))
    print_table(["Median", asked.commit, "This checkout", "Gain"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--classes", action="store_true")
    parser.add_argument("--million", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), folder)
