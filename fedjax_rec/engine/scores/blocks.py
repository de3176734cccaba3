"""Ranks and lists under a dot product, a block of items at a time.

A chunk's scores are `table @ queries.T`. Each block of them stays in the cache, and no client's whole row is stored.
`table` is `[items, length]` and `queries` is `[clients, length]`. Lists of items are padded with `items`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import largest, put, take
from ..machine.hardware import budgets

_SLICES = 8  # a block's rows are counted in so many slices, which XLA adds in one loop
_GROUP = 16  # neighbours, of which a search for the best items first looks at the best alone


class Lists(NamedTuple):
    """A list of items for each client of a chunk. They lie anywhere in `items`, which all chunks share."""

    items: Array
    starts: Array  # [clients]
    sizes: Array  # [clients]

    def fold(self, visit: Callable[[Array, Array], Array], carry: Array, padding: int) -> Array:
        """Call `visit(ids, carry)` on `[clients, a few]` of the items at a time, until the longest list ends."""
        few = budgets().list_columns

        def step(i: Array, carry: Array) -> Array:
            columns = (i * few + jnp.arange(few))[None]
            ids = take(self.items, self.starts[:, None] + columns)
            return visit(jnp.where(columns < self.sizes[:, None], ids, padding), carry)

        return jax.lax.fori_loop(0, largest(-(-self.sizes.max() // few)), step, carry)


def count_ahead(
    table: Array, queries: Array, held_out: Array, history: Lists, also_known: Array, candidates: Array
) -> tuple[Array, Array]:
    """As `scorer.count_ahead`, for a chunk of clients."""
    items, length = table.shape

    def ahead(ids: Array) -> Array:
        scores = jnp.where(ids < items, jnp.einsum("cid,cd->ci", take(table, ids), queries), -jnp.inf)
        return (scores[:, None] >= bars[:, :, None]).sum(axis=2)

    # A block rounds a score in another way than a gather. So the bar lies a rounding error below the held-out item's
    # score, and both count that item and its exact ties.
    terms = take(table, held_out) * queries[:, None]
    rounding = 2 * math.sqrt(length) * jnp.finfo(terms.dtype).eps
    bars = (terms - rounding * jnp.abs(terms)).sum(axis=2)
    turns = largest((held_out < items).sum(axis=1).max())
    excused = history.fold(lambda ids, count: count + ahead(ids), ahead(jnp.hstack([also_known, held_out])), items)
    full = jnp.maximum(_count_in_blocks(table, queries, bars, turns) - excused, 0)
    finite = jnp.isfinite(jnp.abs(queries) @ jnp.abs(table).max(axis=0))[:, None]
    return jnp.where(finite, ahead(candidates), jnp.inf), jnp.where(finite, full, jnp.inf)


def _count_in_blocks(table: Array, queries: Array, bars: Array, turns: Array) -> Array:
    """`[clients, held-out]`: how many items score at least each of the first `turns` of a client's `bars`."""
    blocks = _blocks(table, budgets().block[1])

    def count(scores: Array, turn: Array | int, counts: Array) -> Array:
        more = sum(1.0 * (rows >= bars[None, :, turn]) for rows in jnp.split(scores, _SLICES))
        return counts.at[turn].add(more)

    def add_block(counts: Array, block: Array) -> tuple[Array, None]:
        scores = block @ queries.T
        if len(counts) == 1:
            return count(scores, 0, counts), None
        return jax.lax.fori_loop(0, turns, partial(count, scores), counts), None

    start = jnp.zeros((bars.shape[1], blocks.shape[1] // _SLICES, len(queries)))
    counts = jax.lax.scan(add_block, start, blocks)[0].sum(axis=1).T
    padding = blocks.shape[0] * blocks.shape[1] - len(table)  # whose scores are exactly 0
    return counts - padding * (bars <= 0)


def best(table: Array, queries: Array, history: Lists, also_known: Array, k: int) -> tuple[Array, Array]:
    """`[clients, k]`: the scores and the numbers of each client's best items, of those that it does not know."""
    blocks = _blocks(table, max(2 * _GROUP * budgets().block[1], k))
    size = blocks.shape[1]
    clients = jnp.arange(len(queries))[:, None]

    def best_of(block: Array, first: Array) -> tuple[Array, Array]:
        def strike(ids: Array, scores: Array) -> Array:
            return put(scores, (clients, ids - first), -jnp.inf)

        padding = len(table) + jnp.arange(len(blocks) * size - len(table))[None]
        scores = strike(padding, strike(also_known, queries @ block.T))
        scores, places = _top(history.fold(strike, scores, len(table)), min(k, size))
        return scores, first + places

    found = jax.lax.map(lambda x: best_of(*x), (blocks, size * jnp.arange(len(blocks))))
    scores, ids = (x.swapaxes(0, 1).reshape(len(queries), -1) for x in found)
    scores, places = jax.lax.top_k(scores, k)
    return scores, ids[clients, places]


def _top(scores: Array, k: int) -> tuple[Array, Array]:
    """`top_k` of each row. The k best lie within the k groups whose own best are highest."""
    groups = scores.reshape(len(scores), -1, _GROUP)
    clients = jnp.arange(len(scores))[:, None]
    chosen = jnp.sort(jax.lax.top_k(groups.max(axis=2), min(k, groups.shape[1]))[1])
    scores, places = jax.lax.top_k(groups[clients, chosen].reshape(len(scores), -1), k)
    return scores, chosen[clients, places // _GROUP] * _GROUP + places % _GROUP


def _blocks(table: Array, most: int) -> Array:
    """`[blocks, rows, length]`, of about equal size, with rows of zeros at the end."""
    count = -(-len(table) // most)
    rows = -(-len(table) // (count * _GROUP)) * _GROUP
    return jnp.pad(table, [(0, count * rows - len(table)), (0, 0)]).reshape(count, rows, -1)
