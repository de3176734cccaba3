"""What clipping and noise add to a round of the default method on Amazon Video. About three minutes.

    FEDJAX_REC_DATA=... python benchmarks/privacy_cost.py

A run with no clip still measures its uploads' norms, so the baseline is compiled with the clip patched out.
"""

import time
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from measure import print_machine, print_table

import fedjax_rec as fr
from fedjax_rec.privacy.mechanisms import MECHANISMS


def compiled(data, keys):
    sim = fr.build(data=data, config=keys)
    state = sim.init(jax.random.key(0))
    jax.clear_caches()
    return [jax.jit(fr.Simulator.round, donate_argnums=1).lower(sim, state, sim.hyper).compile(), sim, state]


def seconds(run):
    step, sim, state = run
    start = time.perf_counter()
    run[2], _ = jax.block_until_ready(step(sim, state, sim.hyper))
    return time.perf_counter() - start


def main():
    fr.use_all_cores()
    print_machine()
    data, rows = fr.load("amazon-video"), []
    for name, mechanism in MECHANISMS.items():
        keys = {"privacy.mechanism": name}
        with patch.object(mechanism, "clip", lambda upload, bound: (upload, jnp.zeros(()))):
            bare = compiled(data, keys | {"privacy.noise": 0, "privacy.clip": 0, "privacy.damping": 0})
        runs = [bare, compiled(data, keys | {"privacy.damping": 0}), compiled(data, keys | {"privacy.damping": 0.7})]
        # In turn, so that a change in the machine's speed falls on all.
        without, *others = np.median([list(map(seconds, runs)) for _ in range(100)], axis=0)
        rows.append([f"`{name}`", f"{without:.3f} s", *(f"{s:.3f} s ({s / without - 1:+.0%})" for s in others)])
    print_table(["Mechanism", "A round without", "With clip and noise", "With damping too"], rows)


if __name__ == "__main__":
    main()
