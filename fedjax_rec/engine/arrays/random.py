"""Counter-based random numbers for sampling and shuffling.

Draw i of a stream is a hash of the stream and i. It therefore does not depend on how far an array is padded,
and costs a few integer operations where `jax.random` costs about a hundred.
"""

import math
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

_COHORT_ROUNDS = 32


def _mix(x: Array) -> Array:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


class Stream(NamedTuple):
    """A 64-bit seed, as two uint32 scalars."""

    low: Array
    high: Array

    def rng(self) -> Array:
        """This stream in the form that `jax.random` takes."""
        return jax.random.wrap_key_data(jnp.stack(self), impl="threefry2x32")

    def fast_rng(self) -> Array:
        """As `rng`, but `jax.random` then draws with this stream's own hash. It is for tables of noise."""
        return jax.random.wrap_key_data(jnp.stack(self), impl=_FAST)

    @jax.jit  # a round calls these two dozens of times, and so traces each shape once
    def bits(self, counter: ArrayLike) -> Array:
        return _mix(_mix(jnp.asarray(counter).astype(jnp.uint32) ^ self.low) + self.high)

    @jax.jit
    def fold(self, label: ArrayLike) -> "Stream":
        """An independent stream for each label."""
        return Stream(self.bits(label), Stream(self.high, ~self.low).bits(label))

    def named(self, name: str) -> "Stream":
        return self.fold(np.uint32(zlib.crc32(name.encode())))

    def branch(self, purpose: ArrayLike) -> "Stream":
        """A cheaper `fold`, for the last level only: two branchings in a row would commute."""
        step = jnp.asarray(purpose).astype(jnp.uint32)
        return Stream(self.low + step * jnp.uint32(0x9E3779B9), self.high + step * jnp.uint32(0x7F4A7C15))

    def uniform(self, counter: ArrayLike) -> Array:
        """Uniform numbers strictly between 0 and 1."""
        return ((self.bits(counter) >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def _random_bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    counters = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    bits = Stream(*key).bits(counters).astype(f"uint{width}")
    return bits if width <= 32 else bits << 32 | Stream(*key).named("low").bits(counters).astype(bits.dtype)


def _split(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.stack(Stream(*key).named("split").fold(jnp.arange(math.prod(shape)).reshape(shape)), axis=-1)


_FAST = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.stack([seed, 0]).astype(jnp.uint32),
    split=_split,
    random_bits=_random_bits,
    fold_in=lambda key, label: jnp.stack(Stream(*key).named("fold").fold(label)),
    name="murmur",
    tag="mm",
)


def permute(stream: Stream, x: Array, size: ArrayLike, rounds: int, inverse: bool = False) -> Array:
    """The place of each x in a random permutation of `range(size)`, by swap-or-not, with no sort.

    Two places are independent but for a chance of about 2^-rounds. An x outside the range gives any number.
    Each round undoes itself, so the `inverse`, from a place to what stands there, takes them backwards.
    """
    size = jnp.maximum(size, 1)
    words = stream.bits(rounds - 1 - jnp.arange(rounds) if inverse else jnp.arange(rounds))
    pivots = (_mix(words) % size.astype(jnp.uint32)).astype(jnp.int32)

    def swap_or_not(i: Array, x: Array) -> Array:
        # Shifted sign bits serve as masks: on a CPU, `where` here is not vectorised.
        partner = pivots[i] - x
        partner += (partner >> 31) & size
        swap = _mix(jnp.maximum(x, partner).astype(jnp.uint32) ^ words[i]).astype(jnp.int32) >> 31
        return x ^ ((x ^ partner) & swap)

    return jax.lax.fori_loop(0, rounds, swap_or_not, x, unroll=4)


def places_of(stream: Stream, users: Array, clients: ArrayLike) -> Array:
    """The place of each of `users` in a random order of all the clients."""
    return permute(stream, users, clients, _COHORT_ROUNDS)


def in_cohort(stream: Stream, users: Array, size: Array, clients: ArrayLike) -> Array:
    """Which of `users` are in a uniform sample of exactly `size` of all the clients. It needs no other user."""
    return (users >= 0) & (places_of(stream, users, clients) < size)
