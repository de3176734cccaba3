"""Trip counts that stay unbatched under `vmap`."""

from jax import Array
from jax.custom_batching import custom_vmap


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
