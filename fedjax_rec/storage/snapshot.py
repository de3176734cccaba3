"""A state as named host arrays, which do not depend on the number of devices."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.engine.batching.devices import BY_CLIENT, EVERYWHERE, place
from fedjax_rec.engine.local.negatives import Samples
from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.engine.state import ClientState, LocalCopy, State

Arrays = dict[str, np.ndarray]
# The stored name of each field of a state. Stored runs rely on the right-hand side, so a field may be renamed
# but these may not. Below a field, a parameter has the name that its method gave it.
_STORED = {
    State: dict(
        round="round", key="key", shared="shared", optimizer="optimizer", tables="tables", probes="probes",
        clients="clients",
    ),
    ClientState: dict(private="private", rounds="rounds", last_round="last_round", copy="copy", probes="probes"),
    LocalCopy: dict(ids="ids", params="params", samples="samples"),
    Samples: dict(ids="ids", row="row", counts="counts", positives="positives", total="total"),
}  # fmt: skip
_CHAIN = re.compile(r"^optimizer/(\d+/)+")


def leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _paths(tree: Any, prefix: str = "") -> Iterator[str]:
    """The name of each leaf, in the leaves' order."""
    if type(tree) in _STORED:
        for field in fields(tree):
            yield from _paths(getattr(tree, field.name), f"{prefix}{_STORED[type(tree)][field.name]}/")
        return
    for path, part in jax.tree.leaves_with_path(tree, is_leaf=lambda x: type(x) in _STORED):
        yield from _paths(part, f"{prefix}{leaf_name(path)}/") if path else [prefix.removesuffix("/")]


def _unchained(names: Iterable[str]) -> list[str]:
    """Without the places in the server's optax chain, which format 1 has. A name that comes again is numbered."""
    counts: Counter[str] = Counter()
    numbered = []
    for name in (_CHAIN.sub("optimizer/", name) for name in names):
        counts[name] += 1
        numbered.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return numbered


def _slots(sim: Simulator) -> dict[str, np.ndarray]:
    """By each size class's prefix, where its clients sit, in the order of their numbers."""
    users = [process_allgather(group.users, tiled=True) for group in sim.classes]
    return {f"clients/{i}": np.argsort(numbers)[(numbers < 0).sum() :] for i, numbers in enumerate(users)}


def _owner(name: str) -> str:
    return "/".join(name.split("/")[:2])


def to_arrays(sim: Simulator, state: State) -> Arrays:
    """`clients/2/private/p` is p for the clients of the third size class. Every host must call this."""
    slots, names = _slots(sim), _unchained(_paths(state))
    arrays = (process_allgather(leaf, tiled=True) for leaf in jax.tree.leaves(state))
    return {name: x[slots.get(_owner(name), ...)] for name, x in zip(names, arrays, strict=True)}


def from_arrays(sim: Simulator, arrays: Arrays, with_probes: bool) -> State:
    """The inverse, for a simulator with the same size classes. It raises `ValueError` if the arrays do not fit."""
    slots, arrays = _slots(sim), dict(zip(_unchained(arrays), arrays.values(), strict=True))

    def restored(name: str, shape: jax.ShapeDtypeStruct) -> jax.Array:
        array, by_client = np.zeros(shape.shape, shape.dtype), _owner(name) in slots
        if array.size:
            if name not in arrays:
                raise ValueError(f"it has no {name}")
            stored = (
                arrays[name].view(shape.dtype) if arrays[name].dtype.kind == "V" else arrays[name]
            )  # as bfloat16 is
            if by_client:
                array[slots[_owner(name)]] = stored
            elif name.startswith("tables/"):  # a run of another length keeps another number, from round 0 on
                array[: len(stored)] = stored[: len(array)]
            else:
                array[...] = stored.reshape(shape.shape)
        return place(array, sim.mesh, BY_CLIENT if by_client else EVERYWHERE)

    shapes = jax.eval_shape((sim if with_probes else replace(sim, probes=())).init, jax.random.key(0))
    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, map(restored, _unchained(_paths(shapes)), leaves))
