"""The samples of a chunk of tiles. They are the same draws that `draw_samples` makes for whole clients.

A tile has some of its client's positives, and then as many draws of negatives as go with them. A negative that repeats
the one before keeps its row, as padding, so that nothing moves between tiles. Arrays here are `[tiles, ...]`.
"""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import Stream, Tile, largest, running_sum, running_total
from .negatives import Samples, draws_from_sums, gaps_between_draws

_BLOCK = 32


@jax.named_scope("sampling")
def draw_tiles(streams: Stream, tiles: Tile, history: Array, size: Array, negatives: int, items: int) -> Samples:
    """`history` is `[tiles, positives]`, and `size` is the length of each tile's whole history."""
    own = jax.vmap(partial(history_tile, items=items))(tiles, history, size)
    if not negatives:
        return own
    length = history.shape[1]
    room = length * negatives
    free = items - size
    drawn = jnp.where(free > 0, size * negatives, 0)
    turn = tiles.number[:, None] * room + jnp.arange(room)[None]
    last = tiles.lead + jnp.maximum(size - 1, 0) // length

    gaps = jax.vmap(gaps_between_draws)(streams, turn, drawn)
    sums = _running(gaps, tiles)
    ranks, new = jax.vmap(draws_from_sums)(streams, turn, drawn, free, gaps, sums, _at(sums[:, -1], last))
    real = turn < drawn[:, None]
    new &= real

    ids = jnp.where(new, ranks + _passed(ranks, history - own.tile.rows, history < items, tiles, drawn), items)

    # Where each row lies in a whole client's working set: the distinct negatives, and then the padding.
    distinct = _running(1.0 * new, tiles).astype(jnp.int32)
    rows = jnp.where(new, distinct - 1, _at(distinct[:, -1], last)[:, None] + turn - distinct) + size[:, None]
    repeats = _repeats(tiles.lead[:, None] * room + distinct - 1, real)
    return replace(
        own,
        ids=jnp.hstack([history, ids]),
        counts=jnp.hstack([own.counts, new * repeats]),
        total=size + drawn,
        tile=replace(tiles, rows=jnp.hstack([own.tile.rows, rows])),
    )


def history_tile(tile: Tile, history: Array, size: Array, items: int) -> Samples:
    """One tile's share of its client's history, with no negatives."""
    first = tile.number * len(history)
    real = history < items
    return Samples(
        ids=history,
        row=None,
        counts=1.0 * real,
        positives=jnp.clip(size - first, 0, len(history)),
        total=size,
        tile=replace(tile, rows=jnp.where(real, first + jnp.arange(len(history)), jnp.iinfo(jnp.int32).max)),
        size=size,
    )


def _at(vector: Array, index: Array) -> Array:
    return vector.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _running(whole_numbers: Array, tiles: Tile) -> Array:
    """Running sums that go on through all tiles of a client. They are taken within short blocks, and then carried."""
    width = whole_numbers.shape[1]
    blocks = width // math.gcd(width, _BLOCK)  # of a tile
    within = jax.vmap(running_sum)(whole_numbers.reshape(-1, width // blocks))
    own = within[:, -1].astype(jnp.int32)
    before = running_total(own) - own  # it may wrap, which cancels
    carried = before - _at(before, jnp.repeat(tiles.lead * blocks, blocks))
    return (within + carried[:, None].astype(within.dtype)).reshape(whole_numbers.shape)


def _repeats(row: Array, real: Array) -> Array:
    """For each `row` that a draw has, how many `real` draws have it."""
    counts = jnp.zeros(row.size).at[jnp.where(real, row, row.size)].add(1.0, mode="drop", wrap_negative_indices=False)
    return _at(counts, jnp.maximum(row, 0))


def _passed(ranks: Array, below: Array, positive: Array, tiles: Tile, drawn: Array) -> Array:
    """How many of its client's positives lie below each draw, which is a rank among the other items.

    `below` is how many other items lie below each positive. Each positive finds the first draw that passes it, by
    bisection, since there are fewer positives than draws.
    """
    first = tiles.lead[:, None] * ranks.shape[1]
    steps = largest(32 - jax.lax.clz(drawn.max()))

    def halve(i: Array, count: Array) -> Array:
        trial = jnp.minimum(count + (1 << steps - 1 >> i), drawn[:, None]).astype(count.dtype)
        return jnp.where(_at(ranks.ravel(), first + jnp.maximum(trial - 1, 0)) < below, trial, count)

    count = jax.lax.fori_loop(0, steps, halve, jnp.zeros_like(below))
    index = jnp.where(positive & (count < drawn[:, None]), first + count, ranks.size)
    marks = jnp.zeros(ranks.size).at[index].add(1.0, mode="drop", wrap_negative_indices=False)
    return _running(marks.reshape(ranks.shape), tiles).astype(jnp.int32)
