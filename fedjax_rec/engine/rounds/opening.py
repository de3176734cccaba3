"""A round as it opens: what the server makes public, and the parts that are made from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.errors import InputError

from ..arrays import Params, Stream, only, take
from ..batching.cohort import room_for
from ..batching.size_classes import SizeClass
from ..interface import COUNTS, SAMPLES, Aggregator, Client, Server, Settings, cohort_size, weight_of
from ..local.negatives import Samples, with_extra_rows, with_other_rows
from ..local.tasks import ClientData
from ..local.urn import Urn
from ..machine.devices import AXIS
from ..plans.given import NEW_ITEMS, SALT, for_client
from ..plans.plan import Plan
from ..plans.storage import shapes_of
from .state import State, round_streams


class Round:
    """What every client of a state's coming round starts from.

    `classes` are this device's, if uploads are summed. Without them, `population` may give the weight of all clients.
    """

    def __init__(
        self, plan: Plan, state: State, classes: Sequence[SizeClass] = (), population: Array | float = 0
    ) -> None:
        self.plan = plan
        self.state = state
        self.classes = classes
        self.method = plan.method
        self.storage = plan.storage
        self.server = Server(
            round=state.round,
            items=plan.items,
            clients=plan.config["clients"],
            cohort=cohort_size(plan.config["participation"], plan.config["clients"]),
            secret=plan.cohort.secret and not plan.cohort.has_priorities,
            population=jax.lax.psum(sum(map(self._weight, classes)), AXIS) if classes else jnp.float32(population),
            shared=state.shared,
            messages=shapes_of(self.storage.messages, plan.items),
            tables=self.storage.sent_tables,
            room=(0, 0),
            noisy=self._noisy,
            kept=state.kept,
            streams=round_streams(state.seed, state.round, plan.config["client.resample"]),
            delay=plan.config["network.delay"],
            salt=plan.given.get(SALT),
        )
        self.transforms = [self._part(type(transform), self.server) for transform in plan.transforms]
        self.populations = [self._part(make, self.server) for make in plan.makers.populations]
        self.cohort = self._part(plan.makers.cohort, self.server)
        self.sent = plan.broadcast(state.shared)
        self.urn = self._urn()
        self._sent_lately = jax.vmap(plan.broadcast)(state.with_past()) if state.past else None

    def aggregator(self) -> Aggregator:
        """One that holds single uploads is told the most clients and rows that it will be given."""
        clients = rows = 0
        for group in self.classes if self.plan.aggregator.keeps_uploads else ():
            room = self._room(group)
            room += -room % group.chunk
            clients += room
            rows += room * self.width(group)
        return self._part(self.plan.makers.aggregator, replace(self.server, room=(clients, rows)))

    def client(self, data: ClientData, samples: Samples, stream: Stream | None = None, arriving: Any = None) -> Client:
        """Every `Client` is made here. `stream` is its own, if that is already at hand."""
        stream = stream or self.server.streams.clients.fold(data.number)
        return Client(self.method, self.plan.task, self.server, data, samples, stream, arriving)

    def samples(self, group: SizeClass, data: ClientData, stream: Stream) -> Samples:
        """The task's samples, in a working set with any other rows that the method asks for."""
        samples = self.plan.task.draw(data, stream.branch(SAMPLES), group.width, self.urn)
        if self.method.whole_table:
            return with_other_rows(samples)
        extra = jnp.asarray(self.method.extra_rows(self.client(data, samples, stream)), jnp.int32)
        return with_extra_rows(samples, extra.ravel(), self.plan.items) if extra.size else samples

    def sample_shapes(self, group: SizeClass) -> Samples:
        return jax.eval_shape(lambda: self.samples(group, group.client(jnp.int32(0)), self.server.streams.clients))

    def width(self, group: SizeClass) -> int:
        """The rows of a working set, with the method's extra ones."""
        return self.populations[group.population].width or len(self.sample_shapes(group).ids)

    def download(self, user: Array, ids: Array | None = None, shared: Params | None = None) -> Params:
        """What one client receives of the round's broadcast, or of that of other `shared` parameters.

        Its tables hold the rows `ids`, or else all.
        """
        sent = self.sent if shared is None else self.plan.broadcast(shared)
        records = only(self.storage.records, shared or self.state.shared)
        if ids is None:
            received = self.method.download(sent, take(records, user))
        else:
            received = self.method.download(
                self.storage.gather(sent, None, ids), self.storage.gather(records, user, ids)
            )
        return received | self._given(user, ids)

    def late_download(self, user: Array, ids: Array) -> Params:
        """Under `network.delay`, a client trains on the broadcast of one of the last rounds."""
        if self._sent_lately is None:
            return self.download(user, ids)
        lag = self.server.lag(user)
        sent = {
            name: take(x, (lag, ids) if name in self.storage.tables else lag) for name, x in self._sent_lately.items()
        }
        records = only(self.storage.records, self.state.shared)
        return self.method.download(sent, self.storage.gather(records, user, ids)) | self._given(user, ids)

    def _room(self, group: SizeClass) -> int:
        """The most of a size class who take part. By priority, a whole cohort may come from it."""
        share = self.plan.config["participation"]
        if self.cohort.has_priorities and not group.guests:
            return min(group.slots, math.ceil(share * self.plan.clients) + 1)
        return room_for(group.slots, share)

    def _urn(self) -> Urn | None:
        """None if all items are alike as negatives."""
        plan = self.plan
        allowed = ~plan.given[NEW_ITEMS] if plan.hides_new_items else None
        if not plan.sampler.has_weights:
            return None if allowed is None else Urn.of(allowed, plan.items)
        sampler = self._part(plan.makers.sampler, self.server)
        weights = jnp.asarray(sampler.weights(self.server.kept.get(COUNTS)), jnp.float32)
        if weights.shape != (plan.items,):
            raise InputError(f"{sampler.name}'s weights must be one number an item, not {list(weights.shape)}.")
        return Urn.following(weights if allowed is None else weights * allowed, self.server.stream("tickets"))

    def _given(self, user: Array, ids: Array | None) -> Params:
        whole = self.plan.given
        return {name: for_client(source, whole[source], user, ids) for name, source in self.storage.given.items()}

    def _part(self, make: Callable[[Settings], Any], server: Server) -> Any:
        part = make(Settings(self.plan.config, self.plan.model, server))
        part.begin()
        return part

    def _weight(self, group: SizeClass) -> Array:
        present = self.plan.populations[group.population].present(group.data.number)
        return weight_of(self.plan.config, group.data.size, present).sum()

    def _noisy(self, sums: Params, count: Array, number: Array | None = None) -> Params:
        for transform in self.transforms:
            sums = transform.pooled(sums, count, number)
        return sums
