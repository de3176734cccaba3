"""A matrix of features, `[rows, features]`, that is never formed. Its listed features are sparse, and come first."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from fedjax_rec.data.features.table import Encoded

from ..machine.hardware import budgets
from .blocks import add_rows, leading, masked, take


@struct.dataclass
class Features:
    """What a parameter that is `given` holds: the features of some item rows, or of one user, who has no row axis.

    `features @ table` is the usual product with a `[features, ...]` table, at the cost of the features that are there.

    Attributes:
        codes: `[rows, most]`, each row's categories, flags and list entries, as numbers below `listed`.
        weights: `[rows, most]`, the value of each. That is 1, unless a sparse matrix gave others. Padding has 0.
        numbers: `[rows, features - listed]`, the numbers and vectors, standardised.
        listed: how many of the features are sparse.

    Examples:
        >>> class ByTags(fr.methods.FedMF):
        ...     def parameters(self):
        ...         shape = self.config["item_features"], self.config["model.dim"]
        ...         table = fr.Parameter(jax.nn.initializers.zeros, shape, shared=True)
        ...         return super().parameters() | {"x": fr.Parameter(given="item_features"), "F": table}
        ...
        ...     def score(self, params):
        ...         return (params["Q"] + params["x"] @ params["F"]) @ params["p"]
        >>> fr.run(ByTags, data, {"data.item_features": "synthetic"}, rounds=2)
    """

    codes: Array
    weights: Array
    numbers: Array
    listed: int = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.numbers.shape[:-1], self.listed + self.numbers.shape[-1]

    def __matmul__(self, table: Array) -> Array:
        product = jnp.tensordot(self.numbers, table[self.listed :], 1)
        return product + self._listed_times(table) if self.listed else product

    def summed(self, rows: Array) -> Array:
        """The transposed product: from `[rows, ...]` to `[features, ...]`."""
        sums = jnp.zeros((self.listed, *rows.shape[1:]), jnp.result_type(rows, self.weights))
        sums = self._add_listed(sums, rows) if self.listed else sums
        return jnp.concatenate([sums, jnp.tensordot(self.numbers.T, rows, 1)])

    def map(self, function: Any) -> Self:
        """With an elementwise function of every value, such as `jnp.square`. It must keep 0 at 0."""
        return replace(self, weights=function(self.weights), numbers=function(self.numbers))

    def dense(self) -> Array:
        """The matrix itself."""
        if self.numbers.ndim > 1:
            return jax.vmap(Features.dense)(self)
        return jnp.append(add_rows(jnp.zeros(self.listed), self.codes, self.weights), self.numbers)

    def _listed_times(self, table: Array) -> Array:
        entries = take(table, self.codes)
        return (leading(self.weights, entries) * entries).sum(axis=self.codes.ndim - 1)

    def _add_listed(self, sums: Array, rows: Array) -> Array:
        return add_rows(sums, self.codes, leading(self.weights, rows[:, None]) * rows[:, None])


@struct.dataclass
class FeatureTable(Features):
    """The features of all items or users. `codes` and `weights` have all rows' entries end to end, with no padding."""

    owners: Array  # the row of each entry
    starts: Array  # [rows + 1]
    most: int = struct.field(pytree_node=False)  # entries in a row

    @classmethod
    def of(cls, encoded: Encoded, rows: int) -> Self:
        """Of its first `rows` rows, on the host."""
        sparse = encoded.sparse[:rows]
        sizes = np.diff(sparse.indptr)
        blocks = -(-sparse.nnz // budgets().feature_entries) or 1
        room = (sparse.nnz // blocks + 1) * blocks

        def in_blocks(entries: np.ndarray, dtype: type) -> Any:
            return np.pad(entries.astype(dtype), (0, room - sparse.nnz)).reshape(blocks, -1)

        return cls(
            codes=in_blocks(sparse.indices, np.int32),
            weights=in_blocks(sparse.data, np.float32),
            numbers=encoded.numbers[:rows],  # type: ignore[arg-type]
            listed=sparse.shape[1],
            owners=in_blocks(np.repeat(np.arange(rows), sizes), np.int32),
            starts=sparse.indptr.astype(np.int32),
            most=int(sizes.max()),
        )

    def rows(self, ids: Array) -> Features:
        """Some rows, or one. An id that is no row's has no features."""
        real = (ids >= 0) & (ids < len(self.numbers))
        start, end = (take(self.starts, x)[..., None] for x in (ids, ids + 1))
        places = start + jnp.arange(self.most).reshape(*[1] * ids.ndim, -1) if self.most else start[..., :0]
        codes, weights = take((self.codes.ravel(), self.weights.ravel()), places)
        weights = jnp.where(real[..., None] & (places < end), weights, 0)
        return Features(codes, weights, masked(real, take(self.numbers, ids)), self.listed)

    def dense(self) -> Array:
        return self.rows(jnp.arange(len(self.numbers))).dense()

    def _listed_times(self, table: Array) -> Array:
        sums = jnp.zeros((len(self.numbers), *table.shape[1:]), jnp.result_type(table, self.weights))
        return self._carried(sums, self.owners, table, self.codes)

    def _add_listed(self, sums: Array, rows: Array) -> Array:
        return self._carried(sums, self.codes, rows, self.owners)

    def _carried(self, sums: Array, targets: Array, table: Array, sources: Array) -> Array:
        """Each entry adds its weight times a row of `table` to a row of `sums`. A block of them stays in the cache."""

        def add(sums: Array, block: tuple[Array, Array, Array]) -> tuple[Array, None]:
            to, weights, of = block
            entries = take(table, of)
            return add_rows(sums, to, leading(weights, entries) * entries), None

        return jax.lax.scan(add, sums, (targets, self.weights, sources))[0]
