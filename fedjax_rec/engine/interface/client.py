"""One client in one round, as a method sees it: a loss, and local training."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from fedjax_rec.errors import InputError

from ..arrays import Params, Stream, leading, masked, only
from ..local.descent import Optimizers, descend
from ..local.minibatches import minibatches, summed_batches, whole_batch
from ..local.negatives import Samples
from ..local.ratings import ratings_by_row
from ..local.sam import separate_sam_gradients
from ..local.tasks import ClientData, Task
from .server import Server, may_be_on, weight_of

Score = Callable[[Params], Array]
SAMPLES, PAIRS, SHUFFLES = range(3)  # a client's random streams; stored runs rely on these numbers


class Client:
    """One user's device during one round. `Method.update` gets it, and calls `train` or `gradient` on it.

    The client has drawn this round's samples: its training items as positives, and sampled negatives. Their
    distinct items are its working set, and parameters with a row for each item hold those `[rows]` alone.

    A silo is a client too. Its working set is the whole catalogue, its history is that of all its users, and its p is
    `[users, dim]`. `train` and `loss` score each interaction with its own user's row of p.

    Its attributes are read-only, except that `update` may put scalars in `measures`, which land in the history.

    Attributes:
        user: its number in the data set.
        round: the round, from 0.
        items: the catalogue's size.
        ids: `[rows]`, the item of each row. Padding is `items`.
        real: `[rows]`, false for padding. A sum or a mean over rows must leave those out, as `mean` does.
        positive: `[rows]`, whether the row's item is in its history. Those lie within the first `history_rows`.
            Under a next-item task they are the items of this round's stretch of the history.
        counts: `[rows]`, each row's number of samples.
        weight: its weight in the server's mean.
        server: what is public in this round. `client.server.key(name)` is a key that the whole cohort shares.

    Examples:
        >>> class TableOnly(fr.methods.FedMF):
        ...     def update(self, params, client):
        ...         local = client.train(params, {"Q": self.optimizer(1.0)}, epochs=2)
        ...         client.measures["row_size"] = client.mean(jnp.abs(local["Q"]))
        ...         return local, {"Q": local["Q"] - params["Q"]}
        >>> fr.run(TableOnly, data, rounds=2).history["row_size"]
    """

    def __init__(
        self,
        method: Any,  # a `Method`, whose module imports this one
        task: Task,
        server: Server,
        data: ClientData,
        samples: Samples,
        stream: Stream,
        arriving: Callable[["Client", Params], Params] | None,
    ) -> None:
        self.method = method
        self.server = server
        self.data = data
        self.user = data.number
        self.round = server.round
        self.items = server.items
        self.ids = samples.ids
        self.real = samples.ids < server.items
        self.counts = samples.counts
        self.positive = samples.positive
        self.tile = samples.tile
        self.history_rows = task.history_rows(data.longest)
        self.weight = weight_of(method.config, samples.all_positives, data.number >= 0)
        self.optimizers: Params = {}  # the last that trained each parameter
        self._config = method.config
        self._declared = method.parameters()
        self._task = task
        self._samples = samples
        self._loss = self._draw_loss(stream)
        self._stream = stream
        self._arriving = arriving
        self._epochs_so_far = 0
        self.measures: Params = {}

    def _draw_loss(self, stream: Stream) -> Any:
        return self._task.loss(self.data, self._samples, stream.branch(PAIRS))

    def __setattr__(self, name: str, value: Any) -> None:
        if "measures" in vars(self) and name not in ("measures", "_epochs_so_far"):
            raise AttributeError(
                f"client.{name} cannot be set. Keep state in a parameter, and scalars in client.measures."
            )
        super().__setattr__(name, value)

    @property
    def users(self) -> Array | int:
        """How many users it holds: one, unless it is a silo."""
        return 1

    @property
    def touched(self) -> Array:
        # [rows]: those that it trains.
        return self.counts > 0 if self.method.whole_table else self.real

    @property
    def age(self) -> Array:
        """`[rows]`: for an item of its history, how many of its training items are later. Other rows have 0."""
        if self._task.ordered:
            raise InputError("client.age does not apply to a next-item method, whose rows are in time order already.")
        if "age" not in self.data.events:
            raise InputError("client.age and client.sequence need data with times. See data.time_column.")
        ages = self.data.events["age"][: len(self.ids)]
        return jnp.pad(ages, (0, len(self.ids) - len(ages))) * self.positive

    @property
    def ratings(self) -> Array:
        """`[rows]`: its training rating of each item of its history, as in the data. Other rows have 0."""
        if "rating" not in self.data.events:
            raise InputError("client.ratings needs data.feedback=ratings.")
        return ratings_by_row(self.data, self._samples)

    @property
    def sequence(self) -> Array:
        """The numbers of its history's rows, the oldest first. Rows that are not `positive` pad it at the end."""
        if not self.tile.whole:
            raise InputError("client.sequence needs a client's whole history, so set tiled = False.")
        rows = min(self.history_rows, len(self.ids))
        if self._task.ordered:
            return jnp.arange(rows)
        return jnp.argsort(jnp.where(self.positive, -self.age, jnp.inf)[:rows])

    @property
    def examples(self) -> Array:
        """How many terms its mean loss has."""
        return self._loss.examples

    @property
    def recency(self) -> Array:
        """`[rows]`: the weight that `client.half_life` gives each item of its history. Other rows have 0."""
        half_life = self._config["client.half_life"]
        if not may_be_on(half_life):
            return 1.0 * self.positive
        return jnp.where(half_life > 0, 0.5 ** (self.age / jnp.where(half_life > 0, half_life, 1)), 1) * self.positive

    @property
    def steps_per_epoch(self) -> Array:
        """The batches in one pass over its samples."""
        size = self._config["client.batch_size"]
        return (self._loss.examples + size - 1) // size if size else jnp.ones((), jnp.int32)

    @property
    def steps(self) -> Array:
        """The batches that it has been through in this round, in calls that were given no `first_epoch`."""
        return self._epochs_so_far * self.steps_per_epoch

    def key(self, name: str) -> Array:
        """A key for `jax.random`, which is another for each client, round and name.

        Draw for item rows with `row_keys`, since a draw of shape `[rows]` would depend on the padding.
        """
        return self.server.key(name, self.user)

    def row_keys(self, name: str) -> Array:
        """`[rows]` keys for `jax.vmap`, each of which depends on the row's item and not on its place."""
        return jax.vmap(Stream.rng)(self.server.stream(name, self.user).fold(self.ids))

    def row_uniform(self, name: str) -> Array:
        """`[rows]` uniform numbers between 0 and 1, likewise. They cost far less than a key for each row."""
        return self.server.stream(name, self.user).uniform(self.ids)

    def total(self, x: Any) -> Any:
        """The sum of a pytree over all of the client's tiles. Without tiles it is `x` itself.

        In a method that is `tiled`, pass it every sum over rows, as in `client.total(rows.sum(axis=0))`.
        """
        return self.tile.total(x)

    def squared_norm(self, params: Params) -> Array:
        """‖θ‖² of some of the method's parameters, or of changes to them. Rows of padding must be 0."""
        return self.tile.sum_by(partial(tree.norm, squared=True), params, self._tables(params))

    def grad(self, function: Callable[[Params], Array], params: Params) -> Params:
        """`jax.grad(function)(params)` for a scalar such as `client.loss`, in a form that is right on tiles too."""
        return self.complete(jax.grad(lambda x: self.tile.once(function(x)))(params))

    def complete(self, shares: Params) -> Params:
        # From each tile's share of a gradient to the client's.
        return self.tile.gradient(shares, self._tables(shares))

    def mean(self, rows: Array) -> Array:
        """The mean of `[rows, ...]` over all numbers of the real rows."""
        summed, count = self.total((masked(self.real, rows).sum(), 1.0 * self.real.sum()))
        return summed / jnp.maximum(count * (rows.size // len(rows)), 1)

    def clipped(self, upload: Params) -> Params:
        """What the server will get of an upload, noise aside: clipped, compressed, and 0 if the network loses it."""
        return self._arriving(self, upload) if self._arriving else upload

    def loss(self, params: Params, score: Score | None = None, key: Array | None = None) -> Array:
        """The mean loss over all of this round's samples, under the method's score or another. `key` is `encode`'s."""
        return self.loss_of_scores(self.scores(params, score, key))

    def loss_of_scores(self, scores: Array) -> Array:
        """The mean loss over all of this round's samples, for these `[rows]` logits."""
        return self.total(self._loss(scores, whole_batch(self._loss)))

    def scores(self, params: Params, score: Score | None = None, key: Array | None = None) -> Array:
        """The `[rows]` scores, or under a next-item task `[rows, window]`.

        `history` parameters count on the client's own rows alone.
        """
        histories = only(self._having(params, "history"), params)
        params = params | {name: x * leading(self.positive[: len(x)], x) for name, x in histories.items()}
        score = score or self.method.score
        if not self._task.encodes:
            return score(params)
        return self._task.scores(lambda query: score(params | {"p": query}), self._encoded(params, key))

    def query(self, params: Params) -> Array:
        """The p that its history gives, for a method that has an `encode`."""
        return self._task.query(self._encoded(params, None), self._samples)

    def gradient(self, params: Params, names: Sequence[str]) -> Params:
        """The gradient in `names` of the sum of one epoch's batch losses, with no step between them.

        Under SAM, the shared parameters are moved alone for their gradient, and the private ones for theirs.
        """
        batch = summed_batches(self._loss, self._shuffle(self._epochs_so_far), self._config["client.batch_size"])
        key = self._dropout(self._epochs_so_far, 0)
        self._epochs_so_far += 1

        def loss(moving: Params) -> Array:
            return self._loss(self.scores(params | moving, key=key), batch)

        moving = {name: params[name] for name in names}
        return separate_sam_gradients(loss, moving, self._radii(names), self.tile, self._tables(moving))

    def train(
        self,
        params: Params,
        optimizers: Optimizers,
        epochs: int | None = None,
        score: Score | None = None,
        penalty: Callable[[Params], Array] | None = None,
        in_turn: bool = False,
        first_epoch: Array | int | None = None,
        sample_penalty: Score | None = None,
        loss: Callable[[Params], Array] | None = None,
    ) -> Params:
        """Train some parameters from fresh optimiser state, and freeze the rest.

        Steps follow `client.loss`, `client.batch_size` and the SAM radii. Rows outside the working set do not move,
        so give item rows no weight decay.

        Args:
            params: all parameters, with `[rows, ...]` for those that have rows.
            optimizers: an optax optimiser for each parameter to train.
            epochs: by default, `client.epochs`.
            score: from the parameters to `[rows]` logits; by default, the method's.
            penalty: from the parameters to a scalar, which is added to each batch's loss.
            in_turn: the parameters step one after another on each batch, and each takes a fresh gradient.
            first_epoch: the first epoch's number, which seeds the shuffle. Pass it if you call this in `lax.scan`.
            sample_penalty: from the parameters to `[rows]`, whose mean over the batch's samples is added too. It needs
                `client.loss=bce`.
            loss: from the parameters to a scalar, which each step descends in place of the batch's loss.

        Returns:
            All parameters, after training.
        """
        config = self._config
        if epochs is None:
            epochs = config["client.epochs"]
        if epochs == 0:
            return params
        if sample_penalty and config["client.loss"] != "bce":
            raise InputError(f"{self.method.name} has a penalty on each sample, so it needs client.loss=bce.")
        if loss:
            terms = list(filter(None, (loss, penalty)))
            score, penalty = self._no_scores, lambda x: jnp.asarray(sum(term(x) for term in terms))
        if first_epoch is None:
            first_epoch = self._epochs_so_far
            self._epochs_so_far += epochs
        self.optimizers.update(optimizers)
        groups = [[name] for name in optimizers] if in_turn else [list(optimizers)]
        turns = [(names, self._radii(names)) for names in groups]
        return params | self._trained(params, optimizers, turns, first_epoch, epochs, score, penalty, sample_penalty)

    def _no_scores(self, params: Params) -> Array:
        """Under these, the task's loss has no gradient."""
        return jnp.zeros(len(self.ids))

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
        config = self._config

        def objective(x: Params, batch: Array, step: Array) -> Array:
            loss = self._loss(self.scores(x, score, self._dropout(first_epoch, step)), batch)
            if penalty:
                loss += self.tile.once(penalty(x))
            if sample_penalty:
                loss += batch @ sample_penalty(x)
            return loss

        batches = minibatches(self._loss, self._shuffle(first_epoch + jnp.arange(epochs)), config["client.batch_size"])
        static = config["engine.static_loops"]
        return descend(objective, params, optimizers, turns, batches, self._tables(params), self.tile, static)

    def outer(self, column: Array, vector: Array) -> Array:
        """The `[rows, dim]` product of `[rows]` and `[dim]`. To upload one, `fr.Outer` is faster."""
        return jnp.outer(column, vector)

    def _encoded(self, params: Params, key: Array | None) -> Array:
        of_items = [name for name, x in self._declared.items() if x.given in ("item_features", "new_items")]
        tables = only([*self._tables(params), *of_items], params)
        return self.method.encode(params, self._task.history(tables, self._samples, self.history_rows), key)

    def _dropout(self, epoch: Array | int, step: Array | int) -> Array | None:
        """The key of `encode` in one step."""
        return self.server.stream("dropout", self.user).fold(epoch).fold(step).rng() if self._task.encodes else None

    def _tables(self, params: Params) -> list[str]:
        return self._having(params, "all", "history")

    def _having(self, params: Params, *rows: str) -> list[str]:
        """The names among `params` that are declared with such `rows`."""
        return [name for name, x in only(params, self._declared).items() if x.rows in rows and not x.given]

    def _shuffle(self, epoch: Array | int) -> Stream:
        """What orders the examples in an epoch."""
        return self._stream.branch(SHUFFLES + epoch)

    def _radii(self, names: Sequence[str]) -> dict[tuple[str, ...], Any]:
        """SAM's radius for the shared ones among `names`, and for the private. What a broadcast adds is shared."""
        private = tuple(name for name, x in only(names, self._declared).items() if not x.shared)
        shared = tuple(name for name in names if name not in private)
        radii = {shared: self._config["sam.rho_shared"], private: self._config["sam.rho_private"]}
        return {group: radius for group, radius in radii.items() if group and may_be_on(radius)}
