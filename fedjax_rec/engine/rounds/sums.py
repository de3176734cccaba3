"""Sums of what the parts emit, and the part that makes the history's means from them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from ..arrays import Params, add_rows, masked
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
    """Sums a pytree of `[clients, ...]` values over chunks of clients.

    Floats are packed in one array, so that one kernel adds them all.
    """

    def __init__(self, chunk: Any) -> None:
        """`chunk` has the shapes of one chunk's values."""
        leaves, self._structure = jax.tree.flatten(chunk, _is_tally)
        self._packed = [not _is_tally(x) and jnp.issubdtype(x.dtype, jnp.floating) for x in leaves]
        floats, others = jax.tree.map(_zeros, self._split(chunk), is_leaf=_is_tally)
        packed, self._unpack = ravel_pytree(floats)
        self.zero = packed, others

    def add(self, sums: Any, chunk: Any, real: Array) -> Any:
        """With the values of the clients that are `real`."""

        def add_other(total: Array, x: Any) -> Array:
            if _is_tally(x):
                return add_rows(total, jax.vmap(jnp.where, (0, 0, None))(real, x.ids, x.length), x.values)
            return total + masked(real, x).sum(axis=0, dtype=total.dtype)

        floats, others = self._split(chunk)
        packed = jax.vmap(lambda x: ravel_pytree(x)[0], axis_size=len(real))(floats)
        packed = jnp.ones(len(real), packed.dtype) @ jnp.where(real[:, None], packed, 0)
        return sums[0] + packed, list(map(add_other, sums[1], others))

    def result(self, sums: Any) -> Any:
        floats, others = iter(self._unpack(sums[0])), iter(sums[1])
        return jax.tree.unflatten(self._structure, [next(floats if packed else others) for packed in self._packed])

    def _split(self, chunk: Any) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(self._packed, jax.tree.leaves(chunk, _is_tally), strict=True))
        return [x for packed, x in pairs if packed], [x for packed, x in pairs if not packed]


def joined(ours: Any, theirs: Any) -> Any:
    """The sum of two populations' sums. One of them may lack an entry."""
    if isinstance(ours, dict):
        return ours | {name: joined(ours[name], x) if name in ours else x for name, x in theirs.items()}
    return jax.tree.map(jnp.add, ours, theirs)


def _is_tally(x: Any) -> bool:
    return isinstance(x, Tally)


def _zeros(x: Any) -> Array:
    """Of the shape of one client's value. Flags are summed as whole numbers."""
    shape, dtype = (x.length, x.values.dtype) if _is_tally(x) else (x.shape[1:], x.dtype)
    return jnp.zeros(shape, int if dtype == jnp.bool else dtype)
