"""What each part of the round costs in time, as a ratio to the round without it.

FEDJAX_REC_DATA=... python benchmarks/parts.py
"""

import time

import jax
import numpy as np
from measure import print_machine, print_table

import fedjax_rec as fr

CLIPPED = {"privacy.clip": 1.0, "privacy.epsilon": 32}
PARTS = {
    "`upload.bits=4`": {"upload.bits": 4},
    "`upload.rank=4`": {"upload.rank": 4},
    "`upload.top=20`": {"upload.top": 20},
    "all three": {"upload.top": 20, "upload.rank": 4, "upload.bits": 4},
    "`upload.top=20` with feedback": {"upload.top": 20, "upload.feedback": True},
    "`laplace`": CLIPPED,
    "`gaussian`": CLIPPED | {"privacy.mechanism": "gaussian"},
    "`privunit`": CLIPPED | {"privacy.mechanism": "privunit"},
    "`central-gaussian` with `privacy.clip_quantile`": CLIPPED
    | {"privacy.mechanism": "central-gaussian", "privacy.clip_quantile": 0.5},
}


def round_seconds(data, settings, turns):
    """The median for each setting. They take turns, so that a change in the machine's speed falls on all."""
    sims = [fr.build(data=data, **keys) for keys in settings]
    states, step = [sim.init(jax.random.key(0)) for sim in sims], jax.jit(fr.Simulator.round, donate_argnums=1)

    def timed(i):
        start = time.perf_counter()
        states[i], _ = jax.block_until_ready(step(sims[i], states[i], sims[i].hyper))
        return time.perf_counter() - start

    return np.median([list(map(timed, range(len(sims)))) for _ in range(1 + turns)][1:], axis=0)


def parts():
    plain, *others = round_seconds(
        fr.load("ml-100k"), [{"method": "fedmf"} | keys for keys in ({}, *PARTS.values())], 30
    )
    rows = [[name, f"{x:.3f} s", f"{x / plain:.2f}×"] for name, x in zip(PARTS, others, strict=True)]
    print_table(["`fedmf` on ML-100K, with", "A round", f"Of the plain {plain:.3f} s"], rows)


if __name__ == "__main__":
    fr.use_all_cores()
    print_machine()
    parts()
