import gc
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import fedjax_rec as fr
from fedjax_rec.data.sources.named import NAMED
from fedjax_rec.engine import make_room_for_programs

# Tests are small, so compiling is most of their time, and this cuts it to a third. Commands inherit the flags.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0" + (
    " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
)
# Each worker would otherwise take most of a card's memory. To test on one, set JAX_PLATFORMS=cuda.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Until the fixture below names the cache's folder, nothing is compiled, and the user's own is left alone.
jax.config.update("jax_compilation_cache_dir", tempfile.gettempdir())
fr.use_all_cores(2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)  # as the command line does
gc.set_threshold(50_000)  # tracing makes many small objects


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test with its third of `make test-full`.

    The tests of one method then follow each other, in whatever file, and so find its simulator traced and compiled.
    """

    def method(item):
        params = getattr(getattr(item, "callspec", None), "params", {})
        name = params.get("method", params.get("case"))
        return name if isinstance(name, str) and name in fr.methods.METHODS else ""

    for item in items:
        if method(item):  # those of two files go to `parts`, so that the three take about as long
            item.add_marker("parts" if item.path.stem in ("test_accuracy", "test_forgetting") else "methods")
        else:
            of_manual = item.path.stem in ("test_manual", "test_notebooks", "test_papers", "test_accuracy")
            item.add_marker("manual" if of_manual else "parts")
    items.sort(key=lambda item: method(item) if "tiny" in item.fixturenames else "")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One cache for this run of the tests and the commands that they start, and never the user's own."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(autouse=True)
def room_for_more_programs():
    """For the tests that compile without building a simulator."""
    make_room_for_programs()


@pytest.fixture(autouse=True)
def no_unread_vetting(request, monkeypatch):
    """Vetting a user's class compiles two more simulators, and only logs. It runs where a test reads the log."""
    if "caplog" not in request.fixturenames and "as_written" not in request.node.name:
        for caller in ("planning.prepare", "training.loop"):
            monkeypatch.setattr(f"fedjax_rec.runs.{caller}.warn_of_mistakes", lambda config, data: None)


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    """A data set that FEDJAX_REC_DATA lacks must not send a test to its host."""
    for name, named in NAMED.items():
        monkeypatch.setitem(NAMED, name, replace(named, url=""))


@pytest.fixture(scope="session")
def frame():
    """13 users with 5 to 28 of 30 items: ragged, and so dense that negatives repeat."""
    rng = np.random.default_rng(0)
    sizes = [5, 5, 6, 6, 7, 8, 9, 11, 12, 15, 19, 24, 28]
    rows = [
        (f"u{user:02}", f"i{item:02}", time)
        for user, size in enumerate(rng.permutation(sizes))
        for time, item in enumerate(rng.permutation(30)[:size])
    ]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


@pytest.fixture(scope="session")
def tiny(frame):
    return fr.load(frame)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FEDJAX_REC_DATA"):
        pytest.skip("FEDJAX_REC_DATA is not set")
    return Path(os.environ["FEDJAX_REC_DATA"])


@pytest.fixture(scope="session")
def other_held_out(frame, tiny):
    """The same catalogue and training set, with other items held out."""
    rng, users = np.random.default_rng(1), []
    for _, rows in frame.groupby("user"):
        items = list(rows["item"][:-2])
        users.append(rows.assign(item=[*items, *rng.permutation(np.setdiff1d(tiny.item_ids, items))[:2]]))
    data = fr.load(pd.concat(users))
    assert list(data.item_ids) == list(tiny.item_ids) and np.array_equal(data.train.items, tiny.train.items)
    assert not np.array_equal(data.test.items, tiny.test.items)
    return data
