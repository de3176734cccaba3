"""Small symmetric systems: a spectrum, and conjugate gradients."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import masked, take

_NEGLIGIBLE = 1e-6  # of the largest eigenvalue, below which float32 knows nothing


def spectrum(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues, none below 0, and the eigenvectors of a matrix's symmetric part."""
    values, vectors = jnp.linalg.eigh(matrix)
    return jnp.maximum(values, 0), vectors


def inverse(diagonal: Array) -> Array:
    """1/x along the last axis, and 0 where x is negligible, so that a singular system has its least solution."""
    sound = diagonal > _NEGLIGIBLE * diagonal.max(axis=-1, keepdims=True) + 1e-30
    return jnp.where(sound, 1 / jnp.where(sound, diagonal, 1), 0)


def singular_vectors(tall: Array) -> tuple[Array, Array]:
    """The left singular vectors and the singular values of a matrix that every device has, the largest first.

    Two products cost less than a QR, and within a round each device takes a share of their rows.
    """
    axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    own = tall
    if axes:
        share = -(-len(tall) // jax.lax.axis_size(axes))
        rows = share * jax.lax.axis_index(axes) + jnp.arange(share)
        own = masked(rows < len(tall), take(tall, rows))
    squares, rotation = (jnp.flip(x, -1) for x in spectrum(jax.lax.psum(own.T @ own, axes)))
    vectors = own @ (rotation * jnp.sqrt(inverse(squares))[None])
    return jax.lax.all_gather(vectors, axes, tiled=True)[: len(tall)], jnp.sqrt(squares)


def conjugate_gradients(
    own: Callable[[Array], Array], residual: Array, vectors: Array, diagonal: Array, bound: Array, steps: int
) -> Array:
    """Solve (A + V diag Vᵀ)x = `residual`, where `own(x)` is Ax, and A is at most V diag(`bound`) Vᵀ.

    The second term preconditions. In ALS, A sums some of the outer products that V diagonalises the sum of, so the
    condition number is at most 1 + 1/α and a few steps suffice.
    """
    scale = inverse(diagonal + 0.01 * bound)

    def step(_: Array, carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        x, r, direction, size = carry
        product = own(vectors @ direction) @ vectors + diagonal * direction
        length = _ratio(size, direction @ product)
        x = x + length * direction
        r = r - length * product
        smaller = r @ (scale * r)
        # Once the residual is only rounding, further steps would amplify it.
        smaller = jnp.where(smaller > 1e-13 * first, smaller, 0)
        return x, r, scale * r + _ratio(smaller, size) * direction, smaller

    r = residual @ vectors
    first = r @ (scale * r)
    return vectors @ jax.lax.fori_loop(0, steps, step, (jnp.zeros_like(r), r, scale * r, first))[0]


def _ratio(a: Array, b: Array) -> Array:
    return jnp.where(b > 1e-30, a / jnp.where(b > 1e-30, b, 1), 0)
