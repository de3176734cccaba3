"""Where each parameter is stored, with what shape, and what that costs in bytes and in work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from fedjax_rec.errors import InputError

from ..arrays import Params, Stream, only, take
from ..interface import Cohort, Method, Parameter, Parameters, Part
from .given import GIVEN


@dataclass(frozen=True)
class Stored:
    """One parameter. Each client's own has a first axis over the clients, and a table has an axis over the items."""

    name: str
    declared: Parameter

    @property
    def shared(self) -> bool:
        return self.declared.shared

    @property
    def per_client(self) -> bool:
        return self.declared.per_client

    @property
    def by_item(self) -> bool:
        return bool(self.declared.rows)

    @property
    def history_only(self) -> bool:
        return self.declared.rows == "history"

    def draw(self, stream: Stream, items: int) -> Any:
        """One initial value. It is drawn by name, so a parameter starts alike in every method that has it."""
        rng = stream.named(self.declared.copy_of or self.name).rng()
        value = self.declared.init(rng, self._shape(items))
        # Under `jax_enable_x64` all weights are float64, though flax starts its own as float32.
        return jax.tree.map(lambda x: x.astype(float) if x.dtype == jnp.float32 else x, value)

    def first(self, stream: Stream, items: int, given: Params) -> Any:
        """Its start: the `given` value of the shared parameter that it is, or is a copy of; or else a draw."""
        source = self.name if self.name in given else self.declared.copy_of
        return given[source] if source in given else self.draw(stream, items)

    def as_whole(self, items: int) -> "Stored":
        """For a part that sees every row, and not a working set."""
        if self.history_only:
            raise InputError(f"{self.name!r} has `history` rows, which a part after the noise may not know.")
        whole = replace(self.declared, rows=None, shape=self._shape(items), common=True)
        return replace(self, declared=whole) if self.by_item else self

    def shapes(self, rows: int) -> Any:
        """The parameter's shapes, with so many rows if it has any."""
        return jax.eval_shape(lambda: self.draw(Stream(jnp.uint32(0), jnp.uint32(0)), rows))

    def count(self, items: float, history: float) -> float:
        """How many of `unit` one holder has."""
        return history if self.history_only else items if self.by_item else 1

    @cached_property
    def unit(self) -> list[jax.ShapeDtypeStruct]:
        """The leaves of the parameter, or of one of its rows."""
        return jax.tree.leaves(jax.eval_shape(lambda: self.declared.init(jax.random.key(0), self._shape(1))))

    @property
    def unit_bytes(self) -> int:
        return nbytes(self.unit)

    def _shape(self, rows: int) -> tuple[int, ...]:
        return (rows, *self.declared.shape) if self.by_item else self.declared.shape

    def check(self, subject: str) -> None:
        """Raise `InputError` if the parameter cannot be made."""
        try:
            shapes = [leaf.shape for leaf in self.unit]
        except Exception as error:
            raise InputError(
                f"{subject} cannot be made: init(key, shape) gave {type(error).__name__}: {error}"
            ) from error
        if self.by_item and shapes != [row := self._shape(1)]:
            raise InputError(
                f"{subject} has rows, so init(key, {row}) must give one array of that shape, not {shapes}."
            )


def _kinds(owner: object, declared: Any, prefix: str = "", **flags: bool) -> dict[str, Any]:
    """The kind of each parameter that `owner` declared, after these changes to its flags."""
    subject = type(owner).__name__
    if not isinstance(declared, Mapping):
        raise InputError(f"{subject} must declare its parameters in a dictionary, not a {type(declared).__name__}.")
    kinds = {}
    for name, x in declared.items():
        if not isinstance(name, str) or not isinstance(x, Parameter):
            raise InputError(f"{subject}'s {name!r} must be a fr.Parameter, under a name that is text.")
        x = replace(x, **flags)  # type: ignore[arg-type]
        if (x.rows or None) not in (None, "all", None if x.shared else "history") or (x.per_client and not x.shared):
            raise InputError(
                f"{subject}'s {name!r} is impossible: rows is None, 'all' or, if it is private, 'history'; "
                "and only a shared parameter is per_client."
            )
        if x.given not in (None, *GIVEN):
            raise InputError(f"{subject}'s {name!r} is given {x.given!r}, but can be given only {', '.join(GIVEN)}.")
        if (x.derived or not x.sent) and (x.per_client or not x.shared):
            raise InputError(f"{subject}'s {name!r} is derived or not sent, so it must be shared and not per_client.")
        kinds[prefix + name] = Stored(prefix + name, x)
    return kinds


