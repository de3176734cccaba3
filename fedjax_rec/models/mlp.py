"""The neural scorers of He et al., "Neural Collaborative Filtering", WWW 2017."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array


def _tower(widths: tuple[int, ...], user: Array, items: Array) -> Array:
    """ReLU layers on [p, qᵢ], as `[rows, widths[-1]]`. The first is in two halves, so p's is computed once."""
    x = nn.Dense(widths[0], name="items")(items)
    x = nn.relu(x + nn.Dense(widths[0], use_bias=False, name="user")(user)[None])
    for i, width in enumerate(widths[1:], 1):
        x = nn.relu(nn.Dense(width, name=f"hidden_{i}")(x))
    return x


class MLP(nn.Module):
    """One linear output on a tower of `layers` over [p, qᵢ].

    Attributes:
        layers: the widths of the hidden layers.

    Examples:
        >>> fr.build("fedmf", data, model=fr.models.MLP(layers=(8, 4)))
    """

    layers: tuple[int, ...] = (32, 16)

    @nn.compact
    def __call__(self, user: Array, items: Array) -> Array:
        """`user` is `[dim]` and `items` is `[rows, dim]`; the result is `[rows]`."""
        return nn.Dense(1, name="output")(_tower(self.layers, user, items))[:, 0]


class NeuMF(nn.Module):
    """One linear output on two branches: p ⊙ qᵢ, and a tower over the vectors' last `mlp_dim` entries.

    Attributes:
        layers: the widths of the tower's layers.
        mlp_dim: how many of a vector's entries go to the tower.

    Examples:
        >>> fr.build("fedmf", data, {"model": "neumf", "model.layers": "8-4", "model.mlp_dim": 4})
    """

    layers: tuple[int, ...] = (32, 16)
    mlp_dim: int = 16

    @nn.compact
    def __call__(self, user: Array, items: Array) -> Array:
        """`user` is `[dim + mlp_dim]` and `items` is `[rows, dim + mlp_dim]`; the result is `[rows]`."""
        dim = len(user) - self.mlp_dim
        tower = nn.Dense(1, name="output")(_tower(self.layers, user[dim:], items[:, dim:]))[:, 0]
        # At 1, the product branch starts as matrix factorisation.
        weights = self.param("product", nn.initializers.ones, (dim,))
        return tower + items @ jnp.pad(weights * user[:dim], (0, self.mlp_dim))
