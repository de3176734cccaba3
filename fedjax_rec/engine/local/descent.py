"""A client's local steps, laid out as XLA runs them fastest. None of this changes their result."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ..arrays import Params, Tile, dense, largest, only
from ..machine.hardware import budgets, on_cpu
from .minibatches import Batches
from .optimizers import Elementwise, Linear
from .sam import sharp_gradient

Optimizers = Mapping[str, optax.GradientTransformation]
Carry = tuple[Params, Params]  # the parameters in training, and their optimisers' states


def descend(
    objective: Callable[[Params, Array, Array], Array],
    params: Params,
    optimizers: Optimizers,
    turns: Sequence[tuple[Sequence[str], Any]],
    batches: Batches,
    tables: Collection[str],
    tile: Tile,
    static: bool,
) -> Params:
    """The parameters that have an optimiser, after a step on each batch.

    Args:
        objective: from all parameters, a batch and its step's number to the loss.
        turns: the names that step together, each group with its SAM radii.
        tables: the names of the parameters that have rows.
        tile: the one whose rows they hold, and whose share of the loss `objective` gives.
        static: whether loops must have their longest length.
    """
    few = batches.whole and batches.most <= budgets().unrolled_steps
    if not few:
        params = dense(params)  # many steps repay forming a table
    transposed = {name for name in tables if _faster_transposed(params[name], optimizers.get(name), few)}

    def transpose(params: Params) -> Params:
        return {name: x.T if name in transposed else x for name, x in params.items()}

    frozen = transpose(params)

    def loss(t: Array, batch: Array, moved: Params, moving: Params) -> Array:
        return objective(transpose(frozen | moved | moving), batch, t)

    @jax.named_scope("steps")
    def step(t: Array, carry: Carry) -> Carry:
        moved, states = map(dict, carry)
        batch = batches.at(t)
        for names, radii in turns:
            gradient = sharp_gradient(partial(loss, t, batch, moved), only(names, moved), radii, tile, tables)
            for name in names:
                optimizer = optimizers[name]
                hint = {"rows_last": name in transposed} if isinstance(optimizer, Elementwise) else {}
                change, states[name] = optimizer.update(gradient[name], states[name], moved[name], **hint)
                moved[name] = optax.apply_updates(moved[name], change)
        return moved, states

    def step_if_own(t: Array, carry: Carry) -> Carry:
        moved, states = step(t, carry)
        return _chosen(t < batches.count, moved, carry[0], tables), states

    first = only(optimizers, frozen)
    start = first, {name: optimizers[name].init(x) for name, x in first.items()}

    has_plain_table = any(name in tables and name not in transposed for name in optimizers)
    if few and (has_plain_table or not on_cpu()):
        return transpose(jax.lax.fori_loop(0, batches.most, step, start, unroll=True)[0])
    steps = batches.most if batches.whole or static else largest(batches.count)
    return transpose(jax.lax.fori_loop(0, steps, step_if_own, start)[0])


def _faster_transposed(table: Array, optimizer: Any, few_steps: bool) -> bool:
    """Steps run faster on `[dim, rows]`. A step or two do not repay the transposition, unless dim is tiny."""
    if few_steps:
        return isinstance(optimizer, Linear) and table.size < budgets().narrow_rows * len(table)
    return isinstance(optimizer, Elementwise | None)


def _chosen(own_step: Array, moved: Params, before: Params, tables: Collection[str]) -> Params:
    """Undo a step that only the larger clients of the chunk need. Such steps come last."""
    # Reading the small parameters' new values orders their gradients before the step on the rows, which
    # XLA can then take in place. The comparison is never true.
    for leaf in jax.tree.leaves([x for name, x in moved.items() if name not in tables]):
        own_step |= leaf.ravel()[0] > jnp.inf
    return jax.tree.map(partial(jnp.where, own_step), moved, before)
