"""The devices that share a round, and arrays placed on them."""

import logging
from collections import Counter
from functools import cache

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from fedjax_rec.errors import InputError

from .cache import keep_compiled_programs
from .hardware import ATOMIC_ADDS, set_flags, sums_retry
from .host import has_nvidia_card, usable_cores
from .private_jax import guard_cpu_devices

AXIS = "clients"
BY_CLIENT = PartitionSpec(AXIS)
EVERYWHERE = PartitionSpec()
_MOST_CPU_DEVICES = 256  # XLA has no more threads, and all devices must run at once to sum their uploads


def use_all_cores(count: int | None = None) -> None:
    """Give JAX one CPU device for each core, or `count` devices. Call it before any other use of JAX.

    It also sets XLA's flags for the whole process: to fill the cores' widest vectors, to unroll no loop on a CPU, to
    wait for a slow device however long it takes, and to keep a GPU's sums fast under the versions of JAX that need it.
    Compiled programs are then kept on disk, so a script or a notebook that starts again does not compile them again.

    Args:
        count: the number of CPU devices.

    Examples:
        >>> fr.use_all_cores()  # doctest: +SKIP
    """
    if count and not 0 < count <= _MOST_CPU_DEVICES:
        raise InputError(f"devices={count}, but a process can have from 1 to {_MOST_CPU_DEVICES} CPU devices.")
    count = count or min(usable_cores(), _MOST_CPU_DEVICES)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError as error:
        raise InputError("JAX has already started. Call fr.use_all_cores() first, in a new process.") from error
    set_flags()
    keep_compiled_programs()


@cache
def warn_of_an_idle_card() -> None:
    """Say once that JAX has fallen back to the CPU, unless the user chose the CPU."""
    if jax.default_backend() == "cpu" and jax.config.values["jax_platforms"] != "cpu" and has_nvidia_card():
        logging.getLogger("fedjax_rec").warning(
            "This machine has an NVIDIA GPU, but JAX is running on the CPU. Install JAX's CUDA plugin at the version "
            "of jaxlib, as the extras cuda and cuda12 do. To choose the CPU, set JAX_PLATFORMS=cpu."
        )


@cache
def warn_of_slow_sums() -> None:
    """Say once that this JAX needs a flag, which can no longer be set."""
    if jax.default_backend() == "gpu" and sums_retry():
        logging.getLogger("fedjax_rec").warning(
            "JAX %s sums over clients very slowly on an NVIDIA GPU. Call fr.use_all_cores() before any other use of "
            "JAX, or set XLA_FLAGS=--xla_backend_extra_options=%s, or install another version.",
            jax.__version__,
            ATOMIC_ADDS,
        )


def make_mesh(count: int) -> Mesh:
    """A mesh of the first `count` devices; 0 takes all."""
    warn_of_an_idle_card()
    warn_of_slow_sums()
    devices = jax.devices()
    if count > len(devices):
        raise InputError(
            f"devices={count}, but JAX has {len(devices)}. For CPU devices, call fr.use_all_cores({count}) first."
        )
    if jax.process_count() > 1 and 0 < count < len(devices):
        raise InputError(f"devices={count} would leave a host idle. On several hosts, leave it at 0.")
    if len(set(Counter(device.process_index for device in devices).values())) > 1:
        raise InputError("The hosts have unequal numbers of devices. Give each the same count in fr.use_all_cores.")
    devices = devices[: count or None]
    several = len(devices) > jax.process_count()
    if devices[0].platform == "cpu" and (reason := guard_cpu_devices(AXIS, several)) and several:
        _warn_of_one_device(reason)
        devices = devices[:: len(devices) // jax.process_count()]
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))


@cache
def _warn_of_one_device(reason: str) -> None:
    logging.getLogger("fedjax_rec").warning(
        "Running on one CPU device: several need private names of JAX, and %s lacks one (%s).", jax.__version__, reason
    )


def platform_of(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def place(array: np.ndarray, mesh: Mesh, spec: PartitionSpec) -> Array:
    """A host array on the mesh. Each process copies only the parts that its own devices hold."""
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)
