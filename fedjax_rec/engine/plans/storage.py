"""Where each parameter is stored. A `Parameter`'s flags are decoded here, into one of a few kinds."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_rec.engine.arrays.blocks import for_each, put, take
from fedjax_rec.engine.arrays.random import Stream
from fedjax_rec.engine.interface.method import Method, Parameter, Params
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
    per_client: ClassVar[bool] = False

    def draw(self, stream: Stream, items: int) -> Any:
        """One initial value. A key by name gives a parameter the same one in every method that has it."""
        key = stream.fold(np.uint32(zlib.crc32((self.declared.copy_of or self.name).encode()))).key()
        value = self.declared.init(key, (items, *self.declared.shape) if self.by_item else self.declared.shape)
        # Under `jax_enable_x64` all weights are float64, though flax starts its own as float32.
        return jax.tree.map(lambda x: x.astype(float) if x.dtype == jnp.float32 else x, value)

    def gather(self, stored: Any, slot: Array | None, ids: Array) -> Any:
        """What the client in `slot` works on. `ids` is its `[rows]` working set."""
        return stored

    def shapes(self, rows: int) -> Any:
        """The parameter's shapes, with so many rows if it has any."""
        return jax.eval_shape(lambda: self.draw(Stream(jnp.uint32(0), jnp.uint32(0)), rows))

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


class ServerRecord(SharedDense):
    """`[clients, ...]` on the server, of which a client downloads its own entry."""

    per_client = True

    def gather(self, stored: Any, slot: Array | None, ids: Array) -> Any:
        """Here `slot` is the client's number in the data set."""
        return take(stored, (slot, ids) if self.by_item else slot)


class ServerRecordTable(ServerRecord):
    by_item = True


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


# By `shared`, `per_client` and `rows`.
_KINDS: dict[tuple[bool, bool, Any], type[SharedDense]] = {
    (True, False, None): SharedDense,
    (True, False, "all"): SharedTable,
    (True, True, None): ServerRecord,
    (True, True, "all"): ServerRecordTable,
    (False, False, None): PrivateDense,
    (False, False, "all"): PrivateTable,
    (False, False, "history"): HistoryRows,
}


def _kinds(owner: object, declared: Any) -> dict[str, SharedDense]:
    subject, kinds = type(owner).__name__, {}
    if not isinstance(declared, Mapping):
        raise InputError(f"{subject} must declare its parameters in a dictionary, not a {type(declared).__name__}.")
    for name, x in declared.items():
        if not isinstance(name, str) or not isinstance(x, Parameter):
            raise InputError(f"{subject}'s {name!r} must be a fr.Parameter, under a name that is text.")
        if (flags := (bool(x.shared), bool(x.per_client), x.rows or None)) not in _KINDS:
            raise InputError(
                f"{subject}'s {name!r} is impossible: rows is None, 'all' or, if it is private, 'history'; "
                "and only a shared parameter is per_client."
            )
        kinds[name] = _KINDS[flags](name, x)
    return kinds


