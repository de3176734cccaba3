"""Move parameters between where they are stored and the small blocks that a chunk of clients trains."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine.interface.method import Parameter, Params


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
    return table.at[ids].add(rows, mode="drop", wrap_negative_indices=False)


def gather_shared(declared: Mapping[str, Parameter], shared: Params, ids: Array) -> Params:
    """One client's block of the shared parameters. `ids` is `[rows]`."""
    return {name: take(x, ids) if declared[name].rows else x for name, x in shared.items()}


def gather_private(declared: Mapping[str, Parameter], private: Params, slot: Array, ids: Array) -> Params:
    """One client's block of the private parameters. Its history is the first rows of its working set."""
    block = {}
    for name, x in private.items():
        block[name] = take(x, (slot, ids) if declared[name].rows == "all" else slot)
        if declared[name].rows == "history":
            block[name] = jnp.pad(block[name], [(0, len(ids) - x.shape[1])] + [(0, 0)] * (x.ndim - 2))
    return block


def scatter_private(
    declared: Mapping[str, Parameter], private: Params, slots: Array, ids: Array, blocks: Params
) -> Params:
    """Store a chunk's blocks. `slots` is `[chunk]` and `ids` is `[chunk, rows]`."""
    stored = {}
    for name, x in private.items():
        rows = declared[name].rows
        block = blocks[name][:, : x.shape[1]] if rows == "history" else blocks[name]
        stored[name] = put(x, (slots[:, None], ids) if rows == "all" else slots, block)
    return stored


def masked(mask: Array, tree: Any) -> Any:
    """Zero every leaf where `mask`, which covers its first axes, is false."""
    return jax.tree.map(lambda x: jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, 0), tree)
