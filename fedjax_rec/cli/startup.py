"""JAX's settings for the command line. Importing the package changes none."""

from typing import Any

import jax
import platformdirs

from fedjax_rec.engine.devices import use_all_cores
from fedjax_rec.experiment.config import ConfigSource, as_layer
from fedjax_rec.experiment.keys import KEYS


def start_jax(config: ConfigSource, keys: dict[str, Any]) -> None:
    """Make a CPU device of each core, or as many as `devices` asks for, and keep a compilation cache."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("fedjax-rec") / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_num_cpu_devices"] < 0:
        use_all_cores(KEYS["devices"].check("devices", (as_layer(config) | keys).get("devices", 0)))
