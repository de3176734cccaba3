"""Compiled programs: kept on disk, and dropped from memory before they fill it."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import jax
import platformdirs

from .host import free_memory_maps, return_freed_memory
from .private_jax import discard_damaged_programs

CACHE_BYTES = 2**30
_LEAST_SECONDS = 0.1  # or every small operation of a notebook would leave a file
_MAPS_FOR_A_RUN = 15_000  # a size class takes about 2,000, and a run has up to six


def keep_compiled_programs(least_seconds: float = _LEAST_SECONDS) -> None:
    """In the user's own folder, or else in ours, where the programs used longest ago make room for new ones."""
    ours = jax.config.values["jax_compilation_cache_dir"] is None
    folder = platformdirs.user_cache_path("fedjax-rec") / "compiled" if ours else _folder()
    remote = "://" in str(jax.config.values["jax_compilation_cache_dir"])
    if _crashes_on_large_entries() or not (remote or _writable(folder)):
        jax.config.update("jax_enable_compilation_cache", False)
        return
    if ours:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        _set_unless_given("jax_compilation_cache_max_size", CACHE_BYTES)
        _discard_unfinished()
    _set_unless_given("jax_persistent_cache_min_compile_time_secs", least_seconds)
    discard_damaged_programs()


def make_room_for_programs() -> None:
    """Drop JAX's compiled programs from memory if another run's might not fit. Those on disk stay.

    Each kernel takes a few memory maps. Linux allows a process 65,530 by default, and past that XLA aborts it.
    """
    if free_memory_maps() < _MAPS_FOR_A_RUN:
        jax.clear_caches()
        gc.collect()
        return_freed_memory()


def _crashes_on_large_entries() -> bool:
    """Loading one is reported to kill the process there."""
    return sys.platform == "darwin" and jax.__version_info__ < (0, 10)


def _writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        return os.access(folder, os.W_OK)
    return False


def _set_unless_given(name: str, value: float) -> None:
    if name.upper() not in os.environ:
        jax.config.update(name, value)


def _folder() -> Path:
    return Path(jax.config.values["jax_compilation_cache_dir"])


def _discard_unfinished() -> None:
    """A write that was cut short leaves an entry with no time of use, on which JAX would fail at each later write."""
    with suppress(OSError):
        for entry in _folder().glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink()
