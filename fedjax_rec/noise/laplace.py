"""Laplace noise, for one client and for the sum of many."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

_EXACT_BELOW = 10
_LOWEST = -1 + 2.0**-24  # the float32 next to -1


def laplace_noise(key: Array, shape: tuple[int, ...], scale: ArrayLike) -> Array:
    """What one client adds to every coordinate of its upload.

    Args:
        key: for `jax.random`.
        shape: of the result.
        scale: λ, the Laplace scale.

    Examples:
        >>> fr.privacy.laplace_noise(jax.random.key(0), (7, 4), 0.1)
    """
    return jax.random.laplace(key, shape) * scale


def pooled_laplace_noise(key: Array, shape: tuple[int, ...], scale: ArrayLike, clients: ArrayLike) -> Array:
    """The sum of `clients` clients' noise, at a cost that does not grow with their number.

    That sum is exactly λ√(2G)·Z with G ~ Gamma(clients) and Z normal. G comes from Wilson and Hilferty's
    cube of a normal, which is too coarse for a few clients, so below ten the real draws are summed.

    Args:
        key: for `jax.random`.
        shape: of the result.
        scale: λ, the Laplace scale.
        clients: how many draws are summed.

    Examples:
        >>> fr.privacy.pooled_laplace_noise(jax.random.key(0), (7, 4), 0.1, 1000)
    """
    n = jnp.asarray(clients, jnp.float32)
    few = n < _EXACT_BELOW

    # Both cases transform one uniform draw, as `jax.random` would, so that the generator compiles once.
    def add(i: Array, total: Array) -> Array:
        u = jax.random.uniform(jnp.where(few, jax.random.fold_in(key, i), key), (2, *shape), jnp.float32, _LOWEST)
        z = jnp.sqrt(2) * jax.lax.erf_inv(u)
        gamma = n * jnp.maximum(0, 1 - 1 / (9 * n) + z[1] / jnp.sqrt(9 * n)) ** 3
        return total + scale * jnp.where(few, jnp.sign(u[0]) * jnp.log1p(-jnp.abs(u[0])), jnp.sqrt(2 * gamma) * z[0])

    return jax.lax.fori_loop(0, jnp.where(few, jnp.ceil(n), 1).astype(jnp.int32), add, jnp.zeros(shape))
