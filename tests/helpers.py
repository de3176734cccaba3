import subprocess
import sys

import jax
import numpy as np

SMALL = {"model.dim": 4, "engine.classes": 1}


def trained(sim, rounds, hyper=None, seed=0):
    state = sim.init(jax.random.key(seed))
    for _ in range(rounds):
        state, _ = sim.round(state, hyper or sim.hyper)
    return state


def parameters(sim, state):
    """Every parameter in the users' order, whatever the layout."""
    return jax.device_get(state.shared) | sim.private(state)


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), actual, expected)


def command(*arguments):
    """Run `fedjax-rec` in a process of its own."""
    words = [sys.executable, "-m", "fedjax_rec", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=600)


def settings(keys):
    return [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
