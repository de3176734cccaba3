"""The optimisers that configurations name. All are optax's; Adam is arranged to divide less."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

_B1, _B2, _EPSILON = 0.9, 0.999, 1e-8


def adam(rate: ArrayLike, epsilon: Any = _EPSILON) -> optax.GradientTransformation:
    """`optax.adam`, with its bias corrections moved into the rate and ε: one division a number, not three."""

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = state.count + 1
        first, second = 1 - _B1**count, jnp.sqrt(1 - _B2**count)
        # At so late a count optax's own corrections are the constant 1, which the compiler drops.
        late = state._replace(count=jnp.int32(2**30))
        direction, state = optax.scale_by_adam(_B1, _B2, epsilon * second).update(gradient, late)
        return optax.tree.scale(-second / first * rate, direction), state._replace(count=count)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def adam_along(rate: ArrayLike, vector: Array) -> optax.GradientTransformationExtraArgs:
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

    return optax.GradientTransformationExtraArgs(
        lambda rows: scalar.init(jnp.zeros((1, rows.size // len(vector)))), update
    )


class Linear(optax.GradientTransformation):
    """An optimiser whose steps are sums of its gradients, so that they stay in any subspace that those lie in."""


OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "sgd": lambda rate: Linear(*optax.sgd(rate)),
    "momentum": lambda rate: Linear(*optax.sgd(rate, momentum=0.9)),
    "adam": adam,
    "rmsprop": lambda rate: optax.rmsprop(rate, _B2, _EPSILON, eps_in_sqrt=False, bias_correction=True),
}


def named_optimizer(name: str, rate: ArrayLike, weight_decay: ArrayLike | None) -> optax.GradientTransformation:
    optimizer = OPTIMIZERS[name](rate)
    return optimizer if weight_decay is None else optax.chain(optax.add_decayed_weights(weight_decay), optimizer)
