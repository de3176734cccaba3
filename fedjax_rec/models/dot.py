"""Matrix factorisation's scorer."""

import flax.linen as nn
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
