"""The low-rank buffer AB that a client adds to the item table. A is `[rows, rank]`, B is `[rank, dim]`."""

import jax
import jax.numpy as jnp
from jax import Array


def calibrated_score(p: Array, Q: Array, A: Array, B: Array) -> Array:
    """(Q + AB)p, without forming AB.

    Args:
        p: `[dim]`, the user's vector.
        Q: `[rows, dim]`, the item table.
        A: `[rows, rank]`, the buffer's first factor.
        B: `[rank, dim]`, its second.

    Returns:
        `[rows]` scores.

    Examples:
        >>> fr.models.calibrated_score(jnp.ones(4), jnp.ones((7, 4)), jnp.ones((7, 2)), jnp.ones((2, 4)))
    """
    return Q @ p + A @ (B @ p)


def buffer_ratio(Q: Array, A: Array, B: Array, rows: Array) -> Array:
    """‖AB‖/‖Q‖ over some rows.

    Args:
        Q: `[rows, dim]`, the item table.
        A: `[rows, rank]`, the buffer's first factor.
        B: `[rank, dim]`, its second.
        rows: a mask of the rows that count. It may end before the table does.

    Examples:
        >>> fr.models.buffer_ratio(jnp.ones((7, 4)), jnp.ones((7, 2)), jnp.ones((2, 4)), jnp.arange(7) < 3)
    """

    def ratio(Q: Array, A: Array, rows: Array) -> Array:
        A = A * rows[:, None]
        buffer = jnp.vdot(A.T @ A, B @ B.T)
        table = jnp.einsum("rd,rd->r", Q, Q) @ rows.astype(Q.dtype)
        return jnp.sqrt(jnp.maximum(buffer, 0) / jnp.where(table > 0, table, 1))

    # An accelerator gets every row's norm for nothing, in the pass that scores the rows.
    return jax.lax.platform_dependent(
        cpu=lambda: ratio(Q[: len(rows)], A[: len(rows)], rows),
        default=lambda: ratio(Q, A, jnp.pad(rows, (0, len(Q) - len(rows)))),
    )
