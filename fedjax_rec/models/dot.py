"""Matrix factorisation's scorer."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array


class Dot(nn.Module):
    """The score p·qᵢ. It has no weights of its own.

    Examples:
        >>> fr.models.Dot().apply({}, jnp.ones(4), jnp.ones((7, 4)))  # from [dim] and [rows, dim] to [rows]
    """

    def __call__(self, user: Array, items: Array) -> Array:
        """`user` is `[dim]` and `items` is `[rows, dim]`; the result is `[rows]`."""
        return items @ user


def is_dot(model: nn.Module) -> bool:
    """Whether the dot product's fast paths hold. A subclass may score otherwise."""
    return type(model) is Dot


def change_of_items(
    user: Array, scores: Array, descend: Callable[[Array, Callable[[Array], Array]], Array]
) -> tuple[Array, Array]:
    """What a linear optimiser does to the item rows while p is frozen: it adds c uᵀ, for u = p/‖p‖. Gives c and u.

    Every row's gradient is a multiple of u, under SAM too, and moving a row by cᵢu adds cᵢ‖p‖ to its score. So
    `descend(start, score)` trains the `[rows]` numbers c alone, against the `scores` at the start.
    """
    square = user @ user
    length = jnp.sqrt(jnp.where(square > 0, square, 1))
    slope = length * (square > 0)
    return descend(jnp.zeros_like(scores), lambda c: scores + c * slope), user / length
