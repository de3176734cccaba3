"""Skew: how far aggregation turns the gradient of a client's private parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from optax import tree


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


def angle(a: Any, b: Any) -> Array:
    """The angle between two pytrees in degrees; NaN if either is zero.

    Args:
        a: a pytree of arrays.
        b: another of the same shapes.

    Examples:
        >>> fr.theory.angle(jnp.array([1.0, 0.0]), jnp.array([1.0, 1.0]))
    """
    x, y = (flat / jnp.linalg.norm(flat) for flat in (ravel_pytree(a)[0], ravel_pytree(b)[0]))
    return jnp.degrees(2 * jnp.arctan2(jnp.linalg.norm(x - y), jnp.linalg.norm(x + y)))
