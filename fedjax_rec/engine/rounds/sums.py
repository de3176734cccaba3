"""Sums of what the parts emit, and the part that makes the history's means from them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import Params, add_rows, leading, masked
from ..interface import Outcome, Part, Tally


class Measures(Part):
    """The means of the clients' measures over the cohort, and the counts of the cohort and of its uploads."""

    entry = "engine.measures"
    enforced = True

    def emit(self, outcome: Outcome, state: Params) -> tuple[Any, Params]:
        upload = outcome.upload
        counts = {"cohort": bool(outcome.measures), "arrived": upload.weight > 0, "honest": self.server.honest(upload)}
        return {"means": outcome.measures} | {name: jnp.asarray(x, int) for name, x in counts.items()}, state

    def columns(self, sums: Params) -> Params:
        means = {name: x / jnp.maximum(sums["cohort"], 1) for name, x in sums["means"].items()}
        return means | {"cohort": sums["cohort"], "arrived": sums["arrived"]}


class Adder:
    """Sums a pytree of `[clients, ...]` values over chunks of clients. One kernel adds all but the tallies."""

    def __init__(self, chunk: Any) -> None:
        """`chunk` has the shapes of one chunk's values."""
        self._examples, self._structure = jax.tree.flatten(chunk, _is_tally)
        plain = [x for x in self._examples if not _is_tally(x)]
        size = sum(math.prod(x.shape[1:]) for x in plain)
        tallies = [jnp.zeros(x.length, jnp.result_type(x.values, int)) for x in filter(_is_tally, self._examples)]
        self.zero = jnp.zeros(size), jnp.zeros(size, int), tallies

    def add(self, sums: Any, chunk: Any, real: Array, first: Array) -> Any:
        """With the values of the clients that are `real`. They are also summed as whole numbers, for exact counts.

        A client's plain values count in its `first` tile alone, and its tallies in every tile.
        """

        def add_tally(total: Array, x: Tally) -> Array:
            return add_rows(total, jnp.where(leading(real, x.ids), x.ids, x.length), x.values.astype(total.dtype))

        leaves = jax.tree.leaves(chunk, _is_tally)
        packed = jnp.hstack([x.reshape(len(real), -1).astype(float) for x in leaves if not _is_tally(x)])
        more = jnp.ones(len(real)) @ masked(real & first, packed)
        return sums[0] + more, sums[1] + more.astype(int), list(map(add_tally, sums[2], filter(_is_tally, leaves)))

    def result(self, sums: Any) -> Any:
        reals, counts, tallies = sums[0], sums[1], iter(sums[2])
        leaves = []
        start = 0
        for x in self._examples:
            if _is_tally(x):
                leaves.append(next(tallies))
                continue
            end = start + math.prod(x.shape[1:])
            leaves.append((reals if jnp.issubdtype(x.dtype, jnp.floating) else counts)[start:end].reshape(x.shape[1:]))
            start = end
        return jax.tree.unflatten(self._structure, leaves)


def joined(ours: Any, theirs: Any) -> Any:
    """The sum of two populations' sums. One of them may lack an entry."""
    if isinstance(ours, dict):
        return ours | {name: joined(ours[name], x) if name in ours else x for name, x in theirs.items()}
    return jax.tree.map(jnp.add, ours, theirs)


def _is_tally(x: Any) -> bool:
    return isinstance(x, Tally)
