"""The weighted mean, which is the default rule; and sums for each of a few groups of clients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Aggregator, Params, Server, Upload, add_rows, factored, leading, masked
from fedjax_rec.engine.arrays import for_each


class Mean(Aggregator):
    """The noisy sum of the uploads that arrived, over the weight that `server.average` names.

    A secret cohort's weight is unknown, so the expected one stands for it.
    """

    keeps_guarantee = tiled = True
    divides_by_expected = True

    def zero(self) -> Any:
        rows = jnp.zeros(self.server.items) if self.config["server.average"] == "touched" else None
        return {"sums": self.server.zeros(), "weight": jnp.zeros(()), "count": jnp.zeros(()), "rows": rows}

    @factored
    def add(self, total: Any, uploads: Upload) -> Any:
        rows = total["rows"]
        return {
            "sums": self.server.add(total["sums"], uploads),
            "weight": total["weight"] + (uploads.weight * uploads.first).sum(),
            "count": total["count"] + self.server.honest(uploads).sum(),
            "rows": None if rows is None else add_rows(rows, uploads.ids, uploads.weight[:, None] * uploads.touched),
        }

    def finish(self, total: Any) -> Params:
        everyone = total["weight"]
        if self.config["server.average"] == "population":
            everyone = self.server.population
        elif self.server.secret and self.divides_by_expected:
            everyone = self.config["participation"] * self.server.population

        def mean(name: str, sums: Any) -> Any:
            weight = total["rows"] if name in self.server.tables and total["rows"] is not None else everyone
            weight = jnp.where(weight > 0, weight, 1)
            return jax.tree.map(lambda x: x / leading(weight, x), sums)

        return {name: mean(name, sums) for name, sums in total["sums"].items()}

    def against_noise(self) -> str | None:
        by_row = self.config["server.average"] == "touched"
        return "server.average=touched tells the server about each client's history" if by_row else None


def empty_buckets(server: Server, count: int) -> Params:
    """The `sums` of each message, and the `weight` of their clients, each with a first axis over `count` buckets."""
    return {"sums": for_each(count, server.zeros()), "weight": jnp.zeros(count)}


def add_to_buckets(server: Server, buckets: Params, uploads: Upload, bucket: Array) -> Params:
    """The `buckets` plus a chunk's uploads, each times its weight, in its client's `bucket`."""
    weight = uploads.weight
    sent = (uploads.ids < server.items) & (weight > 0)[:, None]

    def add_table(total: Array, x: Array) -> Array:
        rows = total.reshape(-1, *total.shape[2:])
        ids = jnp.where(sent, bucket[:, None] * server.items + uploads.ids, len(rows))
        return add_rows(rows, ids, x * leading(weight, x)).reshape(total.shape)

    def add_whole(total: Array, x: Array) -> Array:
        return add_rows(total, bucket, masked(weight > 0, x * leading(weight, x)))

    sums = {
        name: jax.tree.map(add_table if name in server.tables else add_whole, x, uploads.values[name])
        for name, x in buckets["sums"].items()
    }
    return {"sums": sums, "weight": add_rows(buckets["weight"], bucket, weight)}
