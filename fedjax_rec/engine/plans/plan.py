"""What a run is made of, once its keys and its sizes are known."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_rec.data import Dataset
from fedjax_rec.errors import InputError

from ..arrays import Params, only, without
from ..interface import (
    Aggregator,
    Cohort,
    Method,
    Part,
    Population,
    Privacy,
    Sampler,
    Settings,
    UploadTransform,
    overrides,
    runs_on_tiles,
)
from ..interface.server import server_optimizer
from ..local.tasks import Task
from .given import ITEM_FEATURES, NEW_ITEMS, USER_FEATURES
from .storage import Storage

# What a plan's clients are. Members are the users of silos, each alone with their silo's parameters, to be scored.
USERS, SILOS, SILO_MEMBERS = "users", "silos", "members of silos"


class Makers(NamedTuple):
    """The classes of a run, each of which is made from its `Settings`."""

    method: type[Method]
    task: type[Task]
    transforms: tuple[type[UploadTransform], ...]
    aggregator: type[Aggregator]
    populations: tuple[Callable[[Settings], Population], ...]  # the data's users first
    cohort: type[Cohort]
    sampler: type[Sampler]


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
    probed: bool  # whether probes look at the clients' copies
    numbers: Mapping[str, Any] = field(compare=False)  # the values of the traced keys
    given: Params = field(compare=False, default_factory=dict)  # inside a program, those that it `reads`
    own_noise: bool = False  # whether each client draws its own noise, and so uploads a row for every item
    clients_are: str = USERS

    def at(self, hyper: Mapping[str, Any], round: Array | int = 0, given: Params | None = None) -> Self:
        """The plan with these numbers, and with each schedule's value in that round."""
        scheduled = {name: jnp.asarray(schedule(round), float) for name, schedule in self.schedules}
        whole = {"clients": jnp.asarray(hyper["clients"], jnp.int32)} if "clients" in hyper else {}
        return replace(self, numbers={**hyper, **scheduled, **whole, "round": round}, given=given or self.given)

    @cached_property
    def config(self) -> Settings:
        sizes = {"round": 0, "clients": self.clients, "items": self.items, "own_noise": self.own_noise}
        return Settings({**dict(self.compiled), **sizes, **self.numbers}, self.model)

    @cached_property
    def method(self) -> Method:
        return self.makers.method(self.config)

    @cached_property
    def task(self) -> Task:
        return self.makers.task(self.config)

    @cached_property
    def transforms(self) -> list[UploadTransform]:
        """Those that are on, in their order."""
        chain = [make(self.config) for make in self.makers.transforms]
        return [transform for transform in chain if transform.active()] if self.method.messages() else []

    @cached_property
    def privacy(self) -> Privacy:
        """Without uploads it does nothing."""
        return next((x for x in self.transforms if isinstance(x, Privacy)), None) or Privacy(self.config)

    @cached_property
    def aggregator(self) -> Aggregator:
        return self.makers.aggregator(self.config)

    @cached_property
    def populations(self) -> list[Population]:
        return [make(self.config) for make in self.makers.populations]

    @cached_property
    def cohort(self) -> Cohort:
        return self.makers.cohort(self.config)

    @cached_property
    def sampler(self) -> Sampler:
        return self.makers.sampler(self.config)

    @property
    def _on_server(self) -> list[Part]:
        return [self.aggregator, self.cohort, self.sampler]

    @property
    def on_silos(self) -> bool:
        return self.clients_are == SILOS

    def clients_of(self, data: Dataset) -> Dataset:
        """The data with a client in the place of each user."""
        return data.as_clients if self.on_silos else data

    def of_users(self, users: int) -> Self:
        """The plan by which so many users are scored."""
        if not self.on_silos:
            return self
        makers = self.makers._replace(transforms=(), populations=self.makers.populations[:1])
        return replace(self, makers=makers, clients=users, clients_are=SILO_MEMBERS, old_tables=0, probed=False)

    @property
    def keeps_copies(self) -> bool:
        """Whether each client's trained copy of the shared parameters is stored."""
        return self.probed or self.old_tables > 0

    @cached_property
    def storage(self) -> Storage:
        return Storage(
            self.method,
            self.transforms,
            self.populations,
            self.cohort,
            self._on_server,
            self.privacy.precedes,
            self.clients_are == SILO_MEMBERS,
        )

    @cached_property
    def tiled(self) -> bool:
        """Whether a round may visit the data's users in tiles. Otherwise it takes size classes."""
        config = self.config
        owners = self.method, self.task, *self._on_server, *self.transforms
        return (
            config.get("engine.tile") != 0
            and not self.on_silos
            and all(map(runs_on_tiles, owners))
            and not (self.method.whole_table or overrides(self.method, "extra_rows") or self.own_noise)
            # Only whole batches of uniform negatives that avoid the history are drawn in tiles.
            and not (config["client.batch_size"] or self.hides_new_items or self.sampler.has_weights)
            and config["protocol"] == "strict"
            and isinstance(config["client.optimizer"], str)  # a user's own may take a norm over all rows
            and not config["engine.static_loops"]
        )

    @cached_property
    def hides_new_items(self) -> bool:
        """Whether items that nobody trains on are no negatives either, as if they were yet to appear."""
        return self.config["holds_out_items"] or ITEM_FEATURES in self.storage.given.values()

    @cached_property
    def reads(self) -> set[str]:
        """Which of the `GIVEN` its program takes."""
        return {*self.storage.given.values(), *([NEW_ITEMS] if self.hides_new_items else [])}

    def with_given(self, shared: Params) -> Params:
        """With the whole of each parameter that is `given`."""
        return shared | {name: self.given[source] for name, source in self.storage.given.items()}

    def broadcast(self, shared: Params) -> Params:
        """What travels to every client."""
        storage = self.storage
        sent = self.method.broadcast(self.with_given(only(storage.shared, shared)))
        if missing := [name for name in storage.derived if name not in sent]:
            raise InputError(f"{self.method.name}'s {missing[0]!r} is derived, so its broadcast must compute it.")
        return without(storage.unsent, sent)

    def check_data(self) -> None:
        """Raise `InputError` if the data lacks what the method needs."""
        name = self.method.name
        for features in (ITEM_FEATURES, USER_FEATURES):
            if features in self.reads and not self.config[features]:
                raise InputError(
                    f"{name} needs {features.replace('_', ' ')}, and this data has none to train on. "
                    f"Name a file of them in data.{features}. For the data `synthetic`, set it to synthetic."
                )
        if self.task.rated and "lowest_rating" not in self.config:
            raise InputError(f"{name} trains on ratings. Set data.feedback=ratings.")

    def width(self, longest: Any) -> Any:
        """The rows of a working set, for histories of up to this length."""
        whole = self.method.whole_table or self.on_silos
        return np.full_like(longest, self.items) if whole else self.task.width(longest)

    def load(self, longest: Any) -> Any:
        """What a client costs in a size class with that longest history, in rows."""
        return np.maximum(self.sent_rows(self.width(longest)), self.task.load(longest))

    def sent_rows(self, width: Any) -> Any:
        """The rows of the upload of a working set of that `width`."""
        return np.maximum(width, self.items) if self.own_noise else width

    def check(self) -> None:
        """Raise `InputError` if the keys do not go together, or a parameter cannot be made."""
        storage = self.storage
        self.check_data()
        for owner in (self.task, self.method, *self._on_server, *self.transforms, *self.populations):
            owner.check()  # type: ignore[attr-defined]
        for part in self.transforms:
            if part is not self.privacy and (hasattr(part, "pooled") or hasattr(part, "observed")):
                raise InputError(f"{part.name} adds noise of its own, so it must be a subclass of fr.uploads.Noise.")
        storage.check(self.method.name)
        if self.task.ordered and (names := [name for name, kind in storage.items() if kind.history_only]):
            raise InputError(f"{names[0]!r} has `history` rows, but a next-item client holds other ones in each round.")
        jax.eval_shape(lambda: bool(server_optimizer(self.config)))  # by shapes, so that nothing compiles
