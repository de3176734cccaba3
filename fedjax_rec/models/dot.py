"""Matrix factorisation's scorer, and the low-rank buffer AB that a client adds to the item table."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array


class Dot(nn.Module):
    """The score p·qᵢ. It has no weights of its own.

    Examples:
        >>> fr.models.Dot().apply({}, jnp.ones(4), jnp.ones((7, 4)))  # from [dim] and [rows, dim] to [rows]
    """

    def __call__(self, user: Array, items: Array) -> Array:
        """`user` is `[dim]` and `items` is `[rows, dim]`; the result is `[rows]`."""
        return items @ user


def is_dot(model: nn.Module) -> bool:
    """Whether the dot product's fast paths hold. A subclass may score otherwise."""
    return type(model) is Dot


def calibrated_score(p: Array, Q: Array, A: Array, B: Array) -> Array:
    """(Q + AB)p, without forming AB.

    Args:
        p: `[dim]`, the user's vector.
        Q: `[rows, dim]`, the item table.
        A: `[rows, rank]`, the buffer's first factor. It may end before Q does.
        B: `[rank, dim]`, its second.

    Returns:
        `[rows]` scores.

    Examples:
        >>> fr.models.calibrated_score(jnp.ones(4), jnp.ones((7, 4)), jnp.ones((7, 2)), jnp.ones((2, 4)))
    """
    return Q @ p + jnp.pad(A @ (B @ p), (0, len(Q) - len(A)))


def buffer_ratio(Q: Array, A: Array, B: Array, rows: Array, total: Callable[[Any], Any] | None = None) -> Array:
    """‖AB‖/‖Q‖ over some rows.

    Args:
        Q: `[rows, dim]`, the item table.
        A: `[rows, rank]`, the buffer's first factor.
        B: `[rank, dim]`, its second.
        rows: a mask of the rows that count. It may end before the table does.
        total: `client.total`, in a method that is `tiled`.

    Examples:
        >>> fr.models.buffer_ratio(jnp.ones((7, 4)), jnp.ones((7, 2)), jnp.ones((2, 4)), jnp.arange(7) < 3)
    """

    Q = Q[: len(rows)]
    A = A[: len(rows)].T
    # ‖AB‖² = ⟨AᵀA, BBᵀ⟩. For a batch of such small matrices, products with ones are fastest.
    of_A = jnp.where(rows, A[:, None] * A[None], 0) @ jnp.ones(len(rows), A.dtype)
    of_B = (B[:, None] * B[None]) @ jnp.ones(B.shape[1], B.dtype)
    buffer = jnp.vdot(of_A, of_B)
    table = jnp.where(rows[:, None], Q * Q, 0).sum()
    if total:
        buffer, table = total((buffer, table))
    return jnp.sqrt(jnp.maximum(buffer, 0) / jnp.where(table > 0, table, 1))
