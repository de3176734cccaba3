"""JAX's settings for the command line. Importing the package changes none."""

from typing import Any

import jax

from fedjax_rec.config import KEYS, ConfigSource, as_layer
from fedjax_rec.engine import set_flags, use_all_cores
from fedjax_rec.engine.machine.cache import keep_compiled_programs

from .hosts import join


def start_jax(config: ConfigSource, keys: dict[str, Any], hosts: str | None) -> None:
    """Make a CPU device of each core, or as many as `devices` asks for, and keep a compilation cache."""
    jax.config.update("jax_traceback_in_locations_limit", 0)  # only a profiler reads them, and they slow the compiler
    if jax.config.values["jax_num_cpu_devices"] < 0:
        use_all_cores(KEYS["devices"].check("devices", (as_layer(config) | keys).get("devices", 0)))
    else:
        set_flags()
    keep_compiled_programs(least_seconds=0)
    if hosts is not None:
        join(hosts)
