"""What a run is made of, once its keys and its sizes are known."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_rec.errors import InputError

from ..interface import Aggregator, Method, Population, Settings, UploadTransform
from ..interface.server_step import server_optimizer
from ..local.tasks import Task
from .storage import Storage


class Makers(NamedTuple):
    """The classes of a run, each of which is made from its `Settings`."""

    method: type[Method]
    transforms: tuple[type[UploadTransform], ...]
    aggregator: type[Aggregator]
    populations: tuple[Callable[[Settings], Population], ...]  # the data's users first


@dataclass(frozen=True)
class Plan:
    """Equal plans compile to one program. On the host its `numbers` are plain, and inside a program they are traced."""

    makers: Makers
    model: Any  # a flax module
    clients: int  # the most. With room for more than a run has, `numbers` has its own
    items: int
    compiled: tuple[tuple[str, Any], ...]  # the values of the keys that are not traced
    schedules: tuple[tuple[str, Callable[[Any], Any]], ...]
    old_tables: int  # how many of the server's past tables the clients' copies need; 0 if no copy is scored
    numbers: Mapping[str, Any] = field(compare=False)  # the values of the traced keys

    def at(self, hyper: Mapping[str, Any], round: Array | int = 0) -> Self:
        """The plan with these numbers, and with each schedule's value in that round."""
        scheduled = {name: jnp.asarray(schedule(round), float) for name, schedule in self.schedules}
        whole = {"clients": jnp.asarray(hyper["clients"], jnp.int32)} if "clients" in hyper else {}
        return replace(self, numbers={**hyper, **scheduled, **whole, "round": round})

    @cached_property
    def config(self) -> Settings:
        sizes = {"round": 0, "clients": self.clients, "items": self.items}
        return Settings({**dict(self.compiled), **sizes, **self.numbers}, self.model)

    @cached_property
    def method(self) -> Method:
        return self.makers.method(self.config)

    @cached_property
    def task(self) -> Task:
        return self.method.task(self.config)

    @cached_property
    def transforms(self) -> list[UploadTransform]:
        """Those that are on, in their order."""
        chain = [make(self.config) for make in self.makers.transforms]
        return [transform for transform in chain if transform.active()] if self.method.messages() else []

    @cached_property
    def aggregator(self) -> Aggregator:
        return self.makers.aggregator(self.config)

    @cached_property
    def populations(self) -> list[Population]:
        return [make(self.config) for make in self.makers.populations]

    @cached_property
    def storage(self) -> Storage:
        return Storage(self.method, self.transforms, self.populations)

    def width(self, longest: Any) -> Any:
        """The rows of a working set, for histories of up to this length."""
        return np.full_like(longest, self.items) if self.method.whole_table else self.task.width(longest)

    def load(self, longest: Any) -> Any:
        """What a client costs in a size class with that longest history, in rows."""
        return np.maximum(self.width(longest), self.task.load(longest))

    def check(self) -> None:
        """Raise `InputError` if the keys do not go together, or a parameter cannot be made."""
        storage = self.storage
        for owner in (self.task, self.method, self.aggregator, *self.transforms, *self.populations):
            owner.check()  # type: ignore[attr-defined]
        storage.check(self.method.name)
        if self.task.ordered and (names := [name for name, kind in storage.items() if kind.history_only]):
            raise InputError(f"{names[0]!r} has `history` rows, but a next-item client holds other ones in each round.")
        server_optimizer(self.config)
