"""JAX's settings for the command line. Importing the package changes none."""

import ipaddress
import logging
import os
import re
import socket
from contextlib import suppress
from typing import Any

import jax
import platformdirs

from fedjax_rec.config.keys import KEYS
from fedjax_rec.config.resolver import ConfigSource, as_layer
from fedjax_rec.engine.batching.devices import use_all_cores
from fedjax_rec.engine.hardware import set_cpu_flags
from fedjax_rec.errors import InputError

_CACHE_BYTES = 2**30


def start_jax(config: ConfigSource, keys: dict[str, Any], hosts: str | None) -> None:
    """Make a CPU device of each core, or as many as `devices` asks for, and keep a compilation cache."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _use_our_cache()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # only a profiler reads them, and they slow the compiler
    if jax.config.values["jax_num_cpu_devices"] < 0:
        use_all_cores(KEYS["devices"].check("devices", (as_layer(config) | keys).get("devices", 0)))
    else:
        set_cpu_flags()
    if hosts is not None:
        _join(hosts)


def _use_our_cache() -> None:
    """A folder in which the programs used longest ago make room for new ones."""
    folder = platformdirs.user_cache_path("fedjax-rec") / "compiled"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    # An entry written with no limit has no time of use, and JAX would fail on it. An empty one counts as the oldest.
    with suppress(OSError):
        for entry in folder.glob("*-cache"):
            entry.with_name(entry.name.removesuffix("cache") + "atime").touch()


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
    address, count, index = found[1], int(found[2]), int(found[3])
    own = _listening_address(address) if index == 0 else None
    jax.distributed.initialize(
        address, count, index, coordinator_bind_address=own, cluster_detection_method="deactivate"
    )


def _listening_address(address: str) -> str:
    """Where the first process listens. Left to itself, JAX would take every interface."""
    if chosen := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return chosen
    name, _, port = address.rpartition(":")
    name = name.strip("[]")
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(name, None)}
    except (OSError, UnicodeError) as error:
        raise InputError(f"--hosts: cannot find the address of {name!r}.") from error
    if name == "localhost" or name in found or not all(ipaddress.ip_address(x).is_loopback for x in found):
        return address
    logging.getLogger("fedjax_rec").warning(
        "Here %s is a loopback address, which no other host could reach, so this process listens on every interface. "
        "To listen on one, give its IP address, or set JAX_COORDINATOR_BIND_ADDRESS.",
        name,
    )
    return f"[::]:{port}"
