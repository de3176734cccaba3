"""The low-rank buffer AB that a client adds to the item table. A is `[rows, rank]`, B is `[rank, dim]`."""

import jax.numpy as jnp
from jax import Array


def calibrated_score(p: Array, Q: Array, A: Array, B: Array) -> Array:
    """(Q + AB)p, without forming AB."""
    return Q @ p + A @ (B @ p)


def buffer_ratio(Q: Array, A: Array, B: Array, rows: Array) -> Array:
    """‖AB‖/‖Q‖ over the rows where the mask `rows` is true."""
    A = A * rows[:, None]
    buffer = jnp.vdot(A.T @ A, B @ B.T)
    table = jnp.einsum("rd,rd->r", Q, Q) @ rows.astype(Q.dtype)
    return jnp.sqrt(jnp.maximum(buffer, 0) / jnp.where(table > 0, table, 1))
