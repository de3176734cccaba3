"""Running sums, look-ups, scatters and selections, in the forms that XLA runs fastest under `vmap`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from ..machine.hardware import COMPARE_UP_TO, UNROLL_UP_TO, on_cpu

_BLOCK = 32
_DIGITS = (21, 11), (10, 11), (0, 10)  # a float32's bits, from the highest: where each digit begins, and its length


def added_up(x: Array) -> Array:
    """`x.sum()`. Under `vmap` on a CPU, a sum of products or a dot product of two vectors takes ten times as long."""
    return x.ravel() @ jnp.ones(x.size, x.dtype)


def running_sum(x: Array) -> Array:
    """`cumsum` as products with a triangle of ones. It is exact below 2²⁴, and fastest at a length from `roomy`."""
    if len(x) <= 4 * _BLOCK:
        return jnp.dot(x, np.tri(len(x), dtype=np.float32).T)
    blocks = jnp.pad(x, (0, -len(x) % _BLOCK)).reshape(-1, _BLOCK)
    within = jnp.dot(blocks, np.tri(_BLOCK, dtype=np.float32).T)
    return (within + (running_sum(within[:, -1]) - within[:, -1])[:, None]).ravel()[: len(x)]


def running_count(mask: Array) -> Array:
    """How many entries are true, up to and with each one."""
    if len(mask) > 2**24:
        return jnp.cumsum(mask, dtype=jnp.int32)
    return running_sum(mask.astype(jnp.float32)).astype(jnp.int32)


def running_total(counts: Array) -> Array:
    """`cumsum` of whole numbers, outside a `vmap` over clients. On a CPU it is one kernel, where `cumsum` has eight."""
    counts = counts.astype(jnp.int32)
    if not on_cpu():
        return jnp.cumsum(counts)
    return jax.lax.scan(lambda so_far, x: (so_far + x, so_far + x), jnp.int32(0), counts)[1]


def roomy(length: int) -> int:
    """The next length that `running_sum` need not pad."""
    return length if length <= 4 * _BLOCK else length + -length % _BLOCK


def _end_to_end(function: Callable[..., Array]) -> Callable[..., Array]:
    """Under `vmap`, lay the clients' vectors end to end. XLA takes several times as long with a second index."""
    single = custom_vmap(function)

    @single.def_vmap
    def many(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
        whole = (x if has else jnp.broadcast_to(x, (size, *x.shape)) for x, has in zip(arrays, batched, strict=True))
        return single(*whole), True

    return single


def _flat(vectors: Array, index: Array) -> Array:
    starts = jnp.arange(0, vectors.size, vectors.shape[-1], dtype=index.dtype)
    return starts.reshape(*vectors.shape[:-1], 1) + index


@_end_to_end
def look_up(vector: Array, index: Array) -> Array:
    """`vector[index]`, for indices within it."""
    return vector.ravel().at[_flat(vector, index)].get(mode="promise_in_bounds", wrap_negative_indices=False)


@_end_to_end
def add_at(vector: Array, index: Array, values: Array) -> Array:
    """`vector.at[index].add(values)`, ignoring indices past its end."""
    entries = vector.ravel().at[jnp.where(index < vector.shape[-1], _flat(vector, index), vector.size)]
    return entries.add(values.astype(vector.dtype), mode="drop", wrap_negative_indices=False).reshape(vector.shape)


def count_up_to(few: Array, many: Array) -> Array:
    """How many entries of `few` are at most each of `many`. Both are in order."""
    if len(few) <= UNROLL_UP_TO:
        return sum((few[i] <= many).astype(jnp.int32) for i in range(len(few)))  # type: ignore[return-value]
    if len(few) > len(many):
        return _count_below(few, many + 1)
    if len(few) <= COMPARE_UP_TO and not on_cpu():
        return (few[None] <= many[:, None]).sum(axis=1, dtype=jnp.int32)
    # Searching for the few among the many, and not the other way round, takes fewer searches.
    passed = add_at(jnp.zeros(len(many), jnp.float32), _count_below(many, few), jnp.ones(len(few), jnp.float32))
    return running_sum(passed).astype(jnp.int32)


def _count_below(ordered: Array, values: Array) -> Array:
    """How many entries of `ordered` are below each of `values`, by bisection."""
    steps = len(ordered).bit_length()

    def halve(i: Array, count: Array) -> Array:
        trial = jnp.minimum(count + (1 << steps - 1 >> i), len(ordered)).astype(count.dtype)
        return jnp.where(look_up(ordered, trial - 1) < values, trial, count)

    return jax.lax.fori_loop(0, steps, halve, jnp.zeros_like(values))


@custom_vmap
def largest(count: Array) -> Array:
    """`count`, or under any number of `vmap`s its maximum over them.

    A loop with a batched trip count copies its whole carry at every step. With this count it does not,
    and its body must make the surplus steps change nothing.
    """
    return count


@largest.def_vmap
def _largest_of_batch(size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return largest(count.max(axis=0) if batched[0] else count), False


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
    return eligible & ((codes > bar) | (ties & (running_total(ties) <= count)))


def _in_order(values: Array) -> Array:
    """Whole numbers in the same order as `values`."""
    bits = jax.lax.bitcast_convert_type(jnp.abs(values).astype(jnp.float32), jnp.uint32)
    return jnp.where(values < 0, jnp.uint32(2**31) - bits, jnp.uint32(2**31) + bits)


def order_of_float(x: Array) -> Array:
    """Whole numbers in the same order as `x` has in float32."""
    return _flipped(jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32))


def float_of_order(order: Array) -> Array:
    return jax.lax.bitcast_convert_type(_flipped(order), jnp.float32)


def _flipped(bits: Array) -> Array:
    return bits ^ ((bits >> 31) & 2**31 - 1)
