"""Compiled programs on disk."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax._src import compilation_cache

CACHE_BYTES = 2**30
_read_entry = compilation_cache.get_executable_and_time


def keep_compiled_programs() -> None:
    """In the user's own folder, or else in ours, where the programs used longest ago make room for new ones."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("fedjax-rec") / "compiled"))
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
        _discard_unfinished()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.get_executable_and_time = _read_or_discard


def _folder() -> Path:
    return Path(jax.config.values["jax_compilation_cache_dir"])


def _discard_unfinished() -> None:
    """A write that was cut short leaves an entry with no time of use, on which JAX would fail at each later write."""
    with suppress(OSError):
        for entry in _folder().glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink()


def _read_or_discard(cache_key: str, *arguments: Any, **options: Any) -> Any:
    """JAX never writes over an entry, so one that it cannot read would stay, and warn, for ever."""
    try:
        return _read_entry(cache_key, *arguments, **options)
    except Exception:
        with suppress(OSError):
            (_folder() / f"{cache_key}-cache").unlink()
        return None, None
