"""Where each parameter is stored. A `Parameter`'s flags are decoded here, into one of five kinds."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_rec.engine.batching.blocks import for_each, put, take
from fedjax_rec.engine.interface.method import Method, Parameter, Params
from fedjax_rec.engine.local.random import Stream
from fedjax_rec.errors import InputError

if TYPE_CHECKING:
    from fedjax_rec.engine.batching.size_classes import SizeClass


@dataclass(frozen=True)
class SharedDense:
    """One pytree on the server. The other kinds differ from it where they say so."""

    name: str
    declared: Parameter
    shared: ClassVar[bool] = True
    by_item: ClassVar[bool] = False
    history_only: ClassVar[bool] = False

    def draw(self, stream: Stream, items: int) -> Any:
        """One initial value. A key by name gives a parameter the same one in every method that has it."""
        key = stream.fold(np.uint32(zlib.crc32((self.declared.copy_of or self.name).encode()))).key()
        value = self.declared.init(key, (items, *self.declared.shape) if self.by_item else self.declared.shape)
        # Under `jax_enable_x64` all weights are float64, though flax starts its own as float32.
        return jax.tree.map(lambda x: x.astype(float) if x.dtype == jnp.float32 else x, value)

    def gather(self, stored: Any, slot: Array | None, ids: Array) -> Any:
        """What the client in `slot` works on. `ids` is its `[rows]` working set."""
        return stored

    def count(self, items: float, history: float) -> float:
        """How many of `unit` one holder has."""
        return items if self.by_item else 1

    @cached_property
    def unit(self) -> list[jax.ShapeDtypeStruct]:
        """The leaves of the parameter, or of one of its rows."""
        shape = (1, *self.declared.shape) if self.by_item else self.declared.shape
        return jax.tree.leaves(jax.eval_shape(lambda: self.declared.init(jax.random.key(0), shape)))

    @property
    def unit_bytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.unit)


class SharedTable(SharedDense):
    """`[items, ...]` on the server."""

    by_item = True

    def gather(self, stored: Any, slot: Array | None, ids: Array) -> Any:
        return take(stored, ids)


class PrivateDense(SharedDense):
    """A pytree of `[clients, ...]` for each size class."""

    shared = False

    def initial(self, stream: Stream, items: int, classes: Sequence[SizeClass]) -> list[Any]:
        """The stored value of each size class. One draw for all of them compiles once."""
        if self.by_item or self.declared.copy_of or self.declared.common:
            value = self.draw(stream, items)
            return [self._spread(value, group) for group in classes]
        users = [group.users for group in classes]
        values = jax.vmap(partial(self.draw, items=items))(stream.fold(jnp.concatenate(users)))
        ends = np.cumsum(list(map(len, users)))
        return [jax.tree.map(itemgetter(slice(end - len(x), end)), values) for x, end in zip(users, ends, strict=True)]

    def _spread(self, value: Any, group: SizeClass) -> Any:
        return for_each(len(group.users), value)

    def gather(self, stored: Any, slot: Array | None, ids: Array) -> Any:
        return take(stored, slot)

    def scatter(self, stored: Any, slots: Array, ids: Array, blocks: Any) -> Any:
        """Store a chunk's blocks. `slots` is `[chunk]` and `ids` is `[chunk, rows]`."""
        return put(stored, slots, blocks)

    def whole(self, stored: Any, slot: Array, items: int) -> Any:
        """What one client scores the catalogue with."""
        return take(stored, slot)


class PrivateTable(PrivateDense):
    """`[clients, items, ...]` for each size class."""

    by_item = True

    def gather(self, stored: Any, slot: Array | None, ids: Array) -> Any:
        return take(stored, (slot, ids))

    def scatter(self, stored: Any, slots: Array, ids: Array, blocks: Any) -> Any:
        return put(stored, (slots[:, None], ids), blocks)


class HistoryRows(PrivateDense):
    """`[clients, longest history, ...]` for each size class. A history is the first rows of a working set."""

    by_item = history_only = True

    def _spread(self, value: Any, group: SizeClass) -> Any:
        return value.at[group.history].get(mode="fill", fill_value=0)

    def gather(self, stored: Any, slot: Array | None, ids: Array) -> Any:
        return jnp.pad(take(stored, slot), [(0, len(ids) - stored.shape[1])] + [(0, 0)] * (stored.ndim - 2))

    def scatter(self, stored: Any, slots: Array, ids: Array, blocks: Any) -> Any:
        return put(stored, slots, blocks[:, : stored.shape[1]])

    def whole(self, stored: Any, slot: Array, items: int) -> Any:
        return jnp.zeros((items, *stored.shape[2:]))  # the history's items are never ranked

    def count(self, items: float, history: float) -> float:
        return history


_KINDS: dict[tuple[bool, Any], type[SharedDense]] = {
    (True, None): SharedDense,
    (True, "all"): SharedTable,
    (False, None): PrivateDense,
    (False, "all"): PrivateTable,
    (False, "history"): HistoryRows,
}


class Layout(dict[str, SharedDense]):
    """The storage of each of a method's parameters, by name."""

    def __init__(self, method: Method) -> None:
        self.config, self.whole_table = method.config, method.whole_table
        for name, declared in method.parameters().items():
            if not isinstance(declared, Parameter) or (bool(declared.shared), declared.rows or None) not in _KINDS:
                raise InputError(
                    f"{method.name}'s {name!r} must be a fr.Parameter whose rows are None, 'all' or, "
                    "if it is private, 'history'."
                )
            self[name] = _KINDS[bool(declared.shared), declared.rows or None](name, declared)
        self.shared = {name: kind for name, kind in self.items() if kind.shared}
        self.private = {name: kind for name, kind in self.items() if isinstance(kind, PrivateDense)}
        self.tables = [name for name, kind in self.shared.items() if kind.by_item]

    def gather(self, stored: Params, slot: Array | None, ids: Array) -> Params:
        """One client's block of the `stored` parameters."""
        return {name: self[name].gather(x, slot, ids) for name, x in stored.items()}

    def scatter(self, private: Params, slots: Array, ids: Array, blocks: Params) -> Params:
        return {name: self.private[name].scatter(x, slots, ids, blocks[name]) for name, x in private.items()}

    def trained(self, shared: bool) -> list[str]:
        return [name for name, kind in self.items() if kind.shared == shared and kind.declared.trained]

    def bytes(self, shared: bool, items: float, history: float = 0) -> float:
        """The size of the server's parameters, or of those of a client with so long a history."""
        return sum(kind.unit_bytes * kind.count(items, history) for kind in self.values() if kind.shared == shared)

    @property
    def row_bytes(self) -> int:
        """One item's rows."""
        return sum(kind.unit_bytes for kind in self.values() if kind.by_item)

    @property
    def dense_bytes(self) -> int:
        return sum(kind.unit_bytes for kind in self.values() if not kind.by_item)

    @property
    def hidden_bytes(self) -> int:
        """The outputs of a model's layers for one item, judged by the columns of their matrices."""
        layers = [k for k in self.values() if k.declared.trained and not k.by_item and not k.declared.shape]
        return sum(leaf.shape[-1] * leaf.dtype.itemsize for kind in layers for leaf in kind.unit if leaf.ndim > 1)

    @property
    def step_cost(self) -> float:
        """About what a step on a row costs, in steps on 16 numbers with no layers."""
        return 1 + self.hidden_bytes / 64
