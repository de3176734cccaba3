"""Who takes part in a round, and the loop over them in chunks."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fedjax_rec.engine.arrays.blocks import put
from fedjax_rec.engine.arrays.indexing import running_count
from fedjax_rec.engine.arrays.loops import largest
from fedjax_rec.engine.arrays.random import Stream, permute
from fedjax_rec.engine.rounds.state import COHORT, key_words, round_stream
from fedjax_rec.key import declare

Carry = TypeVar("Carry")
PARTICIPATION = declare("participation", 1.0, "share of the clients in a round", most=1, positive=True)
_COHORT_ROUNDS = 32


def cohort_size(participation: ArrayLike, clients: int) -> Array:
    return jnp.clip(jnp.round(participation * clients).astype(jnp.int32), 1, clients)


def room_for(count: int, share: float) -> int:
    """Room for those of `count` clients who are in a cohort of this share, but for a chance below 10⁻¹²."""
    return min(count, math.ceil(count * share + 8 * math.sqrt(count * share) + 20))


def in_cohort(stream: Stream, users: Array, size: Array, clients: ArrayLike) -> Array:
    """Which of `users` are in a uniform sample of exactly `size` of all the clients. It needs no other user."""
    return (users >= 0) & (permute(stream, users, clients, _COHORT_ROUNDS) < size)


@partial(jax.jit, static_argnames="clients")
def most_rounds(key: Array, participation: ArrayLike, clients: int, rounds: int) -> Array:
    """The rounds of the most-chosen client in a run started with `key`. The cohorts depend on no client's data."""
    words, size = key_words(key), cohort_size(participation, clients)

    def count(round: Array, rounds: Array) -> Array:
        return rounds + in_cohort(round_stream(words, COHORT, round), jnp.arange(clients), size, clients)

    return jax.lax.fori_loop(0, rounds, count, jnp.zeros(clients, jnp.int32)).max()


def for_chunks(
    chosen: Array, chunk: int, visit: Callable[[Array, Carry], Carry], carry: Carry, static: bool = False
) -> Carry:
    """Call `visit(slots, carry)` on the chosen positions, `chunk` at a time. Padding is `len(chosen)`.

    Unless it is `static`, the number of calls is traced, so a small cohort costs little and compiles nothing new.
    """
    count = len(chosen)
    room = count + -count % chunk
    queue, slots = running_count(chosen), jnp.arange(count, dtype=jnp.int32)
    order = put(jnp.full(room, count, jnp.int32), jnp.where(chosen, queue - 1, room), slots).reshape(-1, chunk)
    trips = len(order) if static else largest((queue[-1] + chunk - 1) // chunk)
    return jax.lax.fori_loop(0, trips, lambda i, carry: visit(order[i], carry), carry)
