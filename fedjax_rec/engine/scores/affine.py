"""Scores that are the product of a client's vector and a row that all clients share."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.models.dot import is_dot

from ..arrays import Params, only, put, take
from ..batching.roster import Group
from ..interface import AFFINE, overrides
from ..plans.plan import Plan
from . import blocks
from .scorer import Queries, Scorer, reads_history


def is_affine(plan: Plan) -> bool:
    method = plan.method
    return type(method).score in AFFINE and is_dot(getattr(method, "model", plan.model)) and shares_its_rows(plan)


def shares_its_rows(plan: Plan, unread: Collection[str] = ()) -> bool:
    """Whether all clients score the items outside their histories with the same rows, if no score reads `unread`."""
    method = plan.method
    read = [name for name in plan.storage.own if name not in unread]
    tables = {name for name in read if plan.storage[name].declared.rows == "all"} - plan.storage.unsent
    return (
        not overrides(method, "download")
        and plan.config["eval.table"] == "server"
        and tables == set(plan.storage.tables)
        and not any(plan.storage[name].by_item for name in plan.storage.of_silo if name not in unread)
    )


class AffineScorer:
    """It gives `Scorer`'s answers from blocks of scores. `slots` are those of all who will be asked."""

    def __init__(self, scorer: Scorer, slots: Array) -> None:
        self._scorer = scorer
        self._storage = scorer.plan.storage
        self._table = _side_by_side(only(self._storage.tables, scorer.broadcast.sent))
        if scorer.pool is not None:
            self._table = self._table[scorer.pool]
        roster = scorer.roster
        if reads_history(scorer.plan):
            asked = put(jnp.zeros(roster.slots, bool), slots, True)
            self._queries = roster.gather(roster.groups, asked, self._query)
        else:
            self._queries = jax.vmap(partial(self._query, roster.classes[0]))(jnp.arange(roster.slots))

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

    def vectors(self) -> tuple[Array, Array, Array]:
        """The `[items, length]` table, and by slot each client's `[length]` query and the number that it adds."""
        queries, offsets = self._queries
        return self._table, queries, offsets

    def _chunk(self, asked: Queries) -> tuple[Array, Array, blocks.Lists]:
        queries, offsets = take(self._queries, asked.slots)
        return queries, offsets[:, None], self._scorer.histories(asked.slots)

    def _query(self, group: Group, place: Any) -> tuple[Array, Array]:
        """The score's slope in a row of the table, and its value at a row of zeros."""
        params, _ = self._scorer.params(group, place)
        params |= {name: jnp.zeros_like(x[:1]) for name, x in params.items() if self._storage[name].by_item}

        def score(rows: Params) -> Array:
            return self._scorer.plan.method.score(params | rows)[0]

        offset, slopes = jax.value_and_grad(score)(only(self._storage.tables, params))
        return _side_by_side(slopes)[0], offset


def _side_by_side(tables: Params) -> Array:
    return jnp.hstack([x.reshape(len(x), -1).astype(float) for x in jax.tree.leaves(tables)])
