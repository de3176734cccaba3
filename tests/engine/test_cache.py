"""Compiled programs on disk."""

import os
import subprocess
import sys

import pytest
from helpers import process

from fedjax_rec.engine.machine import cache

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="moves it with XDG_CACHE_HOME")]
SCRIPT = "import fedjax_rec as fr; fr.use_all_cores(); fr.run(rounds=1, config={'data.clients': 20, 'data.items': 30})"


def script(home):
    environment = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(home), "JAX_LOG_COMPILES": "1"}
    return subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True)


def test_a_script_that_starts_again_finds_its_round_compiled(tmp_path):
    hit = "cache hit for 'jit_advance_rounds'"
    assert hit not in script(tmp_path).stderr
    assert hit in script(tmp_path).stderr


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"])
def test_a_folder_that_cannot_be_written_costs_only_time(tmp_path, variable):
    (tmp_path / "file").touch()
    variables = {"JAX_COMPILATION_CACHE_DIR": None, variable: tmp_path / "file" / "cache"}
    done = process("run", "--method", "popularity", **variables)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_cache_drops_an_entry_that_was_cut_short_and_keeps_to_its_limit(tmp_path):
    old = tmp_path / "fedjax-rec" / "compiled" / "jit_old-0-cache"
    old.parent.mkdir(parents=True)
    with old.open("wb") as file:
        file.truncate(cache.CACHE_BYTES)
    old.with_name("jit_old-0-atime").write_bytes(bytes(8))
    (cut := old.with_name("jit_cut-0-cache")).touch()
    done = process("run", "--method", "popularity", XDG_CACHE_HOME=tmp_path, JAX_COMPILATION_CACHE_DIR=None)
    assert (done.returncode, done.stderr) == (0, "")
    assert not old.exists() and not cut.exists() and any(old.parent.glob("jit_advance*-cache"))
