"""A state as named host arrays, which do not depend on the number of devices."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.engine import BY_CLIENT, EVERYWHERE, ClientState, LocalCopy, Samples, Simulator, State, place

Arrays = dict[str, np.ndarray]
# The stored names of each class's fields, in their order. Stored runs rely on these, so a field may be renamed and
# its entry may not. Below a field, a parameter has the name that its method gave it.
_STORED = {
    State: ("round", "key", "shared", "optimizer", "tables", "probes", "clients", "past", "parts"),
    ClientState: ("private", "rounds", "last_round", "copy", "probes"),
    LocalCopy: ("ids", "params", "samples"),
    Samples: ("ids", "row", "counts", "positives", "total"),
}
_CHAIN = re.compile(r"^optimizer/(\d+/)+")


def leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _paths(tree: Any, prefix: str = "") -> Iterator[str]:
    """The name of each leaf, in the leaves' order."""
    if type(tree) in _STORED:
        for field, name in zip(fields(tree), _STORED[type(tree)], strict=True):
            yield from _paths(getattr(tree, field.name), f"{prefix}{name}/")
        return
    for path, branch in jax.tree.leaves_with_path(tree, is_leaf=lambda x: type(x) in _STORED):
        yield from _paths(branch, f"{prefix}{leaf_name(path)}/") if path else [prefix.removesuffix("/")]


def _unchained(names: Iterable[str]) -> list[str]:
    """Without the places in the server's optax chain, which may change. A name that comes again is numbered."""
    counts: Counter[str] = Counter()
    numbered = []
    for name in (_CHAIN.sub("optimizer/", name) for name in names):
        counts[name] += 1
        numbered.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return numbered


def _slots(sim: Simulator) -> dict[str, np.ndarray]:
    """By each size class's prefix, where its clients sit, in the order of their numbers."""
    users = [process_allgather(group.data.number, tiled=True) for group in sim.classes]
    return {f"clients/{i}": np.argsort(numbers)[(numbers < 0).sum() :] for i, numbers in enumerate(users)}


def _owner(name: str) -> str:
    return "/".join(name.split("/")[:2])


def to_arrays(sim: Simulator, state: State) -> Arrays:
    """`clients/2/private/p` is p for the clients of the third size class. Every host must call this."""
    slots = _slots(sim)
    names = _unchained(_paths(state))
    arrays = map(_on_host, jax.tree.leaves(state))
    return {name: x[slots.get(_owner(name), ...)] for name, x in zip(names, arrays, strict=True)}


def _on_host(leaf: jax.Array) -> np.ndarray:
    """JAX keeps an array's host copy for as long as the array lives, so this asks another view of it."""
    shards = [shard.data for shard in leaf.addressable_shards]
    return process_allgather(jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards), tiled=True)


def from_arrays(sim: Simulator, arrays: Arrays, with_probes: bool) -> State:
    """The inverse, for a simulator with the same size classes. It raises `ValueError` if the arrays do not fit."""
    slots = _slots(sim)
    arrays = dict(zip(_unchained(arrays), arrays.values(), strict=True))

    def restored(name: str, shape: jax.ShapeDtypeStruct) -> jax.Array:
        array = np.zeros(shape.shape, shape.dtype)
        by_client = _owner(name) in slots
        if array.size:
            if name not in arrays:
                raise ValueError(f"it has no {name}")
            stored = arrays[name]
            if stored.dtype.kind == "V":  # NumPy saves bfloat16 as plain bytes
                stored = stored.view(shape.dtype)
            if by_client:
                array[slots[_owner(name)]] = stored
            elif name.startswith("tables/"):
                _refill_ring(array, stored, int(arrays["round"]))
            else:
                array[...] = stored.reshape(shape.shape)
        return place(array, sim.mesh, BY_CLIENT if by_client else EVERYWHERE)

    shapes = jax.eval_shape((sim if with_probes else replace(sim, probes=())).init, jax.random.key(0))
    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, map(restored, _unchained(_paths(shapes)), leaves))


def _refill_ring(tables: np.ndarray, stored: np.ndarray, rounds: int) -> None:
    """The table of round t is entry t mod n, and a run may keep another n than it stored.

    The oldest stored table stands in for any that are gone.
    """
    for round in range(max(rounds - len(tables), 0), rounds):
        tables[round % len(tables)] = stored[max(round, rounds - len(stored)) % len(stored)]
