"""Matrix factorisation's scorer."""

import flax.linen as nn
from jax import Array


class Dot(nn.Module):
    """The score p·qᵢ. It has no weights of its own."""

    def __call__(self, user: Array, items: Array) -> Array:
        """`user` is `[dim]` and `items` is `[rows, dim]`; the result is `[rows]`."""
        return items @ user
