"""The gradient of sharpness-aware minimisation."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike


def sam_gradient(
    loss: Callable[[dict[str, Any]], Array],
    params: dict[str, Any],
    radii: Mapping[tuple[str, ...], ArrayLike],
) -> dict[str, Any]:
    """The gradient of `loss` at θ + ρ·g/‖g‖, where g is its gradient at θ.

    Args:
        loss: from the parameters to a scalar.
        params: θ, a pytree for each name.
        radii: a ρ for each tuple of names. Such a group has one norm, and with g = 0 or ρ = 0 it stays where it is.

    Returns:
        A gradient with the shapes of `params`.

    Examples:
        >>> fr.sam_gradient(lambda x: x["p"] @ x["p"], {"p": jnp.ones(3)}, {("p",): 0.1})
    """
    gradient = jax.grad(loss)(params)
    uphill = dict(params)
    for names, rho in radii.items():
        uphill |= _uphill(params, gradient, names, rho)
    return jax.grad(loss)(uphill) if radii else gradient


def separate_sam_gradients(
    loss: Callable[[dict[str, Any]], Array],
    params: dict[str, Any],
    radii: Mapping[tuple[str, ...], ArrayLike],
) -> dict[str, Any]:
    """Like `sam_gradient`, but each group's gradient is taken with that group moved alone."""
    gradient = jax.grad(loss)(params)
    sharp = dict(gradient)
    for names, rho in radii.items():
        sharp |= jax.grad(lambda group: loss(params | group))(_uphill(params, gradient, names, rho))
    return sharp


def _square(x: Array) -> Any:
    """‖x‖². On a CPU, XLA turns `vdot` of a few long rows into a reduction that is a hundred times slower."""
    if x.ndim == 2 and 32 * x.shape[0] < x.shape[1]:
        return (x * x).sum(axis=0) @ jnp.ones(x.shape[1], x.dtype) if len(x) > 4 else sum(row @ row for row in x)
    return jnp.vdot(x, x)


def _uphill(params: dict[str, Any], gradient: dict[str, Any], names: tuple[str, ...], rho: ArrayLike) -> Any:
    group = {name: gradient[name] for name in names}
    square = sum(map(_square, jax.tree.leaves(group)))
    step = rho * jax.lax.rsqrt(jnp.where(square > 0, square, 1))
    return optax.tree.add_scale({name: params[name] for name in names}, step, group)
