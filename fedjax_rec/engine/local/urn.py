"""Negatives that are not uniform. Each item has a whole number of tickets, so a draw passes over a history exactly."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from ..arrays import Stream, count_up_to, look_up, take

_TICKETS_AN_ITEM = 8
_FEWEST_TICKETS = 2**14


class Urn(NamedTuple):
    """All clients of a round share one."""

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
