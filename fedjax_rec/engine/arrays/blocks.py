"""Index, set and mask the leaves of a pytree, where some of the indices are padding."""

from collections.abc import Callable, Container, Iterable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

Params = dict[str, Any]  # a pytree for each name


def only(names: Iterable[str], params: Params) -> Params:
    """Those of `params` that have one of these names."""
    return {name: params[name] for name in names if name in params}


def without(names: Container[str], params: Params) -> Params:
    return {name: x for name, x in params.items() if name not in names}


def take(tree: Any, index: Any) -> Any:
    """Index every leaf. Padding reads the first or the last entry, so whatever is made from it must be masked."""
    return jax.tree.map(lambda x: x.at[index].get(mode="clip", wrap_negative_indices=False), tree)


def put(tree: Any, index: Any, values: Any) -> Any:
    """Set entries of every leaf, ignoring padding."""
    return jax.tree.map(
        lambda x, value: x.at[index].set(jnp.asarray(value, x.dtype), mode="drop", wrap_negative_indices=False),
        tree,
        values,
    )


def add_rows(table: Array, ids: Array, rows: Array) -> Array:
    """Add `rows` to those of `[items, ...]` that `ids` names, ignoring padding."""
    chex.assert_shape(rows, (*ids.shape, *table.shape[1:]))
    return table.at[ids].add(rows, mode="drop", wrap_negative_indices=False)


def for_each(count: int, tree: Any) -> Any:
    """Every leaf, repeated along a new first axis."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), tree)


def over_chunk(work: Callable[[Any], Any], chunk: Any) -> Any:
    """`jax.vmap(work)(chunk)`. A chunk of one runs with no batch axis, so that its conditions skip work."""
    if len(jax.tree.leaves(chunk)[0]) > 1:
        return jax.vmap(work)(chunk)
    return jax.tree.map(lambda x: jnp.asarray(x)[None], work(jax.tree.map(lambda x: x[0], chunk)))


def leading(short: Array, like: Array) -> Array:
    """`short` with axes added at its end, so that it broadcasts over the first axes of `like`."""
    return jnp.expand_dims(short, range(jnp.ndim(short), like.ndim))


def masked(mask: Array, tree: Any) -> Any:
    """Zero every leaf where `mask`, which covers its first axes, is false."""
    return jax.tree.map(lambda x: jnp.where(leading(mask, x), x, 0), tree)


def not_finite(tree: Any) -> Array:
    """How many of a pytree's numbers are NaN or infinite."""
    counts = [(~jnp.isfinite(x)).sum(dtype=float) for x in jax.tree.leaves(tree)]  # floats take fewer kernels
    return jnp.asarray(sum(counts)).astype(int)
