"""How sharp a loss is at a point."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from optax import tree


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
