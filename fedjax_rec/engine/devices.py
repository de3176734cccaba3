"""The devices that share a round, and arrays placed on them."""

import jax
import numpy as np
import psutil
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from fedjax_rec.errors import InputError

AXIS = "clients"
BY_CLIENT, EVERYWHERE = PartitionSpec(AXIS), PartitionSpec()


def use_all_cores(count: int | None = None) -> None:
    """Give JAX one CPU device for each core, or `count` devices. Call it before any other use of JAX."""
    process = psutil.Process()
    count = count or (len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count())
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError as error:
        raise InputError("JAX has already started. Call fr.use_all_cores() first, in a new process.") from error


def make_mesh(count: int) -> Mesh:
    """A mesh of the first `count` devices; 0 takes all."""
    devices = jax.devices()
    if count > len(devices):
        raise InputError(
            f"devices={count}, but JAX has {len(devices)}. For CPU devices, call fr.use_all_cores({count}) first."
        )
    if jax.process_count() > 1 and 0 < count < len(devices):
        raise InputError(f"devices={count} would leave a host idle. On several hosts, leave it at 0.")
    return Mesh(np.array(devices[: count or None]), (AXIS,), axis_types=(AxisType.Auto,))


def place(array: np.ndarray, mesh: Mesh, spec: PartitionSpec) -> Array:
    """A host array on the mesh. Each process copies only the parts that its own devices hold."""
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)
