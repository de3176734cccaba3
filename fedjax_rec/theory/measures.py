"""The theory's measures, as pure functions of arrays. `probes.py` takes them for every client of a run.

- Skew: how far aggregation turns the gradient of a client's private parameters.
- Contraction: the ratio γ of a client's gap δ to its gap a round before, and the bound that PFedCLR builds on γ < 1.
- Sharpness: how fast a loss rises around a point.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from optax import tree

_QUANTILES = {"q10": 0.1, "median": 0.5, "q90": 0.9, "max": 1.0}


class SkewTerms(NamedTuple):
    """Each is shaped like p. skew = scaling + shift + remainder."""

    clean: Any  # the gradient at the local table
    skew: Any
    scaling: Any
    shift: Any
    remainder: Any


def skew(loss: Callable[[Any, Any], Array], p: Any, local: Any, server: Any) -> Any:
    """The gradient of `loss(p, table)` for p at the server's table, less that at the local one.

    Args:
        loss: from p and a table to a scalar.
        p: the private parameters, any pytree.
        local: the client's table, such as `[rows, dim]`.
        server: the server's table, in the same shape.

    Returns:
        A gradient in the shape of `p`.

    Examples:
        >>> fr.theory.skew(lambda p, Q: jnp.square(Q @ p).sum(), jnp.ones(4), jnp.eye(4), 2 * jnp.eye(4))
    """
    return tree.sub(jax.grad(loss)(p, server), jax.grad(loss)(p, local))


def skew_terms(
    score: Callable[[Any, Any], Array], loss: Callable[[Array], Array], p: Any, local: Any, server: Any
) -> SkewTerms:
    """The skew of `loss(score(p, table))`, split to first order in δ = server - local.

    The scaling term comes from δ's change to the loss's slope in each score, and the shift term from its change
    to each score's gradient. For the dot product and cross-entropy they are Σ L₂(p·δᵢ)qᵢ and Σ L₁δᵢ.

    Args:
        score: from p and a table to `[rows]` scores.
        loss: from the scores to a scalar.
        p: the private parameters, any pytree.
        local: the client's table, such as `[rows, dim]`.
        server: the server's table, in the same shape.

    Returns:
        `clean`, `skew`, `scaling`, `shift` and `remainder`, each in the shape of `p`.

    Examples:
        >>> fr.theory.skew_terms(lambda p, Q: Q @ p, lambda s: s @ s, jnp.ones(4), jnp.eye(4), 2 * jnp.eye(4)).shift
    """

    def pull_back(table: Any, slopes: Array) -> Any:
        return jax.vjp(lambda p: score(p, table), p)[1](slopes)[0]

    gap = tree.sub(server, local)
    scores, score_change = jax.jvp(lambda table: score(p, table), (local,), (gap,))
    slopes, slope_change = jax.jvp(jax.grad(loss), (scores,), (score_change,))
    clean, shift = jax.jvp(lambda table: pull_back(table, slopes), (local,), (gap,))
    scaling = pull_back(local, slope_change)
    exact = tree.sub(pull_back(server, jax.grad(loss)(score(p, server))), clean)
    return SkewTerms(clean, exact, scaling, shift, tree.sub(exact, tree.add(scaling, shift)))


def calibration_terms(p: Array, rows: Array, labels: Array, weights: Array, rate: ArrayLike) -> tuple[Array, Array]:
    """What one step on a full buffer, from zero, adds to p's gradient: Σ -ηL₁L₂(p·p)qᵢ and Σ -ηL₁²p.

    They hold to first order in the rate, for the dot product and the cross-entropy Σ wᵢℓᵢ.

    Args:
        p: `[dim]`, the user's vector.
        rows: `[rows, dim]`, the items' vectors.
        labels: `[rows]`, 1 or 0.
        weights: `[rows]`, the wᵢ, which multiply L₁ and L₂.
        rate: η.

    Returns:
        The two terms, each `[dim]`.

    Examples:
        >>> fr.theory.calibration_terms(jnp.ones(4), jnp.ones((7, 4)), jnp.ones(7), jnp.ones(7), 0.1)
    """
    s = jax.nn.sigmoid(rows @ p)
    first = weights * (s - labels)
    second = weights * s * (1 - s)
    return -(p @ p) * rate * ((first * second) @ rows), -(first @ first) * rate * p


def angle(a: Any, b: Any, norm: Callable[[Any], Array] | None = None) -> Array:
    """The angle between two pytrees in degrees; NaN if either is zero.

    Args:
        a: a pytree of arrays.
        b: another of the same shapes.
        norm: the length of such a pytree; by default, its L2 norm.

    Examples:
        >>> fr.theory.angle(jnp.array([1.0, 0.0]), jnp.array([1.0, 1.0]))
    """
    norm = norm or tree.norm
    x, y = (tree.scale(1 / norm(side), side) for side in (a, b))
    return jnp.degrees(2 * jnp.arctan2(norm(tree.sub(x, y)), norm(tree.add(x, y))))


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


def loss_rise(loss: Callable[[Any], Array], params: Any, rho: ArrayLike) -> Array:
    """The rise in loss a distance ρ up the gradient, which is what SAM penalises.

    Args:
        loss: from the parameters to a scalar.
        params: any pytree of arrays.
        rho: the distance ρ.

    Examples:
        >>> fr.theory.loss_rise(lambda x: x @ x, jnp.ones(4), 0.05)
    """
    value, gradient = jax.value_and_grad(loss)(params)
    norm = tree.norm(gradient)
    return loss(tree.add_scale(params, rho / jnp.where(norm > 0, norm, 1), gradient)) - value


def top_eigenvalue(loss: Callable[[Any], Array], params: Any, key: Array, steps: int = 20) -> Array:
    """The Hessian's largest eigenvalue, by `steps` Hessian-vector products of Lanczos's method.

    It is the most positive one, even where a negative one is larger. Too few steps give too low a value.

    Args:
        loss: from the parameters to a scalar.
        params: any pytree of arrays.
        key: for the first vector.
        steps: the number of products.

    Examples:
        >>> fr.theory.top_eigenvalue(lambda x: x @ x, jnp.ones(4), jax.random.key(0))
    """
    flat, unflatten = ravel_pytree(params)
    _, product = jax.linearize(jax.grad(lambda x: loss(unflatten(x))), flat)

    def step(carry: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, Array, Array], tuple[Array, ...]]:
        previous, vector, beta = carry
        image = product(vector)
        alpha = image @ vector
        rest = image - alpha * vector - beta * previous
        # Once the vectors span an invariant subspace the rest is rounding, and the iteration stops.
        norm = jnp.linalg.norm(rest)
        going = norm > 1e-5 * jnp.linalg.norm(image)
        following = jnp.where(going, rest / jnp.where(going, norm, 1), 0)
        return (vector, following, going * norm), (alpha, going * norm, (vector != 0).any())

    start = jax.random.normal(key, flat.shape, flat.dtype)
    carry = jnp.zeros_like(flat), start / jnp.linalg.norm(start), jnp.zeros((), flat.dtype)
    _, (alphas, betas, used) = jax.lax.scan(step, carry, length=min(steps, len(flat)))
    diagonal = jnp.where(used, alphas, alphas[0])
    beside = jnp.diag(betas[:-1], 1)
    return jnp.linalg.eigvalsh(jnp.diag(diagonal) + beside + beside.T)[-1]
