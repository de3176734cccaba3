"""Score the whole catalogue for a client, and rank its held-out items."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fedjax_rec.engine.arrays.blocks import put, take
from fedjax_rec.engine.arrays.loops import largest
from fedjax_rec.engine.batching.size_classes import SizeClass, honest
from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Method, Params
from fedjax_rec.engine.local.negatives import draw_samples
from fedjax_rec.engine.machine.devices import AXIS
from fedjax_rec.engine.machine.hardware import budgets
from fedjax_rec.engine.rounds.clients import ClientUpdate
from fedjax_rec.engine.rounds.state import ClientState, State
from fedjax_rec.engine.scores.ranking import count_ahead
from fedjax_rec.errors import InputError
from fedjax_rec.key import declare

TABLE = declare(
    "eval.table",
    "server",
    "score on the server's table or the client's own copy",
    "uploads",
    choices=("server", "local"),
)


@struct.dataclass
class Queries:
    """What is asked of one client. Lists are padded with the catalogue's size."""

    slots: Array
    held_out: Array
    also_known: Array
    candidates: Array


class Scorer:
    """One state, on one device."""

    def __init__(self, method: Method, clients: int, items: int, state: State) -> None:
        self._update = ClientUpdate.of(method, (), clients, items, state)
        self.layout, self.state, self.items = self._update.layout, state, items

    @property
    def chunk(self) -> int:
        """How many clients to score at once."""
        return max(budgets().scores_at_once // (1 + self.layout.hidden_bytes // 16) // self.items, 1)

    def catalogue(self, group: SizeClass, own: ClientState, slot: Array) -> Array:
        """One client's `[items]` scores. They leave out `history` rows, whose items are never ranked."""
        layout, state, score = self.layout, self.state, self.layout.method.score
        stored, user = layout.of(layout.own, own.private), take(group.users, slot)
        private = {name: layout.private[name].whole(x, slot, self.items) for name, x in stored.items()}
        current = layout.received(self._update.sent, state.shared, user) | private
        if type(layout.method).personalise is not Method.personalise:
            current = current | self._personalised(group, stored, slot)
        scores = score(current)
        if jnp.shape(scores) != (self.items,):
            raise InputError(
                f"{layout.method.name}'s score must give one number a row, not the shape {jnp.shape(scores)}."
            )
        if TABLE(layout.config) != "local":
            return scores

        copy, last_round = take((own.copy, own.last_round), slot)
        kept = max((len(tables) for tables in state.tables.values()), default=None)
        # A client that never took part, or whose table is no longer kept, has only the server's.
        has_copy = (last_round >= 0) & (True if kept is None else state.round - last_round <= kept)
        began_with = {name: x[0] if kept == 1 else x[last_round % kept] for name, x in state.tables.items()}
        untrained = score(current | copy.params | began_with)
        rows = layout.received(self._update.sent, state.shared, user, copy.ids) | layout.gather(stored, slot, copy.ids)
        return jnp.where(has_copy, untrained.at[copy.ids].set(score(rows | copy.params), mode="drop"), scores)

    def _personalised(self, group: SizeClass, stored: Params, slot: Array) -> Params:
        layout, update = self.layout, self._update
        user, history, size, ages = take((group.users, group.history, group.sizes, group.ages), slot)
        stream = update.stream.fold(user)
        samples = draw_samples(stream, history, size, None, 0, self.items, len(history))
        params = layout.received(update.sent, self.state.shared, user, history) | layout.gather(stored, slot, history)
        return layout.method.personalise(params, Client(layout, update.server, samples, stream, user, ages))

    def ahead(self, group: SizeClass, own: ClientState, asked: Queries) -> tuple[Array, Array]:
        """How many candidates, and how many items in all, come before each of one client's held-out items."""
        known = jnp.concatenate([take(group.history, asked.slots), asked.also_known])
        turns = largest((asked.held_out < self.items).sum())
        return count_ahead(self.catalogue(group, own, asked.slots), asked.held_out, known, asked.candidates, turns)

    def best(self, group: SizeClass, own: ClientState, asked: Queries, k: int) -> tuple[Array, Array]:
        """The scores and the numbers of one client's `k` best items that are not known."""
        known = jnp.concatenate([take(group.history, asked.slots), asked.also_known])
        return tuple(jax.lax.top_k(put(self.catalogue(group, own, asked.slots), known, -jnp.inf), k))  # type: ignore[return-value]

    def of_users(self, classes: tuple[SizeClass, ...], users: Array) -> Array:
        """`[users, items]`, on every device."""
        clients = self._update.server.clients
        scores, found = jnp.zeros((len(users), self.items)), jnp.zeros(len(users))
        for group, own in zip(honest(classes), self.state.clients, strict=False):
            places = put(jnp.full(clients, -1), group.users, jnp.arange(len(group.users)))
            slots = jnp.where((users >= 0) & (users < clients), take(places, users), -1)
            here = jax.lax.map(
                lambda slot, g=group, own=own: self.catalogue(g, own, slot), slots, batch_size=self.chunk
            )
            scores, found = jnp.where((slots >= 0)[:, None], here, scores), found + (slots >= 0)
        scores, found = jax.lax.psum((scores, found), AXIS)
        return jnp.where(found[:, None] > 0, scores, jnp.nan)
