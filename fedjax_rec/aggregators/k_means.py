"""k-means, for the rules that group clients."""

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.key import Key

CLUSTER_COUNT = {"cluster.count": Key(5, "the number of clusters of clients", least=1, most=100)}
NO_CLUSTER = -1  # of a client that has not been heard
_NUDGE = 0.1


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
