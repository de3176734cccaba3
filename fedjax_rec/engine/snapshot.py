"""A state as named host arrays, which do not depend on the number of devices."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.engine.batching.devices import BY_CLIENT, EVERYWHERE, place
from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.engine.state import State

Arrays = dict[str, np.ndarray]


def leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _slots(sim: Simulator) -> list[np.ndarray]:
    """For each size class, where its clients sit, in the order of their numbers."""
    users = [process_allgather(group.users, tiled=True) for group in sim.classes]
    return [np.argsort(numbers)[(numbers < 0).sum() :] for numbers in users]


def to_arrays(sim: Simulator, state: State) -> Arrays:
    """`clients/2/private/p` is p for the clients of the third size class. Every host must call this."""
    slots, arrays = _slots(sim), {}
    for path, leaf in jax.tree.leaves_with_path(state):
        array = process_allgather(leaf, tiled=True)
        arrays[leaf_name(path)] = array[slots[path[1].idx]] if path[0].name == "clients" else array
    return arrays


def from_arrays(sim: Simulator, arrays: Arrays, with_probes: bool) -> State:
    """The inverse, for a simulator with the same size classes. It raises `ValueError` if the arrays do not fit."""
    slots = _slots(sim)

    def restored(path: Any, shape: jax.ShapeDtypeStruct) -> jax.Array:
        name, array = leaf_name(path), np.zeros(shape.shape, shape.dtype)
        if array.size and name not in arrays:
            raise ValueError(f"it has no {name}")
        if array.size and path[0].name == "clients":
            array[slots[path[1].idx]] = arrays[name]
        elif array.size and path[0].name == "tables":  # a run of another length keeps another number, from round 0 on
            array[: len(arrays[name])] = arrays[name][: len(array)]
        elif array.size:
            array[...] = arrays[name].reshape(shape.shape)
        return place(array, sim.mesh, BY_CLIENT if path[0].name == "clients" else EVERYWHERE)

    shapes = jax.eval_shape((sim if with_probes else replace(sim, probes=())).init, jax.random.key(0))
    return jax.tree.map_with_path(restored, shapes)
