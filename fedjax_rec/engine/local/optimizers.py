"""The optimisers that configurations name, and a user's own. Adam is optax's, arranged to divide less."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

_B1 = 0.9
_B2 = 0.999
_EPSILON = 1e-8
_SMOOTH_ROOT = 1e-30  # under a square root it changes no step, and gives the root of 0 a derivative


class Elementwise(optax.GradientTransformationExtraArgs):
    """One of ours, which may be given a table as `[dim, rows]`. A user's own always gets `[rows, dim]`."""


class Linear(Elementwise):
    """An optimiser whose steps are sums of its gradients, so that they stay in any subspace that those lie in."""


def adam(rate: ArrayLike, eps: Any = _EPSILON, b1: Any = _B1, b2: Any = _B2, root: float = 0) -> Any:
    """`optax.adam`, with its bias corrections moved into the rate and ε: one division a number, not three."""
    if not isinstance(b1, float) or not isinstance(b2, float) or callable(rate):
        return optax.adam(rate, b1, b2, eps, root)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = state.count + 1
        first = 1 - b1**count
        second = jnp.sqrt(1 - b2**count)
        # At so late a count optax's own corrections are the constant 1, which the compiler drops.
        late = state._replace(count=jnp.int32(2**30))
        direction, state = optax.scale_by_adam(b1, b2, eps * second, root).update(gradient, late)
        return optax.tree.scale(-second / first * rate, direction), state._replace(count=count)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def adam_along(rate: ArrayLike, vector: Array) -> Elementwise:
    """Adam, exactly, for item rows whose gradients are all multiples cᵢ of one `[dim]` vector v.

    Coordinate k steps by sign(vₖ) times Adam's step for cᵢ with ε/|vₖ|, so the moments are one number a row.
    """
    k = jnp.abs(vector).argmax()
    scale = 1 / jnp.where(vector[k] == 0, 1, vector[k])
    scalar = adam(rate, _EPSILON / jnp.abs(vector)[:, None])

    def update(gradient: Array, state: Any, params: Any = None, *, rows_last: bool, **_: Any) -> tuple[Array, Any]:
        step, state = scalar.update((gradient if rows_last else gradient.T)[k][None] * scale, state)
        step *= jnp.sign(vector)[:, None]
        return step if rows_last else step.T, state

    return Elementwise(lambda rows: scalar.init(jnp.zeros((1, rows.size // len(vector)))), update)


def _adaptive(
    second: Callable[..., Array], rate: Any, b1: Any = _B1, b2: Any = 0.99, eps: Any = 1e-3, root: float = 0
) -> Any:
    """Reddi et al., "Adaptive Federated Optimization", ICLR 2021: no bias correction, and v starts at ε²."""

    def init(params: Any) -> Any:
        zeros = optax.tree.zeros_like(params)
        return {"m": zeros, "v": jax.tree.map(lambda x: x + eps**2, zeros)}

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        m = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state["m"], gradient)
        v = jax.tree.map(lambda v, g: second(v, g * g, b2), state["v"], gradient)
        return jax.tree.map(lambda m, v: -rate * m / (jnp.sqrt(v + root) + eps), m, v), {"m": m, "v": v}

    return optax.GradientTransformation(init, update)


def _rmsprop(rate: Any, b2: Any = _B2, eps: Any = _EPSILON, root: float = 0) -> Any:
    if root:  # the same steps
        return optax.adam(rate, 0.0, b2, eps, root)
    return optax.rmsprop(rate, b2, eps, eps_in_sqrt=False, bias_correction=True)


OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": lambda rate, root: optax.sgd(rate),
    "momentum": lambda rate, root, b1=_B1: optax.sgd(rate, momentum=b1),
    "adam": adam,
    "rmsprop": _rmsprop,
}
SERVER_OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adamw": adam,  # whose weight decay is no part of the gradient
    "fedadam": partial(_adaptive, lambda v, square, b2: b2 * v + (1 - b2) * square),
    "fedyogi": partial(_adaptive, lambda v, square, b2: v - (1 - b2) * square * jnp.sign(v - square)),
    "fedadagrad": partial(_adaptive, lambda v, square, b2: v + square),
}


def chosen_optimizer(
    choice: Any, rate: Any, weight_decay: ArrayLike | None, base_rate: ArrayLike, smooth: bool, **options: Any
) -> optax.GradientTransformation:
    """`choice` is a name, a function of the learning rate such as `optax.adamw`, or an optimiser.

    An optimiser has a learning rate already, which stands for `base_rate`. Its steps are scaled by rate/base_rate.
    """
    if isinstance(choice, str):
        optimizer = (OPTIMIZERS | SERVER_OPTIMIZERS)[choice](rate, root=_SMOOTH_ROOT if smooth else 0, **options)
    elif callable(choice):
        optimizer = choice(rate)
    else:
        optimizer = optax.chain(choice, optax.scale(rate / jnp.where(base_rate == 0, 1, base_rate)))
    if choice == "adamw":
        optimizer = optax.chain(optimizer, optax.add_decayed_weights(-rate * weight_decay))
    elif weight_decay is not None:
        optimizer = optax.chain(optax.add_decayed_weights(weight_decay), optimizer)
    kind = Linear if choice in ("sgd", "momentum") and weight_decay is None else Elementwise
    return kind(*optax.with_extra_args_support(optimizer)) if isinstance(choice, str) else optimizer


def first_step(optimizer: optax.GradientTransformation, params: Any) -> Array:
    """The longest step that a fresh optimiser takes from zeros for a gradient of ones: its rate, in effect."""
    zeros = optax.tree.zeros_like(params)
    steps, _ = optimizer.update(optax.tree.ones_like(params), optimizer.init(zeros), zeros)
    return jnp.stack([jnp.abs(step).max() for step in jax.tree.leaves(steps)]).max()
