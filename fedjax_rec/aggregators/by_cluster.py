"""A mean for each cluster of clients, and the k-means that finds the clusters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import constant

from fedjax_rec.engine import Aggregator, Parameter, Parameters, Params, Upload, add_rows, leading, masked, take
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key

from .mean import add_to_buckets, empty_buckets

_STEPS = 3  # of k-means in a round, from the last round's centres
CLUSTER_COUNT = {"cluster.count": Key(5, "the number of clusters of clients", least=1, most=100)}
NO_CLUSTER = -1  # of a client that has not been heard
_NUDGE = 0.1


class ByCluster(Aggregator):
    """For a method that has a message `vector`, and declares the `records`. Name it in the method's `aggregator`.

    It runs k-means on every client's latest vector. Beside the cohort's mean of each message, its aggregate has
    `by_cluster`, the `[clusters, ...]` means of each; `shares`, each cluster's share of the cohort; and the new
    `records`. A cluster of which nobody was heard has the cohort's mean.

    Examples:
        >>> fr.methods.PerFedRec.aggregator is fr.aggregators.ByCluster
    """

    keys = CLUSTER_COUNT

    @staticmethod
    def records(length: int) -> Parameters:
        """What the server holds for each client: its `latest` vector, and its `cluster`, which is -1 until then."""
        flags: dict[str, Any] = {"shared": True, "per_client": True, "trained": False}
        return {
            "latest": Parameter(shape=(length,), **flags),
            "cluster": Parameter(constant(NO_CLUSTER, jnp.int32), **flags),
        }

    def check(self) -> None:
        if self.config["server.average"] != "all":
            raise InputError(f"server.average={self.config['server.average']} does not apply to a mean by cluster.")

    def against_pooling(self) -> str:
        return "the server clusters the clients by their single vectors"

    def init(self) -> Any:
        if "vector" not in self.server.messages or not self.server.shared.keys() >= {"latest", "cluster"}:
            raise InputError("ByCluster needs a message 'vector', and the parameters of ByCluster.records(its length).")
        return jnp.zeros((self.config["cluster.count"], *self.server.messages["vector"].shape))

    def zero(self) -> Any:
        buckets = 1 + self.config["cluster.count"]  # the first is for those with no cluster
        latest = self.server.shared["latest"]
        by_client = {"vectors": jnp.zeros_like(latest), "heard": jnp.zeros(len(latest))}
        return empty_buckets(self.server, buckets) | by_client

    def add(self, total: Any, uploads: Upload) -> Any:
        bucket = take(self.server.shared["cluster"], uploads.user) - NO_CLUSTER
        heard = uploads.weight > 0
        return add_to_buckets(self.server, total, uploads, bucket) | {
            "vectors": add_rows(total["vectors"], uploads.user, masked(heard, uploads.values["vector"])),
            "heard": add_rows(total["heard"], uploads.user, 1.0 * heard),
        }

    def conclude(self, total: Any, centres: Any) -> tuple[Params, Any]:
        everyone = jnp.maximum(total["weight"].sum(), 1e-30)
        weights = total["weight"][1:]
        means = jax.tree.map(lambda sums: sums.sum(axis=0) / everyone, total["sums"])

        def of_clusters(sums: Any, mean: Any) -> Any:
            own = leading(weights, sums)
            return jnp.where(own > 0, sums[1:] / jnp.maximum(own, 1e-30), mean[None])

        heard = total["heard"] > 0
        known = heard | (self.server.shared["cluster"] != NO_CLUSTER)
        latest = jnp.where(heard[:, None], total["vectors"], self.server.shared["latest"])
        centres = jnp.where(heard.any(), k_means(latest, known, centres, self.server.key("centres"), _STEPS), centres)
        records = {"latest": latest, "cluster": jnp.where(known, nearest(latest, centres), NO_CLUSTER)}
        by_cluster = jax.tree.map(of_clusters, total["sums"], means)
        return means | {"by_cluster": by_cluster, "shares": weights / everyone, "records": records}, centres

    def memory(self, cohort: float, rows: float, row_bytes: float, whole_bytes: float) -> float:
        return 3 * (1 + self.config["cluster.count"]) * whole_bytes


def nearest(points: Array, centres: Array) -> Array:
    """For each of `[points, dim]`, the number of the nearest of `[clusters, dim]`."""
    return jnp.argmin((centres**2).sum(axis=1)[None] - 2 * points @ centres.T, axis=1).astype(jnp.int32)


def moved_centres(sums: Array, members: Array, rng: Array) -> Array:
    """Each cluster's mean. An empty one starts again beside the largest, of which it then takes a part."""
    means = sums / jnp.where(members > 0, members, 1)[:, None]
    largest = means[jnp.argmax(members)]
    nudges = _NUDGE * jnp.sqrt(jnp.mean(largest**2)) * jax.random.normal(rng, means.shape, jnp.float32)
    return jnp.where(members[:, None] > 0, means, largest[None] + nudges)


def k_means(points: Array, known: Array, centres: Array, rng: Array, steps: int) -> Array:
    """The `centres` after some of Lloyd's steps on those of the `points` that are `known`."""

    def step(number: Array, centres: Array) -> Array:
        joined = jax.nn.one_hot(nearest(points, centres), len(centres)) * known[:, None]
        return moved_centres(joined.T @ points, joined.sum(axis=0), jax.random.fold_in(rng, number))

    return jax.lax.fori_loop(0, steps, step, centres)
