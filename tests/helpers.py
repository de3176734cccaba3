import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest

import fedjax_rec as fr
from fedjax_rec.cli.main import execute
from fedjax_rec.config.resolver import resolve
from fedjax_rec.methods import METHODS

SMALL = {"model.dim": 4, "engine.classes": 1}


NEXT_ITEM = [name for name, method in METHODS.items() if method.task.ordered]


WITH_FEATURES = ["content", "fedfm", "ifedrec"]

# Each of these stores, uploads and scores as the other method does, and differs from it only in its arithmetic.
ALIKE = {
    "fedsim": "fedmf",
    "fedalt": "fedmf",
    "fedprox": "fedmf",
    "pfedclr": "calibrated-sam",
    "fedncf": "fedrecgel",
    "lightgcn": "perfedrec",
    "gru4rec": "sasrec",
    "hstu": "sasrec",
    "ials": "fcf",
}

# For the `tiny` data: lists, numbers with a gap, and categories. The last item has nothing.
ITEMS = pd.DataFrame(
    {
        "item": [f"i{i:02}" for i in range(29)],
        "tags": ["|".join(f"t{i * k % 7}" for k in range(1, 2 + i % 3)) for i in range(29)],
        "year": [np.nan if i == 4 else 1990.0 + i * i % 23 for i in range(29)],
    }
)
USERS = pd.DataFrame(
    {"user": [f"u{i:02}" for i in range(13)], "group": list("abcabcaabbacc"), "age": np.arange(13) * 7 % 40 + 18}
)
FEATURES = {"data.item_features": ITEMS, "data.user_features": USERS}


def needs(method):
    """The keys that `synthetic` needs for this method, if any."""
    if method in WITH_FEATURES:
        return dict.fromkeys(FEATURES, "synthetic")
    return {"data.follow": 0.5} if method in NEXT_ITEM else {"data.feedback": "ratings"} if method == "fedrec" else {}


def rated(data):
    """With ratings from 1 to 5 that follow from the pair alone."""
    ratings = 1 + (data.touched.owners() * 3 + data.touched.items**2) % 5
    return replace(data, ratings=ratings.astype(np.float32), config={**data.config, "data.feedback": "ratings"})


def suited(data, method):
    """The `tiny` data, or one with its ids, with what this method needs."""
    return fr.load(data, FEATURES) if method in WITH_FEATURES else rated(data) if method == "fedrec" else data


def small(method):
    """A method's `paper` preset, with several batches and chunks and a partial cohort on the `tiny` data."""
    applies = resolve([{"method": method, "preset": "paper"}]).values
    keys = SMALL | {"engine.chunk_rows": 90, "participation": 0.6, "client.batch_size": 16, "client.epochs": 2}
    keys |= {"private.epochs": 1, "model.layers": "5-3", "model.mlp_dim": 3, "model.init_scale": 0.5}
    keys |= {"table.lr_scale": 0.5, "prox.mu": 0.5, "ease.l2": 3}
    keys |= {"graph.table_scale": 0.5, "rap.table_lr": 2.0} | ({"client.lr": 0.3} if method == "fedrap" else {})
    keys |= {"sequence.window": 6, "sequence.negatives": 5, "model.blocks": 1}
    keys |= {"ifedrec.pull": 0.4, "fedrec.predict_from": 1, "fedrec.steps": 2}
    keys |= {"client.lr": 0.2} if method == "fedrec" else {}
    keys |= {"private.lr_scale": 3.0} if method == "gpfedrec" else {}
    return {"method": method, "preset": "paper"} | {key: value for key, value in keys.items() if key in applies}


def mostly_slow(cases, *quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def every_method(*quick):
    """Parametrise a test that compiles much over all methods, of which `make test` runs the `quick` ones."""
    return pytest.mark.parametrize("method", mostly_slow(METHODS, *quick))


def every_structure(*quick):
    """As `every_method`, without the methods in `ALIKE`. It is for tests of what the engine does with a method."""
    return pytest.mark.parametrize("method", mostly_slow([name for name in METHODS if name not in ALIKE], *quick))


def trained(sim, rounds, hyper=None, seed=0):
    state = sim.init(jax.random.key(seed))
    for _ in range(rounds):
        state, _ = sim.round(state, hyper or sim.hyper)
    return state


def parameters(sim, state):
    """Every parameter in the users' order, whatever the layout."""
    return jax.device_get(state.shared) | sim.private(state)


def history_of(folder):
    """Without the one column that differs from run to run."""
    return pd.read_csv(folder / "history.csv").drop(columns="seconds", errors="ignore")


def user_scores(sim, state, user):
    return np.asarray(sim.scores(state, user))[0]


def assert_close(actual, expected, tolerance=1e-5):
    """NaN is close to nothing, or two runs that both diverge would agree."""
    jax.tree.map(partial(assert_allclose, rtol=tolerance, atol=tolerance), actual, expected)


def assert_allclose(actual, expected, *tolerances, **options):
    np.testing.assert_allclose(actual, expected, *tolerances, equal_nan=False, **options)


def command(*arguments):
    """Run `fedjax-rec` in this process, which has the tests' compiled programs."""
    out, err, before = io.StringIO(), io.StringIO(), dict(jax.config.values)
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        execute(list(map(str, arguments)))
    for name, value in before.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)
    return subprocess.CompletedProcess(arguments, stop.value.code, out.getvalue(), err.getvalue())


def process(*arguments, **variables):
    """Run `fedjax-rec` in a process of its own, with these environment variables. None removes one."""
    words = [sys.executable, "-m", "fedjax_rec", *map(str, arguments)]
    environment = {name: str(x) for name, x in (os.environ | variables).items() if x is not None}
    return subprocess.run(words, capture_output=True, text=True, errors="replace", env=environment)


def settings(keys):
    return [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]


def by_user(sim, values):
    """An array of the clients' state, in the users' order."""
    return sim.placements[0].to_host(values)
