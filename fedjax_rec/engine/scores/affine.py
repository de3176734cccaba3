"""Scores that are the product of a client's vector and a row that all clients share.

All size classes are then scored by one copy of the program. A slot here counts through all of them.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.models.dot import is_dot

from ..arrays import Params, only, put, take
from ..batching.cohort import of_chosen
from ..batching.size_classes import SizeClass
from ..interface import AFFINE, Method
from ..plans.plan import Plan
from ..rounds.state import ClientState
from . import blocks
from .scorer import Queries, Scorer, reads_history


def is_affine(plan: Plan) -> bool:
    method = plan.method
    tables = {name for name in plan.storage.own if plan.storage[name].declared.rows == "all"} - plan.storage.unsent
    return (
        type(method).score in AFFINE
        and type(method).download is Method.download
        and is_dot(getattr(method, "model", plan.model))
        and plan.config["eval.table"] == "server"
        and tables == set(plan.storage.tables)
    )


class AffineScorer:
    """It answers a chunk of clients at once. `slots` are those of all who will be asked."""

    def __init__(self, scorer: Scorer, classes: Sequence[SizeClass], slots: Array) -> None:
        self._scorer = scorer
        self._storage = scorer.round.storage
        self._table = _side_by_side(only(self._storage.tables, scorer.round.sent))
        if scorer.pool is not None:
            self._table = self._table[scorer.pool]
        firsts = list(accumulate((group.slots for group in classes), initial=0))
        asked = jnp.split(put(jnp.zeros(firsts[-1], bool), slots, True), firsts[1:-1])
        by_class = []
        stored = 0
        for group, own, chosen in zip(classes, scorer.state.clients, asked, strict=False):
            starts = stored + group.data.longest * jnp.arange(group.slots)
            by_class.append((self._queries(group, own, chosen), starts, group.data.size * (scorer.pool is None)))
            stored += group.data.items.size
        self._clients = jax.tree.map(lambda *xs: jnp.concatenate(xs), *by_class)
        self._histories = jnp.concatenate([group.data.items.ravel() for group in classes])

    def ahead(self, asked: Queries) -> tuple[Array, Array]:
        queries, offsets, history = self._chunk(asked)
        queries += 0 * offsets  # an offset changes no rank, unless it is not finite
        return blocks.count_ahead(self._table, queries, asked.held_out, history, asked.also_known, asked.candidates)

    def predicted(self, asked: Queries) -> Array:
        queries, offsets, _ = self._chunk(asked)
        return self._scorer.as_ratings(jnp.einsum("cid,cd->ci", take(self._table, asked.held_out), queries) + offsets)

    def best(self, asked: Queries, k: int) -> tuple[Array, Array]:
        queries, offsets, history = self._chunk(asked)
        scores, ids = blocks.best(self._table, queries, history, asked.also_known, k)
        return scores + offsets, ids

    def _chunk(self, asked: Queries) -> tuple[Array, Array, blocks.Lists]:
        (queries, offsets), starts, sizes = take(self._clients, asked.slots)
        return queries, offsets[:, None], blocks.Lists(self._histories, starts, sizes)

    def _queries(self, group: SizeClass, own: ClientState, chosen: Array) -> tuple[Array, Array]:
        """For each client of a size class. If that takes work on its history, only for the `chosen`."""
        query = partial(self._query, group, own)
        if reads_history(self._scorer.round.plan):
            return of_chosen(query, chosen, group.chunk)
        return jax.vmap(query)(jnp.arange(group.slots))

    def _query(self, group: SizeClass, own: ClientState, slot: Array) -> tuple[Array, Array]:
        """The score's slope in a row of the table, and its value at a row of zeros."""
        params = self._scorer.params(group, own, slot)
        params |= {name: jnp.zeros_like(x[:1]) for name, x in params.items() if self._storage[name].by_item}

        def score(rows: Params) -> Array:
            return self._scorer.round.method.score(params | rows)[0]

        offset, slopes = jax.value_and_grad(score)(only(self._storage.tables, params))
        return _side_by_side(slopes)[0], offset


def _side_by_side(tables: Params) -> Array:
    return jnp.hstack([x.reshape(len(x), -1).astype(float) for x in jax.tree.leaves(tables)])
