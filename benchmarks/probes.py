"""What measuring skew and gamma costs.

FEDJAX_REC_DATA=... python benchmarks/probes.py
"""

import time

import jax
import numpy as np
from measure import command, print_machine, print_table

import fedjax_rec as fr


def round_times(preset):
    """The two simulators take turns, so that a change in the machine's speed falls on both."""
    data = fr.load("ml-100k")
    sims = [
        fr.build("fedmf", data, preset=preset, probes=probes) for probes in ([], [fr.theory.Skew(), fr.theory.Gamma()])
    ]
    step = jax.jit(lambda sim, state: sim.round(state, sim.hyper)[0], donate_argnums=1)
    states, times = [sim.init(jax.random.key(0)) for sim in sims], [[], []]
    for _ in range(21):
        for i, sim in enumerate(sims):
            start = time.perf_counter()
            states[i] = jax.block_until_ready(step(sim, states[i]))
            times[i].append(time.perf_counter() - start)
    return np.median(times, axis=1)


def main():
    print_machine()
    keys = {"method": "fedmf", "data.clients": 100_000, "data.items": 10_000, "rounds": 4, "eval.every": 2}
    print(f"\n`fedjax-rec skew` on 100,000 clients: {command('skew', keys).peak_gb:.2f} GB at its peak.")
    fr.use_all_cores()
    times = {preset: round_times(preset) for preset in ("tuned", "paper")}
    rows = [[f"`{preset}`", f"{a:.3f} s", f"{b:.3f} s", f"{b / a:.2f}×"] for preset, (a, b) in times.items()]
    print_table(["`fedmf` on ML-100K", "A round", "With skew and gamma", "Ratio"], rows)


if __name__ == "__main__":
    main()
