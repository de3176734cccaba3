"""Where the time of `fedmf`'s `paper` round on ML-100K goes, and how far that is from the machine's limits.

FEDJAX_REC_DATA=... python benchmarks/round_profile.py
"""

import re
import tempfile
import timeit
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from measure import print_machine, print_table

import fedjax_rec as fr

# The first pattern found in an operation's name or scope decides.
PARTS = {
    "waiting for the other device": "all-reduce",
    "scores and their gradients": "steps.*jvp",
    "Adam steps": "steps",
    "shuffling into minibatches": "shuffling",
    "drawing negatives": "sampling",
    "gathers, uploads, copies and the server": "",
}
FLOPS = 18  # for one number of a row in one step: 2 to score, 3 for the gradients, 13 for Adam


def fastest(function, *arguments):
    return min(timeit.repeat(lambda: jax.block_until_ready(function(*arguments)), number=1, repeat=8))


def shares(compiled, *arguments):
    operations = dict(re.findall(r"%(\S+) = (.*)", compiled.as_text()))
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch):
            jax.block_until_ready(compiled(*arguments))
        profile = jax.profiler.ProfileData.from_file(str(next(Path(scratch).rglob("*.xplane.pb"))))
    times = Counter()
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        if event.name in operations and not event.name.startswith(("while", "cond", "call")):
            text = event.name + "".join(re.findall(r'op_name="[^"]*"', operations[event.name]))
            times[next(part for part, pattern in PARTS.items() if re.search(pattern, text))] += event.duration_ns
    return {part: time / times.total() for part, time in times.most_common()}


def main():
    fr.use_all_cores()
    print_machine()
    data = fr.load("ml-100k")
    sim = fr.build("fedmf", data, preset="paper")
    state = sim.init(jax.random.key(0))
    compiled = jax.jit(lambda sim, state: sim.round(state, sim.hyper)).lower(sim, state).compile()
    seconds = fastest(compiled, sim, state)
    print_table(["Part", "Share"], [[part, f"{share:.0%}"] for part, share in shares(compiled, sim, state).items()])

    sizes = data.train.sizes
    free, steps = data.items - sizes, 10 * np.ceil(5 * sizes / 256)
    needed = (steps * (sizes + free * (1 - (1 - 1 / free) ** (4 * sizes)))).sum()
    widths = np.array([group.width for group in sim.classes])
    padded = steps @ widths[np.searchsorted([group.longest for group in sim.classes], sizes)]
    print(f"\n{seconds:.3f} s for {needed / 1e6:.1f} million row-steps, padded to {padded / 1e6:.1f} million.")

    square = jnp.ones((2048, 2048))
    peak = 2 * 2048**3 / fastest(jax.jit(jnp.matmul), square, square)
    # Adam takes a square root and a division for each number. This does nothing else, within one core's cache.
    x = jnp.full(8192, 1.5)
    divide = jax.jit(lambda x, y: jax.lax.fori_loop(0, 2000, lambda _, x: y / (jnp.sqrt(x) + y), x))
    rate = sim.mesh.size * 2000 * len(x) / fastest(divide, x, x)
    limits = {
        f"multiply-adds, at {peak / 1e9:.0f} GFLOP/s": 16 * needed * FLOPS / peak,
        "roots and divisions": 16 * needed / rate,
    }
    print_table(["Limit", "A round", "We take"], [[n, f"{s:.3f} s", f"{seconds / s:.1f}×"] for n, s in limits.items()])


if __name__ == "__main__":
    main()
