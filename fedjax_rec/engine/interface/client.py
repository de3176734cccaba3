"""One client in one round, as a method sees it: a loss, and local training."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fedjax_rec.engine.batching.layout import Layout
from fedjax_rec.engine.hardware import by_device
from fedjax_rec.engine.interface.method import Method, Params
from fedjax_rec.engine.local.loops import largest
from fedjax_rec.engine.local.losses import LOSS, LOSSES
from fedjax_rec.engine.local.minibatches import fits_one_batch, minibatches, summed_batches, whole_batch
from fedjax_rec.engine.local.negatives import NEGATIVES, Samples
from fedjax_rec.engine.local.optimizers import Linear
from fedjax_rec.engine.local.random import Stream
from fedjax_rec.engine.local.sam import sam_gradient, separate_sam_gradients
from fedjax_rec.key import declare

Score = Callable[[Params], Array]
SAMPLES, PAIRS, SHUFFLES = range(3)  # a client's random streams
EPOCHS = declare("client.epochs", 1, "local passes over the samples", least=1)
BATCH_SIZE = declare("client.batch_size", 0, "examples in a local step; 0 is all")
RHO_SHARED = declare(
    "sam.rho_shared", 0.0, "SAM radius of the shared parameters; 0 is off", "uploads", off_at_zero=True
)
RHO_PRIVATE = declare("sam.rho_private", 0.0, "SAM radius of the private parameters; 0 is off", off_at_zero=True)
_FEW_STEPS, _NARROW = 2, 8


class Product(NamedTuple):
    rows: Array
    column: Array
    vector: Array


class Client:
    """One user's device during one round. `Method.update` gets it, and calls `train` or `gradient` on it.

    The client has drawn this round's samples: its training items as positives, and sampled negatives. Their
    distinct items are its working set, and parameters with a row for each item hold those `[rows]` alone.

    `round` counts from 0, and `items` is the catalogue's size. `positive` and `counts` are `[rows]`: each row's
    label and number of samples. The positives lie within the first `history_rows` rows.
    """

    def __init__(
        self,
        method: Method,
        samples: Samples,
        stream: Stream,
        round: Array,
        items: int,
        clipped: Callable[[Params], Params] = dict,
    ) -> None:
        self.clipped = clipped  # what is left of an upload after the clip, for a client that must remember it
        self.round, self.items = round, items
        self.measures: dict[str, Array] = {}  # scalars that `update` puts here land in the history
        self.positive = jnp.arange(len(samples.ids)) < samples.positives
        self.counts = samples.counts
        self.history_rows = len(samples.row) // (1 + NEGATIVES(method.config))
        self._method, self._config, self._layout = method, method.config, Layout(method)
        self._loss = LOSSES[LOSS(self._config)](samples, self._config, stream.branch(PAIRS))
        self._stream = stream
        self._epochs_so_far = 0
        self._products: list[Product] = []

    def loss(self, params: Params, score: Score | None = None) -> Array:
        """The mean loss over all of this round's samples, under the method's score or another."""
        return self.loss_of_scores(self.scores(params, score))

    def loss_of_scores(self, scores: Array) -> Array:
        return self._loss(scores, whole_batch(self._loss))

    def scores(self, params: Params, score: Score | None = None) -> Array:
        """The `[rows]` scores. `history` parameters count on the client's own rows alone."""
        own_rows = {
            name: x * jnp.expand_dims(self.positive, range(1, x.ndim))
            for name, x in params.items()
            if self._layout[name].history_only
        }
        return (score or self._method.score)(params | own_rows)

    def gradient(self, params: Params, names: Sequence[str]) -> Params:
        """The gradient in `names` of the sum of one epoch's batch losses, with no step between them.

        Under SAM, the shared parameters are moved alone for their gradient, and the private ones for theirs.
        """
        weights = summed_batches(self._loss, self._shuffle(0), BATCH_SIZE(self._config))
        self._epochs_so_far += 1
        moving = {name: params[name] for name in names}
        return separate_sam_gradients(
            lambda x: self._loss(self.scores(params | x), weights), moving, self._radii(names)
        )

    def train(
        self,
        params: Params,
        optimizers: Mapping[str, optax.GradientTransformation],
        epochs: int | None = None,
        score: Score | None = None,
        penalty: Callable[[Params], Array] | None = None,
        in_turn: bool = False,
    ) -> Params:
        """Train the parameters that `optimizers` names, from fresh optimiser state, and freeze the rest.

        Steps follow `client.loss`, `client.batch_size` and the SAM radii; `epochs` defaults to
        `client.epochs`. Rows outside the working set do not move, so give item rows no weight decay.
        `penalty` is added to each batch's loss. With `in_turn`, the parameters step one after another on
        each batch, and each takes a fresh gradient.
        """
        epochs = EPOCHS(self._config) if epochs is None else epochs
        if epochs == 0:
            return params
        size = BATCH_SIZE(self._config)
        one_batch = fits_one_batch(self._loss, size)
        if one_batch:
            batch, steps = (lambda _: whole_batch(self._loss)), epochs
        else:
            batch, steps = minibatches(self._loss, self._shuffle(jnp.arange(epochs)), size)
        # Steps run faster on `[dim, rows]`. A step or two do not repay the transposition, unless dim is tiny.
        few = one_batch and epochs <= _FEW_STEPS
        tables = {
            name
            for name, x in params.items()
            if self._layout[name].by_item
            and (not few or (x.size < _NARROW * len(x) and isinstance(optimizers.get(name), Linear)))
        }

        def turn(params: Params) -> Params:
            return {name: x.T if name in tables else x for name, x in params.items()}

        turned = turn(params)

        def objective(weights: Array, held: Params, moving: Params) -> Array:
            x = turn(turned | held | moving)
            return self._loss(self.scores(x, score), weights) + (penalty(x) if penalty else 0)

        @jax.jit
        @jax.named_scope("steps")
        def step(t: Array, carry: tuple[Params, Params]) -> tuple[Params, Params]:
            moving, states = carry
            moved, stepped, weights = dict(moving), {}, batch(t)
            for names in [[name] for name in optimizers] if in_turn else [list(optimizers)]:
                group = {name: moving[name] for name in names}
                gradient = sam_gradient(partial(objective, weights, moved), group, self._radii(names))
                for name in names:
                    updates, stepped[name] = optax.with_extra_args_support(optimizers[name]).update(
                        gradient[name], states[name], moving[name], rows_last=name in tables
                    )
                    moved[name] = optax.apply_updates(moving[name], updates)
            return moved, stepped

        @jax.named_scope("steps")
        def step_if_live(t: Array, carry: tuple[Params, Params]) -> tuple[Params, Params]:
            moved, states = step(t, carry)
            return self._if_live(t < steps, moved, carry[0]), states

        def looped() -> Params:
            return jax.lax.fori_loop(0, steps if one_batch else largest(steps), step_if_live, start)[0]

        def unrolled() -> Params:
            return jax.lax.fori_loop(0, steps, step, start, unroll=True)[0]

        moving = {name: turned[name] for name in optimizers}
        start = moving, {name: optimizer.init(moving[name]) for name, optimizer in optimizers.items()}
        if not few:
            moving = looped()
        elif any(self._layout[name].by_item and name not in tables for name in optimizers):
            moving = unrolled()
        else:
            moving = by_device(cpu=looped, accelerator=unrolled)
        self._epochs_so_far += epochs
        return params | turn(moving)

    def outer(self, column: Array, vector: Array) -> Array:
        """The `[rows, dim]` product of `[rows]` and `[dim]`. Uploaded as it is, it is clipped by these factors."""
        self._products.append(Product(jnp.outer(column, vector), column, vector))
        return self._products[-1].rows

    def _shuffle(self, epoch: Array | int) -> Stream:
        """What orders the examples in an epoch, counted from the coming one."""
        return self._stream.branch(SHUFFLES + self._epochs_so_far + epoch)

    def _if_live(self, live: Array, moved: Params, before: Params) -> Params:
        """Undo a step that only the larger clients of the chunk need. Such steps come last."""
        # Reading the small parameters' new values orders their gradients before the step on the rows, which
        # XLA can then take in place. The comparison is never true.
        for leaf in jax.tree.leaves([x for name, x in moved.items() if not self._layout[name].by_item]):
            live |= leaf.ravel()[0] > jnp.inf
        return jax.tree.map(lambda new, old: jnp.where(live, new, old), moved, before)

    def _radii(self, names: Sequence[str]) -> dict[tuple[str, ...], Any]:
        shared = tuple(name for name in names if self._layout[name].shared)
        private = tuple(name for name in names if name not in shared)
        radii = {shared: RHO_SHARED(self._config), private: RHO_PRIVATE(self._config)}
        return {group: radius for group, radius in radii.items() if group and may_be_on(radius)}


def may_be_on(radius: Any) -> bool:
    return isinstance(radius, Array) or radius > 0
