"""Bounds on an upload's norm."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

Tree = TypeVar("Tree")  # any pytree of arrays


def clip_l1(upload: Tree, bound: ArrayLike) -> tuple[Tree, Array]:
    """The upload scaled to an L1 norm of at most `bound`, and its norm before that.

    Args:
        upload: any pytree of arrays, which has one norm.
        bound: a scalar; 0 is no bound.

    Examples:
        >>> clipped, norm = fr.privacy.clip_l1({"Q": jnp.ones((7, 4))}, 1.0)
    """
    norms = (_total(jnp.abs(leaf)) for leaf in jax.tree.leaves(upload))
    return _scaled(upload, sum(norms, jnp.zeros(())), bound)


def clip_l2(upload: Tree, bound: ArrayLike) -> tuple[Tree, Array]:
    """The upload scaled to an L2 norm of at most `bound`, and its norm before that.

    Args:
        upload: any pytree of arrays, which has one norm.
        bound: a scalar; 0 is no bound.

    Examples:
        >>> clipped, norm = fr.privacy.clip_l2({"Q": jnp.ones((7, 4))}, 1.0)
    """
    square = sum((_total(leaf * leaf) for leaf in jax.tree.leaves(upload)), jnp.zeros(()))
    return _scaled(upload, jnp.sqrt(jnp.where(square == 0, 1, square)) * (square != 0), bound)


def _total(x: Array) -> Array:
    """On a CPU, products are several times as fast as a reduction. Flattening a table first stops vectorisation."""

    def by_products(x: Array) -> Array:
        for length in reversed(x.shape):
            x = x @ jnp.ones(length, x.dtype)
        return x

    return jax.lax.platform_dependent(x, cpu=by_products, default=jnp.sum)


def shrinkage(norm: Array, bound: ArrayLike) -> Array:
    """The factor that brings `norm` within `bound`, where 0 is no bound."""
    over = (jnp.asarray(bound) > 0) & (norm > bound)
    return jnp.where(over, bound / jnp.where(over, norm, 1), 1)


def _scaled(upload: Tree, norm: Array, bound: ArrayLike) -> tuple[Tree, Array]:
    return jax.tree.map(lambda leaf: leaf * shrinkage(norm, bound), upload), norm


def mean_direction(table: Array) -> Array:
    """The unit vector along the mean row of `[items, ...]`."""
    mean = table.mean(axis=0)
    return mean / jnp.maximum(jnp.linalg.norm(mean.ravel()), 1e-30)


def damp(rows: Array, direction: Array, share: ArrayLike) -> Array:
    """`[rows, ...]` less `share` of each row's part along the unit vector `direction`."""
    along = jnp.expand_dims(jnp.tensordot(rows, direction, direction.ndim), range(1, rows.ndim))
    return rows - along * (share * direction)[None]
