"""An epoch's examples, shuffled and cut into batches. A batch is a weight for each of the loss's entries."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import Stream, add_at, largest, look_up, permute
from .losses import SHUFFLE_ROUNDS, Loss


class Batches(NamedTuple):
    """The batches of some epochs, in order."""

    at: Callable[[Array], Array]  # from a step's number to its batch
    count: Any  # this client's steps
    most: int  # the steps of the largest client that its size class can hold
    whole: bool  # whether every batch has all the examples


def _fits_one_batch(loss: Loss, size: int) -> bool:
    return size == 0 or len(loss.entry) <= size


def whole_batch(loss: Loss) -> Array:
    return loss.everything / jnp.maximum(loss.examples, 1)


def summed_batches(loss: Loss, shuffle: Stream, size: int) -> Array:
    """The sum of one epoch's batches."""
    if _fits_one_batch(loss, size):
        return whole_batch(loss)
    last = jnp.maximum(loss.examples - 1, 0) // size * size
    places = permute(shuffle, jnp.arange(len(loss.entry), dtype=jnp.int32), loss.examples, SHUFFLE_ROUNDS)
    share = 1 / jnp.where(places < last, size, jnp.maximum(loss.examples - last, 1))
    return add_at(jnp.zeros_like(loss.everything), loss.entry, share)


@jax.named_scope("shuffling")
def minibatches(loss: Loss, shuffles: Stream, size: int) -> Batches:
    """`shuffles` has a stream for each epoch."""
    epochs = len(shuffles.low)
    if _fits_one_batch(loss, size):
        return Batches(at=lambda _: whole_batch(loss), count=epochs, most=epochs, whole=True)
    nowhere = len(loss.everything)
    a_pass = (loss.examples + size - 1) // size
    room = epochs * -(-len(loss.entry) // size)

    def deal(turn: Array, entries: Array) -> Array:
        """Fill in this batch of every epoch."""
        places = (turn * size + jnp.arange(size)).astype(jnp.int32)
        real = places < loss.examples
        examples = jax.vmap(lambda shuffle: permute(shuffle, places, loss.examples, SHUFFLE_ROUNDS, inverse=True))
        dealt = jax.vmap(lambda x: jnp.where(real, look_up(loss.entry, x * real), nowhere))(examples(shuffles))
        steps = jnp.where(turn < a_pass, jnp.arange(epochs) * a_pass + turn, room)
        return entries.at[steps].set(dealt, mode="drop")

    entries = jax.lax.fori_loop(0, largest(a_pass), deal, jnp.full((room, size), nowhere, loss.entry.dtype))
    shares = 1 / jnp.clip(loss.examples - jnp.arange(room, dtype=jnp.int32) % jnp.maximum(a_pass, 1) * size, 1, size)

    def batch(t: Array) -> Array:
        return add_at(jnp.zeros_like(loss.everything), entries[t], jnp.ones(size, jnp.float32)) * shares[t]

    return Batches(at=batch, count=epochs * a_pass, most=room, whole=False)
