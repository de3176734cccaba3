"""One client in one round, as a method sees it: a loss, and local training."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fedjax_rec.engine.loops import largest
from fedjax_rec.engine.losses import LOSSES, SHUFFLE_ROUNDS
from fedjax_rec.engine.method import Method, Params
from fedjax_rec.engine.random import Stream, permute
from fedjax_rec.engine.sam import sam_gradient, separate_sam_gradients
from fedjax_rec.engine.samples import Samples

Score = Callable[[Params], Array]
NEGATIVES, PAIRS, SHUFFLES = range(3)
_UNROLL_UP_TO = 2


class Client:
    """`round` counts from 0, and `items` is the catalogue's size.

    `positive` and `counts` are `[rows]`: each row's label and number of samples.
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
        self._method, self._config, self._declared = method, method.config, method.parameters()
        self._loss = LOSSES[self._config["client.loss"]](samples, self._config, stream.branch(PAIRS))
        self._stream = stream
        self._epochs_so_far = 0

    def loss(self, params: Params, score: Score | None = None) -> Array:
        """The mean loss over all of this round's samples, under the method's score or another."""
        return self.loss_of_scores(self.scores(params, score))

    def loss_of_scores(self, scores: Array) -> Array:
        return self._loss(scores, self._whole_batch()(0))

    def scores(self, params: Params, score: Score | None = None) -> Array:
        """The `[rows]` scores. `history` parameters count on the client's own rows alone."""
        own_rows = {
            name: (x.T * self.positive).T for name, x in params.items() if self._declared[name].rows == "history"
        }
        return (score or self._method.score)(params | own_rows)

    def gradient(self, params: Params, names: Sequence[str]) -> Params:
        """The gradient in `names` of the sum of one epoch's batch losses, with no step between them.

        Under SAM, the shared parameters are moved alone for their gradient, and the private ones for theirs.
        """
        size, weights = self._config["client.batch_size"], self._whole_batch()(0)
        if 0 < size < len(self._loss.entry):
            last = jnp.maximum(self._loss.examples - 1, 0) // size * size
            share = 1 / jnp.where(self._places(0) < last, size, jnp.maximum(self._loss.examples - last, 1))
            weights = jnp.zeros_like(weights).at[self._loss.entry].add(share, mode="drop")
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
        epochs = self._config["client.epochs"] if epochs is None else epochs
        if epochs == 0:
            return params
        size = self._config["client.batch_size"]
        one_batch = size == 0 or len(self._loss.entry) <= size
        unrolled = one_batch and epochs <= _UNROLL_UP_TO
        # A loop runs twice as fast on `[dim, rows]`; a step or two would not repay the transposition.
        turn = (lambda params: params) if unrolled else self._transpose_rows
        turned = turn(params)
        batch, steps = (self._whole_batch(), epochs) if one_batch else self._minibatches(epochs, size)

        def objective(t: Array, held: Params, moving: Params) -> Array:
            x = turn(turned | held | moving)
            return self._loss(self.scores(x, score), batch(t)) + (penalty(x) if penalty else 0)

        @jax.named_scope("steps")
        def step(t: Array, carry: tuple[Params, Params]) -> tuple[Params, Params]:
            moving, states = carry
            moved, stepped = dict(moving), {}
            for names in [[name] for name in optimizers] if in_turn else [list(optimizers)]:
                group = {name: moving[name] for name in names}
                gradient = sam_gradient(partial(objective, t, moved), group, self._radii(names))
                for name in names:
                    updates, stepped[name] = optax.with_extra_args_support(optimizers[name]).update(
                        gradient[name], states[name], moving[name], rows_last=not unrolled
                    )
                    moved[name] = optax.apply_updates(moving[name], updates)
            return moved if unrolled else self._if_live(t < steps, moved, moving), stepped

        moving = {name: turned[name] for name in optimizers}
        states = {name: optimizer.init(moving[name]) for name, optimizer in optimizers.items()}
        trips = steps if one_batch else largest(steps)
        moving, _ = jax.lax.fori_loop(0, trips, step, (moving, states), unroll=unrolled or None)
        self._epochs_so_far += epochs
        return params | turn(moving)

    def _whole_batch(self) -> Callable[[Any], Array]:
        weights = self._loss.everything / jnp.maximum(self._loss.examples, 1)
        return lambda _: weights

    def _places(self, epoch: Array | int) -> Array:
        """Each example's place in the order of an epoch, counted from the coming one."""
        stream = self._stream.branch(SHUFFLES + self._epochs_so_far + epoch)
        return permute(stream, jnp.arange(len(self._loss.entry)), self._loss.examples, SHUFFLE_ROUNDS)

    @jax.named_scope("shuffling")
    def _minibatches(self, epochs: int, size: int) -> tuple[Callable[[Any], Array], Any]:
        """The weights of step t, and the number of steps. Each epoch is shuffled anew."""
        loss, epoch = self._loss, jnp.arange(epochs)
        a_pass = (loss.examples + size - 1) // size

        steps = jax.vmap(lambda epoch: epoch * a_pass + self._places(epoch) // size)(epoch)
        counts = jnp.zeros((epochs * -(-len(loss.entry) // size), len(loss.everything)))
        counts = counts.at[steps, loss.entry].add(1, mode="drop")

        def batch(t: Array) -> Array:
            return counts[t] / jnp.clip(loss.examples - t % jnp.maximum(a_pass, 1) * size, 1, size)

        return batch, epochs * a_pass

    def _if_live(self, live: Array, moved: Params, before: Params) -> Params:
        """Undo a step that only the larger clients of the chunk need. Such steps come last."""
        # Reading the small parameters' new values orders their gradients before the step on the rows, which
        # XLA can then take in place. The comparison is never true.
        for leaf in jax.tree.leaves([x for name, x in moved.items() if not self._declared[name].rows]):
            live |= leaf.ravel()[0] > jnp.inf
        return jax.tree.map(lambda new, old: jnp.where(live, new, old), moved, before)

    def _transpose_rows(self, params: Params) -> Params:
        return {name: x.T if self._declared[name].rows else x for name, x in params.items()}

    def _radii(self, names: Sequence[str]) -> dict[tuple[str, ...], Any]:
        groups = {
            "sam.rho_shared": tuple(name for name in names if self._declared[name].shared),
            "sam.rho_private": tuple(name for name in names if not self._declared[name].shared),
        }
        return {group: self._config[key] for key, group in groups.items() if group and may_be_on(self._config[key])}


def may_be_on(radius: Any) -> bool:
    return isinstance(radius, Array) or radius > 0
