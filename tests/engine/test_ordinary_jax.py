"""Code that could deadlock XLA's threads. Each runs in a process of its own, so that a hang fails one test alone."""

import subprocess
import sys

import pytest
from helpers import mostly_slow

START = """
import jax, jax.numpy as jnp, numpy as np, fedjax_rec as fr
fr.use_all_cores()
data = fr.load("synthetic", {"data.clients": 300, "data.items": 200})
"""
LAPACK = """
def solved(p):
    p = jnp.tile(p, 4)
    matrix = jnp.outer(p, p) + jnp.eye(64)
    corner = matrix[:16, :16]
    q, r = jnp.linalg.qr(corner)
    errors = [
        jnp.linalg.eigh(corner)[0][-1] - (1 + p[:16] @ p[:16]),
        jnp.linalg.svd(corner)[1][0] - (1 + p[:16] @ p[:16]),
        jnp.abs(q @ r - corner).max(),
        jnp.abs(jnp.linalg.solve(matrix, p) - p / (1 + p @ p)).max(),
    ]
    return jnp.abs(jnp.array(errors)).max()

class Solving(fr.methods.FedMF):
    def update(self, params, client):
        client.measures["in_method"] = solved(params["p"])
        return super().update(params, client)

class Part(fr.uploads.UploadTransform):
    def apply(self, upload, state, client):
        client.measures["in_part"] = solved(upload.values["Q"][0])
        return upload, state

keys = {"upload.transforms": [Part], "probes": [lambda view: {"in_probe": solved(view.local["p"])}]}
result = fr.run(Solving, data, keys, rounds=3)
print(bool((result.history[["in_method", "in_part", "in_probe"]] < 1e-4).all(axis=None)))
"""
LOOP = """
sim = fr.build("fedmf", data, {"client.epochs": 1, "model.dim": 2, "participation": 0.1})
step = jax.jit(lambda sim, state: sim.round(state, sim.hyper))
first = state = sim.init(jax.random.key(0))
for _ in range(1000):
    state, metrics = step(sim, state)
with jax.debug_nans(True):
    pass
loss_at = jax.jit(lambda rate: sim.round(first, {"client.lr": rate})[1]["loss"])
losses = [loss_at(rate) for rate in np.linspace(0.1, 1, 200)]
noisy = jax.jit(lambda sim, state: (jax.debug.callback(lambda: None), sim.round(state, {})[0])[1])
for _ in range(200):
    state = noisy(sim, state)
try:
    with jax.debug_nans(True):
        [jax.jit(jnp.log)(x) for x in (1.0, 1.0, -1.0)]
except FloatingPointError:  # JAX's own use of the hook still works
    print(int(state.round) == 1200 and bool(np.isfinite(losses).all()))
"""


def finishes(program, start=START):
    done = subprocess.run([sys.executable, "-c", start + program], capture_output=True, text=True, timeout=150)
    assert done.stdout.endswith("True\n"), done.stderr


def test_lapack_in_a_method_a_part_and_a_probe():
    finishes(LAPACK)


@pytest.mark.slow
def test_lapack_on_one_device():
    finishes(LAPACK, START.replace("fr.use_all_cores()", ""))


def test_a_python_loop_over_ones_own_jit():
    finishes(LOOP)


@pytest.mark.parametrize(
    "removal",
    mostly_slow(
        [
            "from jax._src import api; del api._nan_check_posthook",
            "import sys, flax.linen, optax, chex; sys.modules['jax._src.interpreters.mlir'] = None",
        ],
        "from jax._src import api; del api._nan_check_posthook",
    ),
)
def test_without_a_private_name_of_jax_a_run_takes_one_device_and_says_why(removal):
    start = START.replace("fr.use_all_cores()", "fr.use_all_cores(2)")
    program = f"import jax\n{removal}\n{start}\nprint([fr.run('popularity', data).sim.mesh.size for _ in range(2)])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=150)
    assert done.stdout == "[1, 1]\n", done.stderr
    [line] = done.stderr.splitlines()
    assert line.startswith("Running on one CPU device: several need private names of JAX")
