"""A sum of the uploads for each of a few groups of clients."""

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Params, Server, Upload, add_rows, leading, masked


def empty_buckets(server: Server, count: int) -> Params:
    """`[count, ...]` for each message."""
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), server.messages)


def add_to_buckets(server: Server, sums: Params, uploads: Upload, bucket: Array) -> Params:
    """`sums` plus a chunk's uploads, each times its weight, in its client's `bucket`."""
    weight = uploads.weight
    sent = (uploads.ids < server.items) & (weight > 0)[:, None]

    def add_table(total: Array, x: Array) -> Array:
        rows = total.reshape(-1, *total.shape[2:])
        ids = jnp.where(sent, bucket[:, None] * server.items + uploads.ids, len(rows))
        return add_rows(rows, ids, x * leading(weight, x)).reshape(total.shape)

    def add_whole(total: Array, x: Array) -> Array:
        return add_rows(total, bucket, masked(weight > 0, x * leading(weight, x)))

    return {
        name: jax.tree.map(add_table if name in server.tables else add_whole, x, uploads.values[name])
        for name, x in sums.items()
    }
