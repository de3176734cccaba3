"""What measuring skew and gamma costs.

FEDJAX_REC_DATA=... python benchmarks/probes.py
"""

import math
import time
from functools import partial

import jax
import numpy as np
from measure import command, print_machine, print_table

import fedjax_rec as fr
from fedjax_rec.runs.results.by_client import ByClient
from fedjax_rec.runs.training.programs import compile_rounds, stretches


def round_times(preset):
    """The runs take turns, so that a change in the machine's speed falls on all."""
    data, probes = fr.load("ml-100k"), [fr.theory.Skew(), fr.theory.Gamma()]
    plain, measured = (fr.build("fedmf", data, preset=preset, probes=x) for x in ([], probes))
    everyone = np.arange(data.users)
    runs = []
    for sim, watched in ((plain, None), (measured, None), (measured, everyone)):
        get_ready = partial(sim.init, jax.random.key(0))
        advance, state = compile_rounds(sim, sim.hyper, None, False, False, get_ready, watched)
        runs.append(stretches(advance, state, 0, math.inf))
    kept, times = ByClient(), [[], [], []]
    for round in range(31):
        for run, own in zip(runs, times, strict=True):
            start = time.perf_counter()
            if by_user := next(run)[1].by_user:
                kept.add(round, everyone, {name: x[0] for name, x in by_user.items()})
            own.append(time.perf_counter() - start)
    return np.median(times, axis=1)


def main():
    print_machine()
    keys = {"method": "fedmf", "data.clients": 100_000, "data.items": 10_000, "rounds": 4, "eval.every": 2}
    print(f"\n`fedjax-rec skew` on 100,000 clients: {command('skew', keys).peak_gb:.2f} GB at its peak.")
    fr.use_all_cores()
    rows = []
    for preset in ("tuned", "paper"):
        plain, measured, kept = round_times(preset)
        rows.append([f"`{preset}`", f"{measured / plain:.2f}×", f"{kept / measured:.2f}×"])
    print_table(["`fedmf` on ML-100K", "Skew and gamma, of a plain round", "Keeping each client's, of that"], rows)


if __name__ == "__main__":
    main()