class Layout(dict[str, SharedDense]):
    """The storage of each parameter of a method and of its upload transforms, by name."""

    def __init__(self, method: Method) -> None:
        super().__init__(_kinds(method, method.parameters()))
        self.method, self.config, self.whole_table = method, method.config, method.whole_table
        self.own = list(self)
        declared = method.messages()
        self.messages = _kinds(
            method, {n: replace(x, shared=True) if isinstance(x, Parameter) else x for n, x in declared.items()}
        )
        self.aggregator = self.config["parts"].aggregator(self.config)
        chain = [transform(self.config) for transform in self.config["parts"].transforms]
        self.transforms = [transform for transform in chain if self.messages and transform.active()]
        self.states: list[dict[str, str]] = []  # for each transform, the stored name of each part of its state
        for transform in self.transforms:
            state = {n: replace(x, shared=False, trained=False) for n, x in transform.parameters(declared).items()}
            self.states.append({name: f"{type(transform).__name__}: {name}" for name in state})
            self.update(_kinds(transform, {self.states[-1][name]: x for name, x in state.items()}))
        attack = self.config["parts"].attack
        self.attack = attack and attack(self.config)
        state = self.attack.parameters(declared) if self.attack else {}
        self.attack_state = _kinds(
            self.attack, {f"attack: {name}": replace(x, shared=False) for name, x in state.items()}
        )
        self.shared = {name: kind for name, kind in self.items() if kind.shared and not kind.per_client}
        self.records = {name: kind for name, kind in self.items() if kind.per_client}
        self.private = {name: kind for name, kind in self.items() if isinstance(kind, PrivateDense)}
        self.tables = [name for name, kind in self.shared.items() if kind.by_item]
        self.sent_tables = tuple(name for name, kind in self.messages.items() if kind.by_item)

    def __missing__(self, name: str) -> SharedDense:
        """Fake clients alone have an attack's state. Whatever a broadcast adds reaches a client whole."""
        return self.attack_state.get(name) or SharedDense(name, Parameter(jax.nn.initializers.zeros, shared=True))

    def check(self) -> None:
        """Raise `InputError` for a parameter that cannot be made."""
        for name, kind in (*self.items(), *self.messages.items()):
            subject, source = f"{self.method.name}'s {name!r}", kind.declared.copy_of
            try:
                shapes, row = [leaf.shape for leaf in kind.unit], (1, *kind.declared.shape) if kind.by_item else None
            except Exception as error:
                raise InputError(
                    f"{subject} cannot be made: init(key, shape) gave {type(error).__name__}: {error}"
                ) from error
            if row and shapes != [row]:
                raise InputError(
                    f"{subject} has rows, so init(key, {row}) must give one array of that shape, not {shapes}."
                )
            if source and (source not in self or [leaf.shape for leaf in self[source].unit] != shapes):
                raise InputError(
                    f"{subject} is a copy_of {source!r}, but there is no parameter of that name and shape."
                )

    def received(
        self, sent: Params, shared: Params, user: Array, ids: Array | None = None, lag: Array | None = None
    ) -> Params:
        """One client's download, from the broadcast `sent`. Its tables hold the rows `ids`, or else all.

        With a `lag`, `sent` has a first axis over the broadcasts of the last rounds.
        """
        if ids is None:
            return self.method.download(sent, {name: take(shared[name], user) for name in self.records})
        if lag is not None:
            sent = {name: take(x, (lag, ids) if name in self.tables else lag) for name, x in sent.items()}
        return self.method.download(
            self.gather(sent, None, ids) if lag is None else sent, self.gather(self.of(self.records, shared), user, ids)
        )

    def broadcast(self, shared: Params) -> Params:
        return self.method.broadcast(self.of(self.shared, shared))

    @staticmethod
    def of(names: Iterable[str], params: Params) -> Params:
        return {name: params[name] for name in names if name in params}

    def gather(self, stored: Params, slot: Array | None, ids: Array) -> Params:
        """One client's block of the `stored` parameters."""
        return {name: self[name].gather(x, slot, ids) for name, x in stored.items()}

    def scatter(self, private: Params, slots: Array, ids: Array, blocks: Params) -> Params:
        kinds: dict[str, Any] = self.private | self.attack_state
        return {name: kinds[name].scatter(x, slots, ids, blocks[name]) for name, x in private.items()}

    def trained(self, shared: bool) -> list[str]:
        return [
            name
            for name, kind in self.items()
            if kind.shared == shared and kind.declared.trained and not kind.per_client
        ]

    def bytes(self, shared: bool, items: float, history: float = 0) -> float:
        """The size of the server's parameters, or of those of a client with so long a history."""
        return sum(
            kind.unit_bytes * kind.count(items, history) for kind in (self.shared if shared else self.private).values()
        )

    @property
    def row_bytes(self) -> int:
        """One item's rows, or its messages if those are larger."""
        return max(sum(kind.unit_bytes for kind in kinds.values() if kind.by_item) for kinds in (self, self.messages))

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
