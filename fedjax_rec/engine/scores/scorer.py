"""Score the whole catalogue for a client, and rank its held-out items."""

from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from optax import tree

from fedjax_rec.errors import InputError

from ..arrays import BLOCK, HISTORY, Params, largest, only, put, take, without
from ..batching.roster import Group, Roster, SizeClass, slot_of
from ..interface import check_names, overrides
from ..local.tile_samples import history_tile
from ..machine.devices import AXIS
from ..machine.hardware import budgets
from ..plans.plan import Plan
from ..plans.storage import score_cost
from ..rounds.broadcast import Broadcast
from ..rounds.local_copies import COPY, IDS, local_scores
from ..rounds.opening import Round
from ..rounds.state import State
from .blocks import Lists


@struct.dataclass
class Queries:
    """What is asked of a chunk of clients. Lists are padded with the catalogue's size, and slots with -1."""

    slots: Array
    held_out: Array
    also_known: Array
    candidates: Array


def rows_at_once(plan: Plan) -> int:
    """How many clients' whole rows of scores to hold."""
    return max(budgets().scores_at_once // score_cost(plan.storage) // plan.items, 1)


def reads_history(plan: Plan) -> bool:
    """Whether a client works on its history when it is scored."""
    return plan.task.encodes or overrides(plan.method, "personalise")


class Scorer:
    """Answers `Queries` about one state, on one device. With a `pool`, it ranks those items alone, by their places."""

    def __init__(self, plan: Plan, roster: Roster, state: State, pool: Any = None) -> None:
        self.plan = plan
        self.roster = roster
        self.pool = pool
        self.ranked = plan.items if pool is None else len(pool)
        self.broadcast = Broadcast(plan, state.shared)
        self._round = Round(plan, state)
        self._state = state
        self._private = only(plan.storage.own, state.clients.private)

    def by_chunk(self, answer: Callable[[Any], Any], chunks: Any, slots: Array) -> Any:
        """`answer` for each of the `[chunks, ...]`. One whose `slots` are all padding gives zeros, at no cost."""
        answer = jax.jit(answer)  # traced once, for its shapes and for the loop
        blank = tree.zeros_like(answer.eval_shape(take(chunks, 0)))
        asked = (slots >= 0).any(axis=1)
        return jax.lax.map(lambda x: jax.lax.cond(x[0], answer, lambda _: blank, x[1]), (asked, chunks))

    def catalogue(self, slots: Array) -> Array:
        """`[clients, items]` scores. They leave out `history` rows, whose items are never ranked."""
        if reads_history(self.plan) or self.plan.old_tables:
            return self.roster.for_slots(slots, self._scores)
        return jax.vmap(partial(self._scores, self.roster.classes[0]))(slots)  # no size class matters

    def ahead(self, asked: Queries) -> tuple[Array, Array]:
        """How many candidates, and how many items in all, come before each held-out item."""
        scores = self._ranked_scores(asked)
        # 0·x is NaN exactly when x is not finite, and a product with a vector is the fastest sum there is.
        finite = scores @ jax.lax.optimization_barrier(jnp.zeros_like(scores[0])) == 0
        turns = largest((asked.held_out < self.ranked).sum(axis=1).max())
        count = jax.vmap(partial(count_ahead, turns=turns))
        counts = count(self._without_history(asked, scores), asked.held_out, asked.also_known, asked.candidates)
        return tuple(jnp.where(finite[:, None], x, jnp.inf) for x in counts)  # type: ignore[return-value]

    def predicted(self, asked: Queries) -> Array:
        """The ratings of the held-out items."""
        return self.as_ratings(jax.vmap(take)(self._ranked_scores(asked), asked.held_out))

    def best(self, asked: Queries, k: int) -> Any:
        """The scores and the numbers of each client's `k` best items that are not known."""
        scores = self._without_history(asked, self._ranked_scores(asked))
        return tuple(jax.lax.top_k(_struck(asked.also_known, scores), k))

    def of_numbers(self, users: Array) -> Array:
        """`[users, items]`, on every device."""
        places = put(jnp.full(self.plan.clients, -1), self.roster.data.number, jnp.arange(self.roster.slots))
        slots = jnp.where((users >= 0) & (users < len(places)), take(places, users), -1)
        chunks = in_chunks(slots, rows_at_once(self.plan))
        scores = self.by_chunk(self.catalogue, chunks, chunks).reshape(-1, self.plan.items)[: len(users)]
        scores, found = jax.lax.psum((jnp.where((slots >= 0)[:, None], scores, 0), 1 * (slots >= 0)), AXIS)
        return jnp.where(found[:, None] > 0, scores, jnp.nan)

    def as_ratings(self, scores: Array) -> Array:
        return jnp.clip(scores, self.plan.config["lowest_rating"], self.plan.config["highest_rating"])

    def histories(self, slots: Array) -> Lists:
        """The training items of these clients. None is in a pool, so with one the lists are empty."""
        spans = take(self.roster.spans[HISTORY], slots)
        sizes = spans.size * (slots >= 0) * (self.pool is None)
        return Lists(self.roster.data.items.blocks.ravel(), spans.first * BLOCK, sizes)

    def params(self, group: Group, place: Any) -> tuple[Params, Params]:
        """What one client scores the catalogue with; and those of them that it has just made from its history."""
        storage = self.plan.storage
        slot = slot_of(place)
        of_history = [name for name in self._private if storage[name].history_only]
        params = self.broadcast.download(take(self.roster.data.number, slot))
        params |= take(without(of_history, self._private), slot)
        params |= {name: jnp.zeros((self.plan.items, *storage[name].declared.shape)) for name in of_history}
        personal = self._personal(group, place) if reads_history(self.plan) else {}
        return params | personal, personal

    def _scores(self, group: SizeClass, slot: Array) -> Array:
        method = self.plan.method
        params, personal = self.params(group, slot)
        if (shape := jnp.shape(scores := method.score(params))) != (self.plan.items,):
            raise InputError(f"{method.name}'s score must give one number a row, not the shape {shape}.")
        if not self.plan.old_tables:
            return scores
        own = self._state.clients
        user, last_round = take((self.roster.data.number, own.last_round), slot)
        copy = group.read(only(COPY, own.private), slot)
        rows = self._rows(group, slot, copy[IDS]) | personal
        return local_scores(method.score, self._round.server, self._state, user, last_round, params, rows, copy)

    def _rows(self, group: Group, place: Any, ids: Array) -> Params:
        """All of a client's parameters, in the rows `ids`."""
        sent = self.broadcast.download(take(self.roster.data.number, slot_of(place)), ids)
        return sent | self._round.read(group, self._private, place, ids)

    def _personal(self, group: Group, place: Any) -> Params:
        """What a client makes of its history when it is scored: by `personalise`, and then by `encode`."""
        method = self.plan.method
        data = group.client(place)
        if isinstance(group, SizeClass):
            samples = self.plan.task.latest(data)
        else:
            samples = history_tile(place, data.items, data.size, self.plan.items)
        client = self._round.client(data, samples)
        params = self._rows(group, place, client.ids)
        personal = method.personalise(params, client)
        check_names(f"The result of {method.name}'s personalise", personal, allowed={*params, "p"})
        return personal | {"p": client.query(params | personal)} if self.plan.task.encodes else personal

    def _ranked_scores(self, asked: Queries) -> Array:
        scores = self.catalogue(asked.slots)
        return scores if self.pool is None else scores[:, self.pool]

    def _without_history(self, asked: Queries, scores: Array) -> Array:
        return self.histories(asked.slots).fold(_struck, jax.lax.stop_gradient(scores), self.ranked)


def in_chunks(slots: Array, most: int) -> Array:
    """`[chunks, chunk]`, of about equal size. Padding is -1."""
    chunks = -(-len(slots) // most)
    return jnp.pad(slots, (0, -len(slots) % chunks), constant_values=-1).reshape(chunks, -1)


def _struck(ids: Array, scores: Array) -> Array:
    """`[clients, items]` scores, with -inf for each client's `ids`."""
    return put(scores, (jnp.arange(len(scores))[:, None], ids.astype(jnp.int32)), -jnp.inf)


def count_ahead(scores: Array, held_out: Array, known: Array, candidates: Array, turns: Array) -> tuple[Array, Array]:
    """How many candidates, and how many items of the catalogue, score at least as high as each held-out item.

    `scores` is `[items]`. The three lists of item numbers share no item and are padded with `items`. Neither
    the known nor the held-out items compete. Only the first `turns` held-out items are ranked.
    """
    chex.assert_rank([scores, held_out, known, candidates], 1)

    def look_up(ids: Array) -> Array:
        return scores.at[ids.astype(jnp.int32)].get(mode="fill", fill_value=-jnp.inf)

    targets = look_up(held_out)
    excused = jnp.concatenate([look_up(known), targets])

    def rank(i: Array | int, full: Array) -> Array:
        return full.at[i].set((scores >= targets[i]).sum() - (excused >= targets[i]).sum())

    full = jnp.zeros(len(held_out), int)
    full = rank(0, full) if len(held_out) == 1 else jax.lax.fori_loop(0, turns, rank, full)
    return (look_up(candidates)[None, :] >= targets[:, None]).sum(axis=1), full
