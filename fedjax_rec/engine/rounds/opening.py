"""The start of a round: what the server makes public, and the parts that are made from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.errors import InputError

from ..arrays import Params, Stream, put, resized, take
from ..batching.roster import Group, Roster, SizeClass, slot_of
from ..interface import (
    SAMPLES,
    Client,
    Part,
    Privacy,
    Server,
    Settings,
    Silo,
    cohort_size,
    is_silo,
    weight_of,
    whole_catalogue,
)
from ..local.negatives import Samples, Urn, with_extra_rows, with_other_rows
from ..local.tasks import ClientData
from ..local.tile_samples import draw_tiles
from ..machine.devices import AXIS
from ..plans.given import NEW_ITEMS, SALT
from ..plans.plan import Plan
from ..plans.storage import shapes_of
from .broadcast import Delay
from .local_copies import LocalCopies, OldTables
from .state import State, round_streams
from .sums import Measures


class Round:
    """The server and the parts of a state's coming round.

    Args:
        rosters: this device's clients, if their uploads are to be summed.
        population: without `rosters`, the weight of all clients.
        first: whether the parts have no state yet. Each then puts its `init` in `server.kept`.
    """

    def __init__(
        self, plan: Plan, state: State, rosters: Sequence[Roster] = (), population: Any = 0, first: bool = False
    ) -> None:
        self.plan = plan
        self.state = state
        self.rosters = rosters
        self.method = plan.method
        self.storage = plan.storage
        self.parts: list[Part] = []
        self._first = first
        self.server = Server(
            round=state.round,
            items=plan.items,
            clients=plan.config["clients"],
            cohort=cohort_size(plan.config["participation"], plan.config["clients"]),
            secret=plan.cohort.secret and not plan.cohort.has_priorities,
            population=jax.lax.psum(sum(map(self._weight, rosters)), AXIS) if rosters else jnp.float32(population),
            shared=state.shared,
            messages=shapes_of(self.storage.messages, plan.items),
            tables=self.storage.sent_tables,
            room=(0, 0),
            report=self.storage.report,
            privacy=None,
            kept=dict(state.kept),
            streams=round_streams(state.seed, state.round, plan.config["client.resample"]),
            delay=plan.config["network.delay"],
            salt=plan.given.get(SALT),
        )
        self.privacy: Privacy = self._add(type(plan.privacy))
        self.server = replace(self.server, privacy=self.privacy)
        self.transforms = [self.privacy if x is plan.privacy else self._add(type(x)) for x in plan.transforms]
        self.populations = [self._add(make) for make in plan.makers.populations]
        self.cohort = self._add(plan.makers.cohort)
        self.measures = self._add(Measures)
        self._urn = self._make_urn(self._add(plan.makers.sampler))
        if plan.config["network.delay"]:
            self._add(lambda config: Delay(config, plan))
        if plan.old_tables:
            self._add(lambda config: OldTables(config, plan))
        if plan.keeps_copies:
            self._add(LocalCopies)
        self.aggregator = self._add(plan.makers.aggregator, self._room())

    def client(self, data: ClientData, samples: Samples, stream: Stream | None = None, arriving: Any = None) -> Client:
        """Every `Client` is made here. `stream` is its own, if that is already at hand."""
        stream = stream or self.server.streams.clients.fold(data.number)
        return (Silo if is_silo(data) else Client)(
            self.method, self.plan.task, self.server, data, samples, stream, arriving
        )

    def samples(self, group: SizeClass, data: ClientData, stream: Stream, state: Params | None = None) -> Samples:
        """One client's samples and working set. `state` is what its population keeps on it."""
        if (population := self.populations[group.roster.population]).width:
            return population.samples(data, state)
        if is_silo(data):
            return whole_catalogue(data, self.plan.items)
        samples = self.plan.task.draw(data, stream.branch(SAMPLES), group.width, self._urn)
        if self.method.whole_table:
            return with_other_rows(samples)
        extra = jnp.asarray(self.method.extra_rows(self.client(data, samples, stream)), jnp.int32)
        return with_extra_rows(samples, extra.ravel(), self.plan.items) if extra.size else samples

    def chunk_samples(self, group: Group, places: Any, data: ClientData, streams: Stream, state: Params) -> Samples:
        """The samples of a whole chunk."""
        if isinstance(group, SizeClass):
            return jax.vmap(partial(self.samples, group))(data, streams, state)
        return draw_tiles(
            streams.branch(SAMPLES), places, data.items, data.size, self.plan.task.negatives, self.plan.items
        )

    def width(self, group: SizeClass) -> int:
        """The rows of a working set, with the method's extra ones."""

        def ids() -> Array:
            return self.samples(group, group.client(jnp.int32(0)), self.server.streams.clients).ids

        return self.populations[group.roster.population].width or len(jax.eval_shape(ids))

    def read(self, group: Group, private: Params, place: Any, ids: Array) -> Params:
        """One client's private parameters, in the rows of its working set. The history comes first among those."""

        def one(name: str, x: Any) -> Any:
            if self.storage[name].history_only:
                return resized(group.read(x, place), len(ids))
            return take(x, (slot_of(place), ids)) if self.storage[name].by_item else group.read(x, place)

        return {name: one(name, x) for name, x in private.items()}

    def write(self, group: Group, private: Params, places: Any, ids: Array, values: Params) -> Params:
        """The inverse of `read`, for a chunk of clients."""

        def one(name: str, x: Any) -> Any:
            if self.storage[name].declared.rows == "all":
                return put(x, (slot_of(places)[:, None], ids), values[name])
            return group.write(x, places, values[name])

        return {name: one(name, x) for name, x in private.items()}

    def _add(self, make: Callable[[Settings], Any], room: tuple[int, int] | None = None) -> Any:
        server = replace(self.server, room=room) if room else self.server
        part = make(Settings(self.plan.config, self.plan.model, server))
        if self._first and room:  # an aggregator's first state may follow from what its `begin` computes
            part.begin()
        if self._first:
            server.kept.update(part.as_kept(part.init()))
        part.begin()
        self.parts.append(part)
        return part

    def _room(self) -> tuple[int, int]:
        """Bounds on the clients and the rows that this device gives an aggregator, if that stores single uploads."""
        share = self.plan.config["participation"]
        clients = rows = 0
        for group in [x for roster in self.rosters for x in roster.classes if self.plan.aggregator.keeps_uploads]:
            if self.cohort.has_priorities and not group.roster.population:  # a whole cohort may be of one size
                most = share * self.plan.clients + 1
            else:  # more are drawn with a chance below 10⁻¹²
                most = group.room * share + 8 * math.sqrt(group.room * share) + 20
            room = math.ceil(min(most, group.room) / group.chunk) * group.chunk
            clients += room
            whole = self.populations[group.roster.population].runs([self.privacy]) and self.plan.own_noise
            rows += room * (self.plan.items if whole else self.width(group))
        return clients, rows

    def _make_urn(self, sampler: Any) -> Urn | None:
        """The chances of the negatives. None if all items are alike."""
        plan = self.plan
        allowed = ~plan.given[NEW_ITEMS] if plan.hides_new_items else None
        if not sampler.has_weights:
            return None if allowed is None else Urn.of(allowed, plan.items)
        weights = jnp.asarray(sampler.weights(sampler.state if sampler.needs_counts else None), jnp.float32)
        if weights.shape != (plan.items,):
            raise InputError(f"{sampler.name}'s weights must be one number an item, not {list(weights.shape)}.")
        return Urn.following(weights if allowed is None else weights * allowed, self.server.stream("tickets"))

    def _weight(self, roster: Roster) -> Array:
        present = self.plan.populations[roster.population].present(roster.data.number)
        return weight_of(self.plan.config, roster.data.size, present).sum()
