"""A client that holds many users. A method's `update` calls it as it would any other."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from fedjax_rec.errors import InputError

from ..arrays import WHOLE, Params, Stream, add_rows, dense, leading, only, put, take
from ..local.descent import Optimizers
from ..local.negatives import Samples, history_samples, with_other_rows
from ..local.sam import separate_sam_gradients
from ..local.silo_descent import Shuffled, descend_in_silo
from ..local.silo_examples import Batch, Examples, Members, Pairs, Stretches, in_blocks
from ..local.tasks import ClientData
from .client import PAIRS, SAMPLES, Client, Score


def is_silo(data: ClientData) -> bool:
    return "members" in data.own


def whole_catalogue(data: ClientData, items: int) -> Samples:
    """A silo's working set: the items that any of its users has, and then all others."""
    return with_other_rows(history_samples(data.items, data.size, items, items))


class Silo(Client):
    """Its loss is the mean over all its users' samples. A batch has `client.batch_size` of its `Examples`."""

    _loss: Examples

    def _draw_loss(self, stream: Stream) -> Examples:
        members = self._members
        streams = self.server.streams.clients.fold(members.user)
        row_of = put(jnp.full(self.items + 1, self.items, jnp.int32), self.ids, jnp.arange(self.items))
        kind = Stretches if self._task.ordered else Pairs
        examples = kind(
            self._task, members, streams.branch(SAMPLES), streams.branch(PAIRS), row_of.at[-1].set(self.items)
        )
        self.counts = add_rows(jnp.zeros(self.items), examples.rows, jnp.ones(examples.rows.shape))
        self.history_rows = self.items
        return examples

    @property
    def _members(self) -> Members:
        return self.data.own["members"]

    @property
    def users(self) -> Array:
        return (self._members.size > 0).sum()

    @property
    def touched(self) -> Array:
        return self.counts > 0

    @property
    def age(self) -> NoReturn:
        raise InputError("client.age and client.sequence belong to one user, and a silo has many.")

    @property
    def steps_per_epoch(self) -> Array:
        return self._batches(0, 1).an_epoch

    def scores(self, params: Params, score: Score | None = None, key: Array | None = None) -> Array:
        """`[interactions, 1 + negatives]`."""
        if self._task.ordered:
            raise InputError("On a silo, a next-item method has client.loss, but no client.scores.")
        return self._values(params, self._everything, score, key)

    def loss_of_scores(self, scores: Array) -> Array:
        return self._loss.loss(scores, self._everything)

    def loss(self, params: Params, score: Score | None = None, key: Array | None = None) -> Array:
        return self.loss_of_scores(self._values(params, self._everything, score, key))

    def gradient(self, params: Params, names: Sequence[str]) -> Params:
        """The gradient of the mean loss, times the batches of an epoch."""
        key = self._dropout(self._epochs_so_far, 0)
        self._epochs_so_far += 1
        moving = {name: params[name] for name in names}
        mean = separate_sam_gradients(lambda x: self.loss(params | x, key=key), moving, self._radii(names), WHOLE, ())
        return tree.scale(1.0 * self.steps_per_epoch, mean)

    def _trained(
        self,
        params: Params,
        optimizers: Optimizers,
        turns: Sequence[tuple[Sequence[str], Any]],
        first_epoch: Array | int,
        epochs: int,
        score: Score | None,
        penalty: Callable[[Params], Array] | None,
        sample_penalty: Score | None,
    ) -> Params:
        if sample_penalty:
            raise InputError(f"{self.method.name} cannot run on silos: it has a penalty on each of one user's samples.")

        def objective(x: Params, vectors: Params, batch: Batch, step: Array) -> Array:
            loss = self._loss.loss(self._values(x, batch, score, self._dropout(first_epoch, step)), batch)
            return loss + penalty(x | put(vectors, batch.members, only(vectors, x))) if penalty else loss

        batches = self._batches(first_epoch, epochs)
        return descend_in_silo(
            objective, dense(params), optimizers, turns, batches, self._config["engine.static_loops"]
        )

    def _batches(self, first_epoch: Array | int, epochs: int) -> Shuffled:
        shuffles = self._shuffle(first_epoch + jnp.arange(epochs))
        return Shuffled(self._loss, len(self._members.user), shuffles, self._config["client.batch_size"])

    @property
    def _everything(self) -> Batch:
        return self._loss.everything(len(self._members.user))

    def _values(self, params: Params, batch: Batch, score: Score | None, key: Array | None) -> Array:
        """What the loss needs of each example of a batch. In `params`, p has a row for each of the batch's users."""
        examples = self._loss
        tables = only(self._tables(params), params)
        of_history = self._having(params, "history")

        def one(place: Array) -> Array:
            example = take(batch.examples, place)
            rows = take(examples.rows, example)
            own = take(tables, rows)
            own |= {name: own[name] * leading(rows < self.data.size, own[name]) for name in of_history}
            vector = take(only(["p"], params), take(batch.user, place))
            return examples.values(self.method, score or self.method.score, params | own | vector, own, example, key)

        return in_blocks(jax.vmap(one), len(batch.examples), batch.real.sum(), examples.rows.shape[1])
