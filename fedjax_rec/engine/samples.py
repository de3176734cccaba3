"""One client's samples for a round, and the working set of item rows that they touch."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from fedjax_rec.engine.random import Stream

_COMPARE_UP_TO = 64
_BLOCK = 32


@struct.dataclass
class Samples:
    """The positives come first, among the samples and among the rows; then the negatives, in item order."""

    ids: Array  # [rows], the item of each row; padding is the catalogue's size
    row: Array  # [samples], the row of each sample; padding is `rows`
    counts: Array  # [rows], how many samples each row has
    positives: Array
    total: Array


def running_sum(x: Array) -> Array:
    """`cumsum` as products with a triangle of ones, which compiles and runs faster. Exact below 2²⁴."""
    if len(x) <= 4 * _BLOCK:
        return jnp.dot(x, np.tri(len(x), dtype=np.float32).T, precision="highest")
    blocks = jnp.pad(x, (0, -len(x) % _BLOCK)).reshape(-1, _BLOCK)
    within = jnp.dot(blocks, np.tri(_BLOCK, dtype=np.float32).T, precision="highest")
    return (within + (running_sum(within[:, -1]) - within[:, -1])[:, None]).ravel()[: len(x)]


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
    avoid, free = (history, items - positives) if avoid is None else (avoid, items - (avoid < items).sum())
    drawn = jnp.where(free > 0, positives * negatives, 0)
    slot = jnp.arange(len(history) * (1 + negatives))
    turn = slot - positives

    # Partial sums of exponentials, over their total, are uniform draws already in order, so that repeats
    # are neighbours. Whole-numbered gaps make the sums exact, whatever the padding.
    gaps = jnp.ceil(-jnp.log(stream.uniform(turn)) * (2.0**23 / (drawn + 32)))
    gaps = jnp.where((turn >= 0) & (turn < drawn), gaps, 0)
    sums = running_sum(gaps)
    scale = free / (sums[-1] - jnp.log(stream.uniform(drawn)) * (2.0**23 / (drawn + 32)))
    ranks, before = (jnp.minimum((x * scale).astype(jnp.int32), free - 1) for x in (sums, sums - gaps))

    # An item is its rank plus the number of avoided items with at most that many free ones below them.
    below = jnp.where(avoid < items, avoid - jnp.arange(len(avoid)), items)
    method = "compare_all" if len(avoid) <= _COMPARE_UP_TO else "scan"
    negative = ranks + jnp.searchsorted(below, ranks, side="right", method=method)
    item = jnp.where(turn < 0, jnp.pad(history, (0, len(slot) - len(history))), negative)

    new = (turn <= 0) | (ranks != before)
    row = jnp.where(turn < drawn, running_sum(new.astype(jnp.float32)).astype(jnp.int32) - 1, width)
    return Samples(
        ids=jnp.full(width, items, jnp.int32).at[row].set(item, mode="drop"),
        row=row,
        counts=jnp.zeros(width).at[row].add(1, mode="drop"),
        positives=positives,
        total=positives + drawn,
    )


def with_other_rows(samples: Samples) -> Samples:
    """A working set as wide as the catalogue, with the items that were not sampled in place of its padding."""
    items = len(samples.ids)
    other = jnp.full(items, samples.positives > 0).at[samples.ids].set(False, mode="drop")
    row = jnp.where(other, items - running_sum(other.astype(jnp.float32)).astype(jnp.int32), items)
    return replace(samples, ids=samples.ids.at[row].set(jnp.arange(items), mode="drop"))
