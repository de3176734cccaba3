"""The quantiles of the uploads' norms, from a histogram. Unlike a sort, it can be summed over chunks and devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import running_sum

NORM = "upload_norm"  # the measure whose quantiles are reported beside its mean
QUANTILES = (10, 50, 90)
_DROPPED_BITS = 18  # a float32's exponent and the first five bits of its fraction name its bin


def no_norms() -> Array:
    return jnp.zeros(2 ** (31 - _DROPPED_BITS), jnp.int32)


def count_norms(histogram: Array, norms: Array | None, real: Array) -> Array:
    if norms is None:
        return histogram
    bins = jax.lax.bitcast_convert_type(jnp.abs(norms).astype(jnp.float32), jnp.int32) >> _DROPPED_BITS
    return histogram.at[bins].add(real.astype(jnp.int32), mode="drop", wrap_negative_indices=False)


def norm_quantiles(histogram: Array) -> dict[str, Array]:
    """The `QUANTILES`, each within 1.6%."""
    below = running_sum(histogram.astype(jnp.float32))
    short = below[None] < below[-1] * np.array(QUANTILES, np.float32)[:, None] / 100
    bins = (short.astype(jnp.float32) @ jnp.ones_like(below)).astype(jnp.int32)
    middles = (bins << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)
    norms = jnp.where(bins > 0, jax.lax.bitcast_convert_type(middles, jnp.float32), 0)
    return {f"{NORM}_q{q}": x for q, x in zip(QUANTILES, norms, strict=True)}
