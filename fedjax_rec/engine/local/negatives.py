"""One client's samples for a round, and the working set of item rows that they touch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ..arrays import WHOLE, Stream, Tile, add_at, count_up_to, look_up, roomy, running_count, running_sum, take

_TICKETS_AN_ITEM = 8
_FEWEST_TICKETS = 2**14


class Urn(NamedTuple):
    """Negatives that are not uniform. Each item has whole tickets, so a draw passes over a history exactly."""

    starts: Array  # [items + 1], each item's first ticket
    holders: Array  # [room + 1], the item of each ticket. Padding is the catalogue's size

    @classmethod
    def of(cls, tickets: Array, room: int) -> Self:
        """`tickets` is `[items]`, and adds up to at most `room`."""
        ends = jnp.cumsum(tickets, dtype=jnp.int32)
        holders = jnp.cumsum(jnp.zeros(room + 1, jnp.int32).at[ends].add(1), dtype=jnp.int32)
        return cls(jnp.append(0, ends).astype(jnp.int32), holders)

    @classmethod
    def following(cls, weights: Array, stream: Stream) -> Self:
        """Tickets in proportion to `[items]` weights. They are rounded at random, so that a small one still counts."""
        items = len(weights)
        weights = jnp.where(weights > 0, weights, 0)
        weights /= jnp.maximum(weights.max(), 1e-37)
        tickets = max(_TICKETS_AN_ITEM * items, _FEWEST_TICKETS)
        exact = weights * (tickets / jnp.maximum(weights.sum(), 1))
        rounded = jnp.floor(exact) + (stream.uniform(jnp.arange(items)) < exact % 1)
        return cls.of(rounded.astype(jnp.int32), tickets + 2 * items)

    def without(self, avoid: Array) -> "OwnUrn":
        """`avoid` is a sorted list of items, padded with the catalogue's size."""
        first = take(self.starts, avoid)
        removed = jnp.append(0, jnp.cumsum(take(self.starts, avoid + 1) - first)).astype(jnp.int32)
        return OwnUrn(self.holders, first - removed[:-1], removed, self.starts[-1] - removed[-1])


class OwnUrn(NamedTuple):
    """The tickets that are left for one client."""

    holders: Array
    below: Array  # [avoided], how many are left below each avoided item
    removed: Array  # [avoided + 1], the tickets of the first so many avoided items
    tickets: Array

    def items(self, draws: Array) -> Array:
        """The items of these tickets, which are in order. A number past the last ticket gives padding."""
        return take(self.holders, draws + look_up(self.removed, count_up_to(self.below, draws)))


@struct.dataclass
class Samples:
    """The positives come first, among the samples and among the rows; then the negatives, in item order."""

    ids: Array  # [rows], the item of each row; padding is the catalogue's size
    row: Any  # [samples], the row of each sample; padding is `rows`. A tile has none
    counts: Array  # [rows], how many samples each row has
    positives: Array
    total: Array  # samples, in all of the client's tiles
    tile: Tile = WHOLE
    size: Any = None  # the positives in all of the client's tiles, if it has several

    @property
    def all_positives(self) -> Array:
        return self.positives if self.size is None else self.size

    @property
    def positive(self) -> Array:
        """`[rows]`, whether the row's item is in the history."""
        return jnp.arange(len(self.ids)) < self.positives


@jax.named_scope("sampling")
def draw_samples(
    stream: Stream,
    history: Array,
    positives: Array,
    avoid: Array | None,
    negatives: int,
    items: int,
    width: int,
    free_items: Array | None = None,
    urn: Urn | None = None,
) -> Samples:
    """Draw `negatives` items for each positive, uniformly and with replacement from those not in `avoid`.

    `history` and `avoid` are sorted and padded with `items`. Without `avoid`, negatives avoid the history.
    `free_items` may list all the other items, which is faster and gives the same samples.
    With an `urn`, an item's chance follows its tickets.
    """
    chex.assert_rank([history, positives], [1, 0])
    if avoid is None:
        avoid = history
        free = items - positives
    else:
        free = items - (avoid < items).sum()
    tickets = urn and urn.without(avoid)
    if tickets:
        free = tickets.tickets
    drawn = jnp.where(free > 0, positives * negatives, 0)
    draws, new = _ordered_draws(stream, roomy(len(history) * negatives), drawn, free)
    if tickets:
        draws = tickets.items(jnp.maximum(draws, 0))
        new = jnp.diff(draws, prepend=-1) != 0

    # A draw is a rank among the free items, or an urn's item. Each distinct one gets a row, after the positives' rows.
    positive = jnp.arange(roomy(width)) < positives
    row = positives - 1 + running_count(new)
    row = jnp.where(jnp.arange(len(draws)) < drawn, row, len(positive))
    counts = add_at(positive.astype(jnp.float32), row, jnp.ones(len(row), jnp.float32))
    ranks = add_at(jnp.where(positive, -1, items).astype(jnp.int32), row, jnp.where(new, draws - items, 0))

    if tickets:
        ids = ranks[:width]
    elif free_items is None:
        ids = items_of_ranks(ranks, avoid, items)[:width]
    else:
        listed = look_up(free_items, jnp.clip(ranks, 0, items - 1)).astype(jnp.int32)
        ids = jnp.where(ranks < free, listed, items)[:width]
    own = min(len(history), width)
    ids = ids.at[:own].set(jnp.where(positive[:own], history[:own], ids[:own]))

    sample = jnp.arange(len(history) * (1 + negatives), dtype=jnp.int32)
    row = jnp.where(sample < positives, sample, look_up(row, jnp.clip(sample - positives, 0, len(row) - 1)))
    total = positives + drawn
    row = jnp.where(sample < total, row, width)
    chex.assert_shape([ids, counts[:width]], (width,))
    return Samples(ids=ids, row=row, counts=counts[:width], positives=positives, total=total)


