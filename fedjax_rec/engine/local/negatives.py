"""One client's samples for a round, and the working set of item rows that they touch."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fedjax_rec.engine.arrays.indexing import add_at, count_up_to, look_up, roomy, running_count, running_sum
from fedjax_rec.engine.arrays.random import Stream
from fedjax_rec.key import declare

NEGATIVES = declare(
    "client.negatives", 4, "sampled negatives for each positive, drawn once a round", least=1, most=1000
)
RESAMPLE = declare("client.resample", True, "false draws the same negatives and batches in every round")


@struct.dataclass
class Samples:
    """The positives come first, among the samples and among the rows; then the negatives, in item order."""

    ids: Array  # [rows], the item of each row; padding is the catalogue's size
    row: Array  # [samples], the row of each sample; padding is `rows`
    counts: Array  # [rows], how many samples each row has
    positives: Array
    total: Array


@jax.named_scope("sampling")
def draw_samples(
    stream: Stream,
    history: Array,
    positives: Array,
    avoid: Array | None,
    negatives: int,
    items: int,
    width: int,
) -> Samples:
    """Draw `negatives` items for each positive, uniformly and with replacement from those not in `avoid`.

    `history` and `avoid` are sorted and padded with `items`. Without `avoid`, negatives avoid the history.
    """
    if negatives == 0:
        ids, rows = history[:width], jnp.arange(len(history), dtype=jnp.int32)
        real = rows[:width] < positives
        return Samples(
            jnp.where(real, ids, items), jnp.where(rows < positives, rows, width), 1.0 * real, positives, positives
        )
    avoid, free = (history, items - positives) if avoid is None else (avoid, items - (avoid < items).sum())
    drawn = jnp.where(free > 0, positives * negatives, 0)
    draws, new = _ordered_draws(stream, roomy(len(history) * negatives), drawn, free)

    # A draw is a rank among the free items. Each distinct one gets a row, after the positives' rows.
    positive = jnp.arange(roomy(width)) < positives
    row = positives - 1 + running_count(new)
    row = jnp.where(jnp.arange(len(draws)) < drawn, row, len(positive))
    counts = add_at(positive.astype(jnp.float32), row, jnp.ones(len(row), jnp.float32))
    ranks = add_at(jnp.where(positive, -1, items).astype(jnp.int32), row, jnp.where(new, draws - items, 0))

    # An item is its rank plus the number of avoided items with at most that many free ones below them.
    below = jnp.where(avoid < items, avoid - jnp.arange(len(avoid), dtype=jnp.int32), items)
    ids = jnp.minimum(ranks + count_up_to(below, ranks), items)[:width]
    own = min(len(history), width)
    ids = ids.at[:own].set(jnp.where(positive[:own], history[:own], ids[:own]))

    sample = jnp.arange(len(history) * (1 + negatives), dtype=jnp.int32)
    row = jnp.where(sample < positives, sample, look_up(row, jnp.clip(sample - positives, 0, len(row) - 1)))
    return Samples(ids, jnp.where(sample < positives + drawn, row, width), counts[:width], positives, positives + drawn)


def _ordered_draws(stream: Stream, room: int, drawn: Array, free: Array) -> tuple[Array, Array]:
    """`[room]` numbers, of which the first `drawn` are uniform below `free` and in order; and which are no repeats.

    Partial sums of exponentials, over their total, are uniform draws already in order. Whole-numbered gaps make
    the sums exact, whatever the padding.
    """
    turn, unit = jnp.arange(room), 2.0**23 / (drawn + 32).astype(jnp.float32)
    gaps = jnp.where(turn < drawn, jnp.ceil(-jnp.log(stream.uniform(turn)) * unit), 0)
    sums = running_sum(gaps)
    scale = free / (sums[-1] - jnp.log(stream.uniform(drawn)) * unit)
    draws, before = (jnp.minimum((x * scale).astype(jnp.int32), free - 1) for x in (sums, sums - gaps))
    return draws, (turn == 0) | (draws != before)


def with_other_rows(samples: Samples) -> Samples:
    """A working set as wide as the catalogue, with the items that were not sampled in place of its padding."""
    items = len(samples.ids)
    other = jnp.full(items, samples.positives > 0).at[samples.ids].set(False, mode="drop")
    row = jnp.where(other, items - running_count(other), items)
    return replace(samples, ids=samples.ids.at[row].set(jnp.arange(items, dtype=jnp.int32), mode="drop"))


def with_extra_rows(samples: Samples, extra: Array, items: int) -> Samples:
    """With a row at the end for each of `extra`. It is padding if the item has a row already, or is none."""
    repeated = jnp.tril(extra[:, None] == extra[None], -1).any(axis=1) | (extra[:, None] == samples.ids[None]).any(
        axis=1
    )
    new = jnp.where(repeated | (extra < 0) | (extra >= items) | (samples.positives == 0), items, extra)
    row = jnp.where(samples.row < len(samples.ids), samples.row, len(samples.ids) + len(extra))
    return replace(samples, ids=jnp.append(samples.ids, new), row=row, counts=jnp.pad(samples.counts, (0, len(extra))))
