"""A silo's local steps. A user's vector steps only on the batches that hold that user, so a step's cost does not grow
with the silo. Every other parameter steps on every batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ..arrays import WHOLE, Params, Stream, add_rows, largest, leading, only, permute, put, take
from .descent import Optimizers
from .losses import SHUFFLE_ROUNDS
from .sam import sharp_gradient
from .silo_examples import Batch, Examples

# From the parameters, in which p has the batch's users; the whole of p, if any; a batch; and its step's number.
Objective = Callable[[Params, Params, Batch, Array], Array]


class Shuffled:
    """The batches of some epochs. A `size` of 0 is all examples."""

    def __init__(self, examples: Examples, members: int, shuffles: Stream, size: int) -> None:
        self._examples = examples
        self._shuffles = shuffles
        self.members = members
        self._size = size if size < len(examples.member) else 0
        self.an_epoch = -(-examples.count // size) if self._size else jnp.ones((), jnp.int32)
        self.count = len(shuffles.low) * self.an_epoch
        self.most = len(shuffles.low) * (-(-len(examples.member) // size) if self._size else 1)

    def at(self, step: Array, notes: Array) -> tuple[Batch, Array]:
        """`notes` is `[members]` of scratch, which goes from step to step so that no step need clear it."""
        examples = self._examples
        if not self._size:
            return examples.everything(self.members), notes
        epoch, turn = jnp.divmod(step, jnp.maximum(self.an_epoch, 1))
        places = jnp.arange(self._size, dtype=jnp.int32)
        dealt = (turn * self._size + places).astype(jnp.int32)
        real = dealt < examples.count
        chosen = real * permute(take(self._shuffles, epoch), dealt, examples.count, SHUFFLE_ROUNDS, inverse=True)

        # One of each user's examples stands for them all.
        member = jnp.where(real, take(examples.member, chosen), self.members)
        notes = put(notes, member, places)
        user = jnp.where(real, take(notes, member), places)
        return Batch(chosen, real, jnp.where(user == places, member, self.members), user), notes


def descend_in_silo(
    objective: Objective,
    params: Params,
    optimizers: Optimizers,
    turns: Sequence[tuple[Sequence[str], Any]],
    batches: Shuffled,
    static: bool,
) -> Params:
    """The parameters that have an optimiser, after a step on each batch. The arguments are those of `descend`."""

    def loss(step: Array, batch: Batch, now: Params, moving: Params) -> Array:
        vectors = only(["p"], now)
        return objective(now | take(vectors, batch.members) | moving, vectors, batch, step)

    @jax.named_scope("steps")
    def one_step(step: Array, carry: tuple[Params, Params, Array]) -> tuple[Params, Params, Array]:
        moved, states = dict(carry[0]), dict(carry[1])
        batch, notes = batches.at(step, carry[2])
        own = step < batches.count  # or else only a larger silo of the chunk needs this step
        for names, radii in turns:
            moving = {name: take(x, batch.members) if name == "p" else x for name, x in only(names, moved).items()}
            gradient = sharp_gradient(partial(loss, step, batch, params | moved), moving, radii, WHOLE, ())
            for name in names:
                take_step = partial(_step_on_users, batch) if name == "p" else _step
                moved[name], states[name] = take_step(optimizers[name], moved[name], states[name], gradient[name], own)
        return moved, states, notes

    first = only(optimizers, params)
    start = first, {name: optimizers[name].init(x) for name, x in first.items()}, jnp.zeros(batches.members, jnp.int32)
    return jax.lax.fori_loop(0, batches.most if static else largest(batches.count), one_step, start)[0]


def _step(optimizer: optax.GradientTransformation, x: Any, state: Any, gradient: Any, own: Array) -> tuple[Any, Any]:
    change, state = optimizer.update(gradient, state, x)
    return optax.tree.where(own, optax.apply_updates(x, change), x), state


def _step_on_users(
    batch: Batch, optimizer: optax.GradientTransformation, p: Array, state: Any, gradient: Array, own: Array
) -> tuple[Array, Any]:
    """A step on the batch's rows of p, and of the optimiser's state. A user decays by their share of the batch."""

    def of_batch(x: Array) -> Array:
        return take(x, batch.members) if x.shape == p.shape else x

    def written(x: Array, new: Array) -> Array:
        return put(x, jnp.where(own, batch.members, len(p)), new) if x.shape == p.shape else new

    shares = add_rows(jnp.zeros(len(batch.members)), batch.user, batch.real / jnp.maximum(batch.real.sum(), 1))
    rows = of_batch(p)
    change, new = optimizer.update(gradient, jax.tree.map(of_batch, state), rows * leading(shares, rows))
    return written(p, optax.apply_updates(rows, change)), jax.tree.map(written, state, new)
