"""From features to rows, for the methods that have a table with a row for each feature.

A row is the sum of its features' rows over the root of their number. Under their mean, an item with one tag would have
a longer row than any with many, and would crowd those out of the lists.
"""

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Features


def number_weights(features: Features) -> Array:
    """`[features]`: 1 for a listed one. All numbers together are as long as one of those, so a vector drowns no tag."""
    numbers = features.shape[-1] - features.listed
    return jnp.append(jnp.ones(features.listed), jnp.full(numbers, max(numbers, 1) ** -0.5))


def _lengths(features: Features) -> Array:
    """The root of each row's number of features, where all its numbers count as one. A row with nothing has 1."""
    listed = jnp.arange(features.shape[-1]) < features.listed
    counts = features.map(jnp.square) @ (1.0 * listed) + (features.shape[-1] > features.listed)
    return jnp.sqrt(jnp.where(counts > 0, counts, 1))


def pooled(features: Features, table: Array) -> Array:
    """`[rows, dim]`, from a `[features, dim]` table."""
    return (features @ (table * number_weights(features)[:, None])) / _lengths(features)[:, None]


def to_features(features: Features, rows: Array) -> Array:
    """The transpose of `pooled`, which carries a gradient from `[rows, dim]` back to the table."""
    return features.summed(rows / _lengths(features)[:, None]) * number_weights(features)[:, None]


def shares(features: Features) -> Array:
    """`[features]`: what `pooled` multiplies the table by, for one user."""
    return features.dense() * number_weights(features) / _lengths(features)
