"""JAX's settings for the command line. Importing the package changes none."""

import os
import re
from typing import Any

import jax
import platformdirs

from fedjax_rec.engine.devices import use_all_cores
from fedjax_rec.errors import InputError
from fedjax_rec.experiment.config import ConfigSource, as_layer
from fedjax_rec.experiment.keys import KEYS


def start_jax(config: ConfigSource, keys: dict[str, Any], hosts: str | None) -> None:
    """Make a CPU device of each core, or as many as `devices` asks for, and keep a compilation cache."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("fedjax-rec") / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_num_cpu_devices"] < 0:
        use_all_cores(KEYS["devices"].check("devices", (as_layer(config) | keys).get("devices", 0)))
    if hosts is not None:
        _join(hosts)


def _join(hosts: str) -> None:
    if hosts == "slurm":
        if "SLURM_STEP_NODELIST" not in os.environ:
            raise InputError("--hosts slurm works only in a job step. Start the command with srun.")
        jax.distributed.initialize(cluster_detection_method="slurm")
        return
    found = re.fullmatch(r"(.+:\d+),(\d+),(\d+)", hosts)
    if not found or int(found[3]) >= int(found[2]):
        raise InputError(
            f"--hosts takes slurm, or HOST:PORT,COUNT,INDEX with INDEX from 0 to COUNT - 1, not {hosts!r}."
        )
    # Left to itself, the coordinator would listen on every interface.
    jax.distributed.initialize(
        found[1], int(found[2]), int(found[3]), coordinator_bind_address=found[1], cluster_detection_method="deactivate"
    )
