"""Laplace noise, for one client and for the sum of many."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

_EXACT_BELOW = 10


def laplace_noise(key: Array, shape: tuple[int, ...], scale: ArrayLike) -> Array:
    """What one client adds to every coordinate of its upload."""
    return jax.random.laplace(key, shape) * scale


def pooled_laplace_noise(key: Array, shape: tuple[int, ...], scale: ArrayLike, clients: ArrayLike) -> Array:
    """The sum of `clients` clients' noise, at a cost that does not grow with their number.

    That sum is exactly λ√(2G)·Z with G ~ Gamma(clients) and Z normal. G comes from Wilson and Hilferty's
    cube of a normal, which is too coarse for a few clients, so below ten the real draws are summed.
    """
    n = jnp.asarray(clients, jnp.float32)

    def summed() -> Array:
        def add(i: Array, total: Array) -> Array:
            return total + (i < n) * laplace_noise(jax.random.fold_in(key, i), shape, scale)

        return jax.lax.fori_loop(0, _EXACT_BELOW - 1, add, jnp.zeros(shape))

    def mixed() -> Array:
        z, other = jax.random.normal(key, (2, *shape))
        gamma = n * jnp.maximum(0, 1 - 1 / (9 * n) + other / jnp.sqrt(9 * n)) ** 3
        return scale * jnp.sqrt(2 * gamma) * z

    return jax.lax.cond(n < _EXACT_BELOW, summed, mixed)
