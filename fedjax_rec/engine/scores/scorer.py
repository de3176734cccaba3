"""Score the whole catalogue for a client, and rank its held-out items."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fedjax_rec.errors import InputError

from ..arrays import Params, largest, only, put, take
from ..batching.size_classes import SizeClass, of_users
from ..interface import Method, check_names
from ..machine.devices import AXIS
from ..machine.hardware import budgets
from ..plans.costs import score_cost
from ..plans.plan import Plan
from ..rounds.opening import Round
from ..rounds.state import ClientState, State, round_streams
from .ranking import count_ahead


@struct.dataclass
class Queries:
    """What is asked of one client, or of a chunk. Lists are padded with the catalogue's size."""

    slots: Array
    held_out: Array
    also_known: Array
    candidates: Array


def rows_at_once(plan: Plan) -> int:
    """How many clients' whole rows of scores to hold."""
    return max(budgets().scores_at_once // score_cost(plan.storage) // plan.items, 1)


def reads_history(plan: Plan) -> bool:
    """Whether a client works on its history when it is scored."""
    return plan.task.encodes or plan.makers.method.personalise is not Method.personalise


class Scorer:
    """One state, on one device. With a `pool`, those items alone are ranked, and `Queries` have places in it."""

    def __init__(self, plan: Plan, state: State, pool: Any = None) -> None:
        self.round = Round(plan, state)
        self._method = plan.method
        self._storage = plan.storage
        self.state = state
        self.items = plan.items
        self.pool = pool
        self.ranked = plan.items if pool is None else len(pool)
        self.chunk = rows_at_once(plan)

    def params(self, group: SizeClass, own: ClientState, slot: Array) -> Params:
        """What one client scores the catalogue with."""
        return self._stored(group, own, slot) | self._personal(group, own, slot)

    def catalogue(self, group: SizeClass, own: ClientState, slot: Array) -> Array:
        """One client's `[items]` scores. They leave out `history` rows, whose items are never ranked."""
        method = self._method
        personal = self._personal(group, own, slot)
        params = self._stored(group, own, slot) | personal
        scores = method.score(params)
        if jnp.shape(scores) != (self.items,):
            raise InputError(f"{method.name}'s score must give one number a row, not the shape {jnp.shape(scores)}.")
        if method.config["eval.table"] != "local":
            return scores

        # The client's copy has the rows that it trained, over the table that its last round began with.
        stored = only(self._storage.own, own.private)
        user = take(group.data.number, slot)
        copy, last_round = take((own.copy, own.last_round), slot)
        old = self.round.plan.old_tables
        began = self._round_received(user, last_round)
        began_with = {name: x[0] if old == 1 else x[began % old] for name, x in self.state.old_tables.items()}
        rows = self.round.download(user, copy.ids) | self._storage.gather(stored, slot, copy.ids) | personal
        local = method.score(params | copy.params | began_with)
        local = local.at[copy.ids].set(method.score(rows | copy.params), mode="drop")
        # A client that never took part, or whose table is gone, has only the server's.
        has_copy = (last_round >= 0) & (self.state.round - began <= old if began_with else True)
        return jnp.where(has_copy, local, scores)

    def _round_received(self, user: Array, round: Array) -> Array:
        """The round whose table a client trained on in `round`. Under `network.delay` it may be an earlier one."""
        server = self.round.server
        if not server.delay:
            return round
        lag = replace(server, streams=round_streams(self.state.seed, round)).lag(user)
        return jnp.maximum(round - lag, 0)

    def _stored(self, group: SizeClass, own: ClientState, slot: Array) -> Params:
        stored = only(self._storage.own, own.private)
        params = self.round.download(take(group.data.number, slot))
        return params | {name: self._storage[name].whole(x, slot, self.items) for name, x in stored.items()}

    def _personal(self, group: SizeClass, own: ClientState, slot: Array) -> Params:
        """What a client makes of its history when it is scored: by `personalise`, and then by `encode`."""
        plan = self.round.plan
        if not reads_history(plan):
            return {}
        data = take(group.data, slot)
        samples = plan.task.latest(data)
        client = self.round.client(data, samples)
        private = self._storage.gather(only(self._storage.own, own.private), slot, samples.ids)
        params = self.round.download(data.number, samples.ids) | private
        personal = self._method.personalise(params, client)
        check_names(f"The result of {self._method.name}'s personalise", personal, allowed=params)
        return personal | {"p": client.query(params | personal)} if plan.task.encodes else personal

    def ahead(self, group: SizeClass, own: ClientState, asked: Queries) -> tuple[Array, Array]:
        """How many candidates, and how many items in all, come before each of one client's held-out items."""
        scores, known = self._ranking(group, own, asked)
        turns = largest((asked.held_out < self.ranked).sum())
        return count_ahead(scores, asked.held_out, known, asked.candidates, turns)

    def predicted(self, group: SizeClass, own: ClientState, asked: Queries) -> Array:
        """One client's ratings of its held-out items."""
        return self.as_ratings(take(self._ranking(group, own, asked)[0], asked.held_out))

    def as_ratings(self, scores: Array) -> Array:
        config = self._method.config
        return jnp.clip(scores, config["lowest_rating"], config["highest_rating"])

    def best(self, group: SizeClass, own: ClientState, asked: Queries, k: int) -> Any:
        """The scores and the numbers of one client's `k` best items that are not known."""
        return tuple(jax.lax.top_k(put(*self._ranking(group, own, asked), -jnp.inf), k))

    def _ranking(self, group: SizeClass, own: ClientState, asked: Queries) -> tuple[Array, Array]:
        """The scores of the ranked items, and those of them that do not compete. No training item is in a pool."""
        scores = self.catalogue(group, own, asked.slots)
        if self.pool is not None:
            return scores[self.pool], asked.also_known
        return scores, jnp.concatenate([take(group.data.items, asked.slots), asked.also_known])

    def of_numbers(self, classes: tuple[SizeClass, ...], users: Array) -> Array:
        """`[users, items]`, on every device."""
        clients = self.round.plan.clients
        scores = jnp.zeros((len(users), self.items))
        found = jnp.zeros(len(users))
        for group, own in zip(of_users(classes), self.state.clients, strict=False):
            places = put(jnp.full(clients, -1), group.data.number, jnp.arange(group.slots))
            slots = jnp.where((users >= 0) & (users < clients), take(places, users), -1)
            here = jax.lax.map(partial(self.catalogue, group, own), slots, batch_size=self.chunk)
            scores = jnp.where((slots >= 0)[:, None], here, scores)
            found += slots >= 0
        scores, found = jax.lax.psum((scores, found), AXIS)
        return jnp.where(found[:, None] > 0, scores, jnp.nan)