def other_items(avoid: Array, items: int, urn: Urn | None) -> tuple[Array, Callable[[Array], Array]]:
    """How many items are not in `avoid`, and the way from their ranks, in order, to them. An urn counts tickets."""
    if urn is None:
        return items - (avoid < items).sum(dtype=jnp.int32), partial(items_of_ranks, avoid=avoid, items=items)
    tickets = urn.without(avoid)
    return tickets.tickets, tickets.items


def items_of_ranks(ranks: Array, avoid: Array, items: int) -> Array:
    """An item is its rank plus the number of avoided items with at most that many free ones below them."""
    below = jnp.where(avoid < items, avoid - jnp.arange(len(avoid), dtype=jnp.int32), items)
    return jnp.minimum(ranks + count_up_to(below, ranks), items)


def history_samples(history: Array, positives: Array, items: int, width: int) -> Samples:
    """The history alone, with no negatives."""
    rows = jnp.arange(width, dtype=jnp.int32)
    real = rows < positives
    ids = jnp.where(real, jnp.pad(history, (0, width))[:width], items)
    row = jnp.where(real, rows, width)[: len(history)]
    return Samples(ids=ids, row=row, counts=1.0 * real, positives=positives, total=positives)


def _ordered_draws(stream: Stream, room: int, drawn: Array, free: Array) -> tuple[Array, Array]:
    """`[room]` numbers, of which the first `drawn` are uniform below `free` and in order; and which are no repeats.

    Partial sums of exponentials, over their total, are uniform draws already in order. Whole-numbered gaps make
    the sums exact, whatever the padding.
    """
    turn = jnp.arange(room)
    gaps = gaps_between_draws(stream, turn, drawn)
    sums = running_sum(gaps)
    return draws_from_sums(stream, turn, drawn, free, gaps, sums, sums[-1])


def gaps_between_draws(stream: Stream, turn: Array, drawn: Array) -> Array:
    return jnp.where(turn < drawn, jnp.ceil(-jnp.log(stream.uniform(turn)) * _unit(drawn)), 0)


def draws_from_sums(
    stream: Stream, turn: Array, drawn: Array, free: Array, gaps: Array, sums: Array, whole: Array
) -> tuple[Array, Array]:
    """The draws of these turns, and which are no repeats. `sums` run over the `gaps`, and end at `whole`."""
    scale = free / (whole - jnp.log(stream.uniform(drawn)) * _unit(drawn))
    draws, before = (jnp.minimum((x * scale).astype(jnp.int32), free - 1) for x in (sums, sums - gaps))
    return draws, (turn == 0) | (draws != before)


def _unit(drawn: Array) -> Array:
    return 2.0**23 / (drawn + 32).astype(jnp.float32)


def with_other_rows(samples: Samples) -> Samples:
    """A working set as wide as the catalogue, with the items that were not sampled in place of its padding."""
    items = len(samples.ids)
    other = jnp.full(items, samples.positives > 0).at[samples.ids].set(False, mode="drop")
    row = jnp.where(other, items - running_count(other), items)
    return replace(samples, ids=samples.ids.at[row].set(jnp.arange(items, dtype=jnp.int32), mode="drop"))


def with_extra_rows(samples: Samples, extra: Array, items: int) -> Samples:
    """With a row at the end for each of `extra`. It is padding if the item has a row already, or is none."""
    repeated = jnp.tril(extra[:, None] == extra[None], -1).any(axis=1)
    repeated |= (extra[:, None] == samples.ids[None]).any(axis=1)
    new = jnp.where(repeated | (extra < 0) | (extra >= items) | (samples.positives == 0), items, extra)
    row = jnp.where(samples.row < len(samples.ids), samples.row, len(samples.ids) + len(extra))
    return replace(samples, ids=jnp.append(samples.ids, new), row=row, counts=jnp.pad(samples.counts, (0, len(extra))))
