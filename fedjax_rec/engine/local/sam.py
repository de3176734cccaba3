"""The gradient of sharpness-aware minimisation."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ..arrays import WHOLE, Params, Tile, added_up, only, without
from ..machine.hardware import on_cpu

Loss = Callable[[Params], Array]
Radii = Mapping[tuple[str, ...], ArrayLike]


def sam_gradient(loss: Loss, params: Params, radii: Radii) -> Params:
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
    return sharp_gradient(loss, params, radii, WHOLE, ())


def sharp_gradient(loss: Loss, params: Params, radii: Radii, tile: Tile, tables: Container[str]) -> Params:
    """`sam_gradient` on one `tile`, whose share of its client's loss is `loss`. The `tables` have rows."""
    if not radii:
        return tile.gradient(jax.grad(loss)(params), tables)

    def from_point(_: Array | int, before: tuple[Params, Params]) -> tuple[Params, Params]:
        gradient, steps = _uphill(loss, before[1], radii, tile, tables)
        return gradient, params | _moved(params, {name: x for step in steps for name, x in step.items()})

    # On a CPU the two gradients of a tile share one copy of the program, since compiling it costs more than looping.
    unroll = tile.whole or not on_cpu()
    return jax.lax.fori_loop(0, 2, from_point, (params, params), unroll=unroll)[0]


def separate_sam_gradients(loss: Loss, params: Params, radii: Radii, tile: Tile, tables: Container[str]) -> Params:
    """Like `sharp_gradient`, but each group's gradient is taken with that group moved alone."""
    gradient, steps = _uphill(loss, params, radii, tile, tables)
    sharp: Params = {}
    for step in steps:
        sharp |= jax.grad(lambda moving: loss(params | moving))(_moved(params, step))
    return gradient | tile.gradient(sharp, tables)


def _uphill(
    loss: Loss, params: Params, radii: Radii, tile: Tile, tables: Container[str]
) -> tuple[Params, list[Params]]:
    """The gradient g at θ; and for each group of names, the step ρ·g/‖g‖."""
    shares = jax.grad(loss)(params)
    # One sum over the tiles serves for the gradient and for the squares of its rows.
    squares = {
        name: _squares(x) for name, x in shares.items() if name in tables and any(name in names for names in radii)
    }
    whole, squares = tile.total((without(tables, shares), squares))
    gradient = shares | whole
    steps = []
    for names, rho in radii.items():
        square = sum(squares[name] if name in tables else _squares(gradient[name]) for name in names)
        steps.append(optax.tree.scale(rho * jax.lax.rsqrt(jnp.where(square > 0, square, 1)), only(names, gradient)))
    return gradient, steps


def _moved(params: Params, step: Params) -> Params:
    return optax.tree.add(only(step, params), step)


def _squares(tree: Any) -> Any:
    return sum(map(_square, jax.tree.leaves(tree)))


def _square(x: Array) -> Any:
    """‖x‖². On a CPU, XLA turns `vdot` of a few long rows into a reduction that is a hundred times slower."""
    if x.ndim == 2 and 32 * x.shape[0] < x.shape[1]:
        return (x * x).sum(axis=0) @ jnp.ones(x.shape[1], x.dtype) if len(x) > 4 else sum(row @ row for row in x)
    return added_up(x * x)
