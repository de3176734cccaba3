"""A robust rule that needs only sums, and so can have noise."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Params, Upload, add_rows, leading
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key

from .mean import Mean, add_to_buckets, empty_buckets


class MedianOfMeans(Mean):
    """Each round, put each client in one of a few buckets at random, and take each coordinate's median of their means.

    It withstands fake clients only while most buckets have none. An upload that is not finite counts as not sent.
    """

    name = "median-of-means"
    keys = {"server.buckets": Key(9, "the buckets of `median-of-means`", least=1, most=1000)}
    robust = True
    divides_by_expected = False
    keeps_guarantee = True  # a client is in one bucket, whatever its data, and each bucket's sum has its own noise

    def check(self) -> None:
        if self.config["server.average"] == "touched":
            raise InputError("server.average=touched does not apply to median-of-means.")

    def zero(self) -> Any:
        buckets = self.config["server.buckets"]
        return empty_buckets(self.server, buckets) | {"count": jnp.zeros(buckets)}

    def add(self, total: Any, uploads: Upload) -> Any:
        buckets = self.config["server.buckets"]
        finite = sum(x.reshape(len(x), -1) @ jnp.ones(x[0].size, x.dtype) for x in jax.tree.leaves(uploads.values))
        uploads = uploads._replace(weight=jnp.where(jnp.isfinite(finite), uploads.weight, 0))
        bucket = (self.server.stream("buckets").uniform(uploads.user) * buckets).astype(jnp.int32)
        count = add_rows(total["count"], bucket, 1.0 * self.server.honest(uploads))
        return add_to_buckets(self.server, total, uploads, bucket) | {"count": count}

    def finish(self, total: Any) -> Params:
        weight = total["weight"]
        numbers = jnp.arange(self.config["server.buckets"])
        noisy = jax.lax.map(lambda x: self.server.noisy(*x), (total["sums"], total["count"], numbers))
        used = jnp.maximum((weight > 0).sum(), 1)
        share = weight.sum() / self.server.population if self.config["server.average"] == "population" else 1

        def median(sums: Array) -> Array:
            own = leading(weight, sums)
            means = jnp.sort(jnp.where(own > 0, sums / jnp.where(own > 0, own, 1), jnp.inf), axis=0, stable=False)
            return jnp.where(weight.any(), share * (means[(used - 1) // 2] + means[used // 2]) / 2, 0)

        return jax.tree.map(median, noisy)

    def memory(self, cohort: float, rows: float, row_bytes: float, whole_bytes: float) -> float:
        return 3 * self.config["server.buckets"] * whole_bytes
