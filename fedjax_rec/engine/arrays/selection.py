"""The largest of many numbers, with no sort."""

import jax
import jax.numpy as jnp
from jax import Array

from .indexing import running_count

_DIGITS = (21, 11), (10, 11), (0, 10)  # a float32's bits, from the highest: where each digit begins, and its length


def among_largest(values: Array, count: Array) -> Array:
    """Which of `values` are the `count` largest. Of two that tie the earlier wins. NaN and -inf never do.

    The smallest winner is found one digit at a time, from a histogram of the values that agree with it so far.
    """
    eligible = values > -jnp.inf
    codes = jnp.where(eligible, _in_order(values), 0)
    bar = jnp.uint32(0)
    for shift, length in _DIGITS:
        agrees = (codes ^ bar) >> shift >> length == 0
        digits = jnp.where(agrees, (codes >> shift) % 2**length, 2**length).astype(jnp.int32)
        histogram = jnp.zeros(2**length, jnp.int32).at[digits].add(1, mode="drop", wrap_negative_indices=False)
        above = histogram.sum() - jnp.cumsum(histogram)
        digit = (above >= count).sum().clip(max=2**length - 1)
        count -= above[digit]
        bar |= digit.astype(jnp.uint32) << shift
    ties = codes == bar
    return eligible & ((codes > bar) | (ties & (running_count(ties) <= count)))


def _in_order(values: Array) -> Array:
    """Whole numbers in the same order as `values`."""
    bits = jax.lax.bitcast_convert_type(jnp.abs(values).astype(jnp.float32), jnp.uint32)
    return jnp.where(values < 0, jnp.uint32(2**31) - bits, jnp.uint32(2**31) + bits)
