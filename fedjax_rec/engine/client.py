"""One client in one round, as a method sees it: a loss, and local training."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fedjax_rec.engine.loops import largest
from fedjax_rec.engine.losses import LOSSES, SHUFFLE_ROUNDS
from fedjax_rec.engine.method import Method, Params
from fedjax_rec.engine.random import Stream, permute
from fedjax_rec.engine.sam import sam_gradient
from fedjax_rec.engine.samples import Samples

Score = Callable[[Params], Array]
NEGATIVES, PAIRS, SHUFFLES = range(3)
_UNROLL_UP_TO = 2


class Client:
    """`round` counts from 0. `positive` and `counts` are `[rows]`: each row's label and number of samples."""

    def __init__(self, method: Method, samples: Samples, stream: Stream, round: Array) -> None:
        self.round = round
        self.positive = jnp.arange(len(samples.ids)) < samples.positives
        self.counts = samples.counts
        self._method, self._config, self._declared = method, method.config, method.parameters()
        self._loss = LOSSES[self._config["client.loss"]](
            samples, self._config["client.negatives"], stream.branch(PAIRS)
        )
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

    def train(
        self,
        params: Params,
        optimizers: Mapping[str, optax.GradientTransformation],
        epochs: int | None = None,
        score: Score | None = None,
    ) -> Params:
        """Train the parameters that `optimizers` names, from fresh optimiser state, and freeze the rest.

        Steps follow `client.loss`, `client.batch_size` and the SAM radii; `epochs` defaults to
        `client.epochs`. Rows outside the working set do not move, so give item rows no weight decay.
        """
        epochs = self._config["client.epochs"] if epochs is None else epochs
        size = self._config["client.batch_size"]
        one_batch = size == 0 or len(self._loss.entry) <= size
        unrolled = one_batch and epochs <= _UNROLL_UP_TO
        # A loop runs twice as fast on `[dim, rows]`; a step or two would not repay the transposition.
        turn = (lambda params: params) if unrolled else self._transpose_rows
        turned, radii = turn(params), self._radii(list(optimizers))

        batch, steps = (self._whole_batch(), epochs) if one_batch else self._minibatches(epochs, size)

        @jax.named_scope("steps")
        def step(t: Array, carry: tuple[Params, Params]) -> tuple[Params, Params]:
            moving, states = carry
            gradient = sam_gradient(lambda x: self._loss(self.scores(turn(turned | x), score), batch(t)), moving, radii)
            moved, stepped = {}, {}
            for name, optimizer in optimizers.items():
                updates, stepped[name] = optax.with_extra_args_support(optimizer).update(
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

    @jax.named_scope("shuffling")
    def _minibatches(self, epochs: int, size: int) -> tuple[Callable[[Any], Array], Any]:
        """The weights of step t, and the number of steps. Each epoch is shuffled anew."""
        loss, epoch = self._loss, jnp.arange(epochs)
        a_pass = (loss.examples + size - 1) // size

        def shuffle(epoch: Array) -> Array:
            stream = self._stream.branch(SHUFFLES + self._epochs_so_far + epoch)
            return epoch * a_pass + permute(stream, jnp.arange(len(loss.entry)), loss.examples, SHUFFLE_ROUNDS) // size

        counts = jnp.zeros((epochs * -(-len(loss.entry) // size), len(loss.everything)))
        counts = counts.at[jax.vmap(shuffle)(epoch), loss.entry].add(1, mode="drop")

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

    def _radii(self, names: list[str]) -> dict[tuple[str, ...], Any]:
        groups = {
            "sam.rho_shared": tuple(name for name in names if self._declared[name].shared),
            "sam.rho_private": tuple(name for name in names if not self._declared[name].shared),
        }
        return {group: self._config[key] for key, group in groups.items() if group and _may_be_on(self._config[key])}


def _may_be_on(radius: Any) -> bool:
    return isinstance(radius, Array) or radius > 0