class Storage(dict[str, Any]):
    """The kind of each parameter of a method and of its upload transforms, by name."""

    def __init__(
        self,
        method: Method,
        transforms: Sequence[Part] = (),
        populations: Sequence[Part] = (),
        cohort: Cohort | None = None,
        others: Sequence[Part] = (),
        after_noise: Callable[[Part], bool] = lambda part: False,
        in_silos: bool = False,
    ) -> None:
        kinds = _kinds(method, method.parameters())
        super().__init__({name: kind for name, kind in kinds.items() if not kind.declared.given})
        self.given = {name: kind.declared.given for name, kind in kinds.items() if kind.declared.given}
        # A user in a silo holds p alone, and is lent the silo's other parameters.
        self.of_silo = [name for name, kind in self.items() if in_silos and not kind.shared and name != "p"]
        self.own = [name for name in self if name not in self.of_silo]  # the method's
        messages = method.messages()
        self.messages = _kinds(method, messages, shared=True)

        def kinds_of(part: Part) -> dict[str, Any]:
            kinds = _kinds(part, part.parameters(messages), part.state_prefix, shared=False, trained=False)
            return {name: x.as_whole(method.config["items"]) if after_noise(part) else x for name, x in kinds.items()}

        for transform in transforms:
            self.update(kinds_of(transform))
        self.of_populations = list(map(kinds_of, populations))  # what only their own clients have
        common = {name: kind for name, kind in self.items() if kind.shared and not kind.per_client}
        self.shared = {name: kind for name, kind in common.items() if not kind.declared.derived}
        self.derived = [name for name in common if name not in self.shared]
        self.unsent = {*self.given, *(name for name, kind in common.items() if not kind.declared.sent)}
        self.records = {name: kind for name, kind in self.items() if kind.per_client}
        self.private = {name: kind for name, kind in self.items() if not (kind.shared or name in self.of_silo)}
        self.tables = [name for name, kind in common.items() if kind.by_item and name not in self.unsent]
        self.sent_tables = tuple(name for name, kind in self.messages.items() if kind.by_item)
        self.report = self._report(cohort, method) if cohort else {}  # the shapes of what the cohort's rule hears
        for part in others:
            self.of_populations[0] |= kinds_of(part)
        if cohort and self.report:
            self.of_populations[0] |= _kinds(cohort, _notes(cohort, self.report), cohort.state_prefix)

    def _report(self, cohort: Cohort, method: Method) -> Params:
        kinds = {name: kind for name, kind in only(self.own, self.private).items() if not kind.by_item}
        kinds["loss"] = Stored("loss", Parameter())
        names = cohort.reports(method.parameters())
        for name in names:
            if name not in kinds:
                raise InputError(
                    f"{cohort.name} asks each client for {name!r}, but one of {method.name} has only "
                    f"{', '.join(map(repr, kinds))} to report."
                )
            kinds[name].check(f"{method.name}'s {name!r}")
        return shapes_of(only(names, kinds), 0)

    def __missing__(self, name: str) -> Stored:
        """A population's state, or else something that a broadcast added, which reaches a client whole."""
        whole = Stored(name, Parameter(jax.nn.initializers.zeros, shared=True))
        return next((kinds[name] for kinds in self.of_populations if name in kinds), whole)

    def check(self, owner: str) -> None:
        """Raise `InputError` for a parameter that cannot be made."""
        for name, kind in (*self.items(), *self.messages.items()):
            kind.check(f"{owner}'s {name!r}")
            source = kind.declared.copy_of
            if source and (source not in self or [x.shape for x in self[source].unit] != [x.shape for x in kind.unit]):
                raise InputError(
                    f"{owner}'s {name!r} is a copy_of {source!r}, but there is no parameter of that name and shape."
                )

    def rows_of(self, whole: Params, ids: Array | None, first: Array | None = None) -> Params:
        """The rows `ids` of each table, or else all, and the other parameters as they are.

        `first` indexes an axis in front of those, such as that over the clients.
        """

        def one(name: str, x: Any) -> Any:
            index = tuple(i for i in (first, ids if self[name].by_item else None) if i is not None)
            return take(x, index) if index else x

        return {name: one(name, x) for name, x in whole.items()}

    def trained(self, shared: bool) -> list[str]:
        return [name for name, kind in (self.shared if shared else self.private).items() if kind.declared.trained]


def _notes(cohort: Cohort, report: Params) -> Parameters:
    def blank(name: str, *_: Any) -> Any:
        return jax.tree.map(jnp.asarray, cohort.blank(tree.zeros_like(report))[name])

    names = jax.eval_shape(cohort.blank, report)
    return {name: Parameter(partial(blank, name), common=True, trained=False) for name in names}


def shapes_of(kinds: Params, rows: int) -> Params:
    return {name: kind.shapes(rows) for name, kind in kinds.items()}


def state_of(part: Part, stored: Params) -> Params:
    """A part's own among a client's stored parameters, under the names that the part gave them."""
    prefix = part.state_prefix
    return {name.removeprefix(prefix): x for name, x in stored.items() if name.startswith(prefix)}


def as_stored(part: Part, state: Params) -> Params:
    return {part.state_prefix + name: x for name, x in state.items()}


def nbytes(shapes: Any) -> int:
    """The size of a pytree of arrays, or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def bytes_of(kinds: dict, items: float, history: float = 0) -> float:
    """The size of these parameters for one holder: the server, or a client with so long a history."""
    return sum(kind.unit_bytes * kind.count(items, history) for kind in kinds.values())


def row_bytes(storage: Storage) -> int:
    """One item's rows, or its messages if those are larger."""
    return max(sum(kind.unit_bytes for kind in kinds.values() if kind.by_item) for kinds in (storage, storage.messages))


def dense_bytes(storage: Storage) -> int:
    """All that a client has and that has no rows."""
    return sum(kind.unit_bytes for name, kind in storage.items() if not kind.by_item and name not in storage.unsent)


def _matrices(storage: Storage) -> list[Any]:
    """The shapes of the matrices of a model's layers."""
    layers = [x for x in storage.values() if x.declared.trained and not x.by_item and not x.declared.shape]
    return [leaf for kind in layers for leaf in kind.unit if leaf.ndim > 1]


def hidden_bytes(storage: Storage) -> int:
    """The outputs of a model's layers for one item, judged by the columns of their matrices."""
    return sum(x.shape[-1] * x.dtype.itemsize for x in _matrices(storage))


def step_cost(storage: Storage, share_in_layers: float) -> float:
    """About what a step on a row costs, in steps on 16 numbers with no layers."""
    return 1 + share_in_layers * (hidden_bytes(storage) / 64 + sum(x.size for x in _matrices(storage)) / 400)


def score_cost(storage: Storage) -> int:
    """About what a score costs, in scores with no layers."""
    return 1 + hidden_bytes(storage) // 16
