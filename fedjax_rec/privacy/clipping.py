"""Bounds on an upload's norm, and the quantiles of the norms that met them."""

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array
from jax.typing import ArrayLike

QUANTILES = (10, 50, 90)
_DROPPED_BITS = 18  # a float32's exponent and the first five bits of its fraction name its bin


def clip_l1(upload: ArrayTree, bound: ArrayLike) -> tuple[ArrayTree, Array]:
    """The upload scaled to an L1 norm of at most `bound` (0 for no bound), and its norm before that."""
    # As a product it is several times as fast on a CPU as a reduction.
    norms = (jnp.vdot(jnp.abs(leaf), jnp.ones_like(leaf), precision="highest") for leaf in jax.tree.leaves(upload))
    return _scaled(upload, sum(norms, jnp.zeros(())), bound)


def clip_l2(upload: ArrayTree, bound: ArrayLike) -> tuple[ArrayTree, Array]:
    """Likewise for the L2 norm."""
    square = sum((jnp.vdot(leaf, leaf, precision="highest") for leaf in jax.tree.leaves(upload)), jnp.zeros(()))
    return _scaled(upload, jnp.sqrt(square), bound)


def _scaled(upload: ArrayTree, norm: Array, bound: ArrayLike) -> tuple[ArrayTree, Array]:
    over = (jnp.asarray(bound) > 0) & (norm > bound)
    scale = jnp.where(over, bound / jnp.where(over, norm, 1), 1)
    return jax.tree.map(lambda leaf: leaf * scale, upload), norm


def mean_direction(table: Array) -> Array:
    """The unit vector along the mean row of `[items, ...]`."""
    mean = table.mean(axis=0)
    return mean / jnp.maximum(jnp.linalg.norm(mean.ravel()), 1e-30)


def damp(rows: Array, direction: Array, share: ArrayLike) -> Array:
    """`[rows, ...]` less `share` of each row's part along the unit vector `direction`."""
    return rows - jnp.expand_dims(jnp.tensordot(rows, direction, direction.ndim), range(1, rows.ndim)) * (
        share * direction
    )


def no_norms() -> Array:
    """An empty histogram of norms. Unlike a sort, it can be summed over chunks and devices."""
    return jnp.zeros(2 ** (31 - _DROPPED_BITS), jnp.int32)


def count_norms(histogram: Array, norms: Array, real: Array) -> Array:
    bins = jax.lax.bitcast_convert_type(jnp.abs(norms), jnp.int32) >> _DROPPED_BITS
    return histogram.at[bins].add(real.astype(jnp.int32), mode="drop")


def norm_quantiles(histogram: Array) -> Array:
    """The `QUANTILES`, each within 1.6%."""
    below = jnp.cumsum(histogram)
    bins = (below < below[-1] * (jnp.array(QUANTILES)[:, None] / 100)).sum(axis=1)
    middles = (bins << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)
    return jnp.where(bins > 0, jax.lax.bitcast_convert_type(middles, jnp.float32), 0)
