"""The loop over a cohort, in chunks."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import largest, put, running_count

Carry = TypeVar("Carry")


def room_for(count: int, share: float) -> int:
    """Room for those of `count` clients who are in a cohort of this share, but for a chance below 10⁻¹²."""
    return min(count, math.ceil(count * share + 8 * math.sqrt(count * share) + 20))


def for_chunks(
    chosen: Array, chunk: int, visit: Callable[[Array, Carry], Carry], carry: Carry, static: bool = False
) -> Carry:
    """Call `visit(slots, carry)` on the chosen positions, `chunk` at a time. Padding is `len(chosen)`.

    Unless it is `static`, the number of calls is traced, so a small cohort costs little and compiles nothing new.
    """
    count = len(chosen)
    room = count + -count % chunk
    queue = running_count(chosen)
    places = jnp.where(chosen, queue - 1, room)
    order = put(jnp.full(room, count, jnp.int32), places, jnp.arange(count, dtype=jnp.int32)).reshape(-1, chunk)
    trips = len(order) if static else largest((queue[-1] + chunk - 1) // chunk)
    return jax.lax.fori_loop(0, trips, lambda i, carry: visit(order[i], carry), carry)


def of_chosen(work: Callable[[Array], Any], chosen: Array, chunk: int) -> Any:
    """`[len(chosen), ...]`: what `work(slot)` gives at each chosen position, and zeros at the others."""
    many = jax.jit(jax.vmap(work))  # traced once, for its shapes and for the loop
    shapes = many.eval_shape(jnp.zeros(chunk, jnp.int32))
    zeros = jax.tree.map(lambda x: jnp.zeros((len(chosen), *x.shape[1:]), x.dtype), shapes)
    return for_chunks(chosen, chunk, lambda slots, found: put(found, slots, many(slots)), zeros)
