"""The ratio γ of one gap to the one before it, and the bound that PFedCLR builds on γ < 1."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.typing import ArrayLike

_QUANTILES = {"q10": 0.1, "median": 0.5, "q90": 0.9, "max": 1.0}


class Rate(NamedTuple):
    """A fitted γ with its 95% interval."""

    gamma: Array
    low: Array
    high: Array


class Bound(NamedTuple):
    holds: Array  # whether γ < 1
    value: Array  # NaN when it is not


def ratio(gap: ArrayLike, previous: ArrayLike) -> Array:
    """γ for norms of δ. No gap in either round is NaN, and a gap that opens from none is infinite.

    Args:
        gap: norms of any shape.
        previous: the norms of the round before, in the same shape.

    Examples:
        >>> fr.theory.ratio(jnp.array([1.0, 3.0]), jnp.array([2.0, 2.0]))
    """
    return jnp.divide(gap, previous)


def ratio_summary(ratios: Array) -> dict[str, Array]:
    """`median`, `q10`, `q90`, `max`, the share `above_1`, and the `count` of the ratios that are not NaN.

    Args:
        ratios: of any shape.

    Examples:
        >>> fr.theory.ratio_summary(jnp.array([0.5, 1.5, jnp.nan]))["above_1"]
    """
    ordered = jnp.sort(ratios.ravel())
    count = (~jnp.isnan(ratios)).sum()
    # A quantile is the nearest ratio, since a mean of neighbours could not take an infinite one.
    summary = {name: ordered[jnp.round(q * jnp.maximum(count - 1, 0)).astype(int)] for name, q in _QUANTILES.items()}
    return summary | {"above_1": (ratios > 1).sum() / count, "count": count}


def fit_rate(gaps: ArrayLike) -> Rate:
    """Least squares for log δ(t + 1) = log δ(t) + log γ, on a `[rounds]` series, with Student's interval.

    The interval treats the steps as independent. Steps from or to a gap that is zero or NaN are left out.

    Args:
        gaps: `[rounds]`, the norms of δ.

    Returns:
        `gamma`, with the `low` and `high` ends of its 95% interval.

    Examples:
        >>> fr.theory.fit_rate(jnp.array([8.0, 4.1, 2.0, 1.0])).gamma
    """
    steps = jnp.diff(jnp.log(gaps))
    steps = jnp.where(jnp.isfinite(steps), steps, jnp.nan)
    count = jnp.isfinite(steps).sum()
    critical = jnp.asarray(scipy.special.stdtrit(np.arange(-1, len(steps)), 0.975), steps.dtype)[count]
    mean = jnp.nanmean(steps)
    margin = critical * jnp.nanstd(steps, ddof=1) / jnp.sqrt(count)
    return Rate(jnp.exp(mean), jnp.exp(mean - margin), jnp.exp(mean + margin))


def skew_bound(rate: ArrayLike, skew_per_gap: ArrayLike, first_gap: ArrayLike, gamma: ArrayLike) -> Bound:
    """ηK‖δ(0)‖/(1 - γ), which bounds η times the skew summed over all rounds if the gap contracts by γ.

    Args:
        rate: η, the learning rate of p.
        skew_per_gap: K.
        first_gap: ‖δ(0)‖.
        gamma: γ.

    Returns:
        `holds`, which is whether γ < 1, and the `value`, which is NaN if not.

    Examples:
        >>> fr.theory.skew_bound(rate=0.1, skew_per_gap=2.0, first_gap=1.0, gamma=0.9).value
    """
    holds = jnp.less(gamma, 1)
    return Bound(
        holds, jnp.where(holds, jnp.multiply(rate, skew_per_gap) * first_gap / jnp.subtract(1, gamma), jnp.nan)
    )
