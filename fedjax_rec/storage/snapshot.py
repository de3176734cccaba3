"""A state as named host arrays, in the order of the clients' numbers. Devices and size classes leave no trace."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import jax
import numpy as np

from fedjax_rec.engine import EVERYWHERE, ClientState, Simulator, State, place
from fedjax_rec.engine.arrays import MEMBERS, Ragged, is_ragged
from fedjax_rec.engine.batching.placement import Placement, on_host
from fedjax_rec.engine.rounds.local_copies import OldTables, lasting

from . import migrations

Arrays = dict[str, np.ndarray]
# The stored names of each class's fields, in their order. Stored runs rely on these, so a field may be renamed and
# its entry may not. Below a field, a parameter has the name that its method gave it.
_STORED = {
    State: ("round", "key", "shared", "optimizer", "probes", "parts", "clients", "added"),
    ClientState: ("private", "rounds", "last_round", "probes"),
}
_CHAIN = re.compile(r"^optimizer/(\d+/)+")


def leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays whose names start with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _named(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its name, in the leaves' order. A `Ragged` counts as one."""
    if type(tree) in _STORED:
        for field, name in zip(fields(tree), _STORED[type(tree)], strict=True):
            yield from _named(getattr(tree, field.name), f"{prefix}{name}/")
        return
    for path, branch in jax.tree.leaves_with_path(tree, is_leaf=lambda x: type(x) in (*_STORED, Ragged)):
        yield from _named(branch, f"{prefix}{leaf_name(path)}/") if path else [(prefix.removesuffix("/"), branch)]


def _leaves(state: State) -> dict[str, Any]:
    """A `Ragged` has two names. One ends in what its rows are for, and the other in `tail`."""
    leaves: dict[str, Any] = {}
    for name, x in _named(state):
        if is_ragged(x) and x.of == MEMBERS:  # it has a row a user, as it would without silos
            x = x.blocks
        leaves |= {f"{name}/{x.of}": x.blocks, f"{name}/tail": x.tail} if is_ragged(x) else {name: x}
    return _unchained({name: x for name, x in leaves.items() if x is not None})


def _unchained(arrays: dict[str, Any]) -> dict[str, Any]:
    """Without the places in the server's optax chain, which may change. A name that comes again is numbered."""
    counts: Counter[str] = Counter()
    numbered = {}
    for name, x in arrays.items():
        name = _CHAIN.sub("optimizer/", name)
        counts[name] += 1
        numbered[name if counts[name] == 1 else f"{name}#{counts[name]}"] = x
    return numbered


def to_arrays(sim: Simulator, state: State) -> Arrays:
    """`clients/private/p` is `[users, dim]`, and `clients/private/A/history` is `[pairs, rank]`.

    Every host must call this.
    """
    state = lasting(state, sim.plan)
    server = jax.tree.map(on_host, state.with_clients())
    return _leaves(server.with_clients(*map(Placement.to_host, sim.placements, state.populations)))


def from_arrays(sim: Simulator, arrays: Arrays) -> State:
    """The inverse. It raises `ValueError` if the arrays do not fit."""
    placements = sim.placements
    shapes = jax.eval_shape(sim.init, jax.random.key(0))
    shapes = shapes.with_clients(*map(Placement.host_shapes, placements, shapes.populations))
    leaves = _leaves(shapes)
    wanted = _leaves(lasting(shapes, sim.plan))
    sizes = [{of: placement.sizes(of) for of in placement.spans} for placement in placements]
    arrays = migrations.by_user(_unchained(arrays), sizes, wanted)

    def restored(name: str, shape: jax.ShapeDtypeStruct) -> np.ndarray:
        if not shape.size or name not in wanted:
            return np.zeros(shape.shape, shape.dtype)
        if name not in arrays:
            raise ValueError(f"it has no {name}")
        stored = as_dtype(arrays[name], shape.dtype)
        if name.startswith(f"parts/{OldTables.entry}/"):
            return _ring(stored, len(shape), int(arrays["round"]))
        return stored.reshape(shape.shape)

    state = jax.tree.unflatten(jax.tree.structure(shapes), map(restored, leaves, leaves.values()))
    server = jax.tree.map(lambda x: place(x, sim.mesh, EVERYWHERE), state.with_clients())
    return server.with_clients(*map(Placement.to_devices, placements, state.populations))


def as_dtype(stored: np.ndarray, dtype: Any) -> np.ndarray:
    """NumPy saves bfloat16 as plain bytes."""
    return stored.view(dtype) if stored.dtype.kind == "V" else stored.astype(dtype, copy=False)


def _ring(stored: np.ndarray, length: int, rounds: int) -> np.ndarray:
    """The table of round t is entry t mod n, and a run may keep another n than it stored.

    The oldest stored table stands in for any that are gone.
    """
    tables = np.zeros((length, *stored.shape[1:]), stored.dtype)
    for round in range(max(rounds - length, 0), rounds):
        tables[round % length] = stored[max(round, rounds - len(stored)) % len(stored)]
    return tables
