"""One client in one round, as a method sees it: a loss, and local training."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fedjax_rec.engine.arrays.blocks import masked
from fedjax_rec.engine.arrays.loops import STATIC, largest
from fedjax_rec.engine.arrays.random import Stream
from fedjax_rec.engine.interface.method import Params
from fedjax_rec.engine.interface.parts import Server
from fedjax_rec.engine.interface.server_step import weight
from fedjax_rec.engine.local.losses import LOSS, LOSSES
from fedjax_rec.engine.local.minibatches import fits_one_batch, minibatches, summed_batches, whole_batch
from fedjax_rec.engine.local.negatives import NEGATIVES, Samples
from fedjax_rec.engine.local.optimizers import Elementwise, Linear
from fedjax_rec.engine.local.sam import sam_gradient, separate_sam_gradients
from fedjax_rec.engine.machine.hardware import by_device
from fedjax_rec.engine.plans.storage import Layout
from fedjax_rec.errors import InputError
from fedjax_rec.key import declare

Score = Callable[[Params], Array]
SAMPLES, PAIRS, SHUFFLES = range(3)  # a client's random streams
EPOCHS = declare("client.epochs", 1, "local passes over the samples", least=1)
BATCH_SIZE = declare("client.batch_size", 0, "examples in a local step; 0 is all")
HALF_LIFE = declare(
    "client.half_life",
    0.0,
    "a client is scored with each training item weighted by 0.5^(age/this); 0 is off",
    "preset",
    off_at_zero=True,
)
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

    Its attributes are read-only, except that `update` may put scalars in `measures`, which land in the history.

    Attributes:
        user: its number in the data set.
        round: the round, from 0.
        items: the catalogue's size.
        ids: `[rows]`, the item of each row. Padding is `items`.
        real: `[rows]`, false for padding. A sum or a mean over rows must leave those out, as `mean` does.
        positive: `[rows]`, whether the row's item is in its history. Those lie within the first `history_rows`.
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
        layout: Layout,
        server: Server,
        samples: Samples,
        stream: Stream,
        user: Array,
        ages: Array | None = None,
        clipped: Callable[["Client", Params], Params] | None = None,
    ) -> None:
        self.user, self.round, self.items, self.server = user, server.round, server.items, server
        self.ids, self.real, self.counts = samples.ids, samples.ids < server.items, samples.counts
        self.positive = jnp.arange(len(samples.ids)) < samples.positives
        self.history_rows = len(samples.row) // (1 + NEGATIVES(layout.config))
        self.weight = weight(layout.config, samples.positives, user >= 0)
        self.method, self._config, self._layout = layout.method, layout.config, layout
        self._loss = LOSSES[LOSS(self._config)](samples, self._config, stream.branch(PAIRS))
        self._stream, self._ages, self._clipped = stream, ages, clipped
        self._epochs_so_far = 0
        self._products: list[Product] = []
        self.optimizers: dict[str, optax.GradientTransformation] = {}  # the last that trained each parameter
        self.measures: dict[str, Array] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if "measures" in vars(self) and name not in ("measures", "_epochs_so_far"):
            raise AttributeError(
                f"client.{name} cannot be set. Keep state in a parameter, and scalars in client.measures."
            )
        super().__setattr__(name, value)

    @property
    def age(self) -> Array:
        """`[rows]`: for an item of its history, how many of its training items are later. Other rows have 0."""
        if self._ages is None:
            raise InputError("client.age needs data with times. See data.time_column.")
        ages = self._ages[: len(self.ids)]
        return jnp.pad(ages, (0, len(self.ids) - len(ages))) * self.positive

    @property
    def recency(self) -> Array:
        """`[rows]`: the weight that `client.half_life` gives each item of its history. Other rows have 0."""
        half_life = HALF_LIFE(self._config)
        if not may_be_on(half_life):
            return 1.0 * self.positive
        return jnp.where(half_life > 0, 0.5 ** (self.age / jnp.where(half_life > 0, half_life, 1)), 1) * self.positive

    @property
    def steps_per_epoch(self) -> Array:
        """The batches in one pass over its samples."""
        size = BATCH_SIZE(self._config)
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
        return jax.vmap(Stream.key)(self.server.stream(name, self.user).fold(self.ids))

    def mean(self, rows: Array) -> Array:
        """The mean of `[rows, ...]` over all numbers of the real rows."""
        return masked(self.real, rows).sum() / jnp.maximum(self.real.sum() * (rows.size // len(rows)), 1)

    def clipped(self, upload: Params) -> Params:
        """What the server will get of an upload, noise aside: clipped, compressed, and 0 if the network loses it."""
        return self._clipped(self, upload) if self._clipped else upload

    def loss(self, params: Params, score: Score | None = None) -> Array:
        """The mean loss over all of this round's samples, under the method's score or another."""
        return self.loss_of_scores(self.scores(params, score))

    def loss_of_scores(self, scores: Array) -> Array:
        """The mean loss over all of this round's samples, for these `[rows]` logits."""
        return self._loss(scores, whole_batch(self._loss))

    def scores(self, params: Params, score: Score | None = None) -> Array:
        """The `[rows]` scores. `history` parameters count on the client's own rows alone."""
        own_rows = {
            name: x * jnp.expand_dims(self.positive, range(1, x.ndim))
            for name, x in params.items()
            if self._layout[name].history_only
        }
        return (score or self.method.score)(params | own_rows)

    def gradient(self, params: Params, names: Sequence[str]) -> Params:
        """The gradient in `names` of the sum of one epoch's batch losses, with no step between them.

        Under SAM, the shared parameters are moved alone for their gradient, and the private ones for theirs.
        """
        weights = summed_batches(self._loss, self._shuffle(self._epochs_so_far), BATCH_SIZE(self._config))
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
        first_epoch: Array | int | None = None,
        sample_penalty: Score | None = None,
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
            first_epoch: each call goes on to new shuffles. Inside `lax.scan` that count cannot advance, so pass it.
            sample_penalty: from the parameters to `[rows]`, whose mean over the batch's samples is added too. It needs
                `client.loss=bce`.

        Returns:
            All parameters, after training.
        """
        epochs = EPOCHS(self._config) if epochs is None else epochs
        if epochs == 0:
            return params
        self.optimizers.update(optimizers)
        if sample_penalty and LOSS(self._config) != "bce":
            raise InputError(f"{self.method.name} has a penalty on each sample, so it needs client.loss=bce.")
        size, first = BATCH_SIZE(self._config), self._epochs_so_far if first_epoch is None else first_epoch
        one_batch = fits_one_batch(self._loss, size)
        if one_batch:
            batch, steps = (lambda _: whole_batch(self._loss)), epochs
        else:
            batch, steps = minibatches(self._loss, self._shuffle(first + jnp.arange(epochs)), size)
        # Steps run faster on `[dim, rows]`. A step or two do not repay the transposition, unless dim is tiny.
        few = one_batch and epochs <= _FEW_STEPS
        tables = {
            name
            for name, x in params.items()
            if self._layout[name].by_item
            and isinstance(optimizers.get(name), Elementwise | None)
            and (not few or (x.size < _NARROW * len(x) and isinstance(optimizers.get(name), Linear)))
        }

        def turn(params: Params) -> Params:
            return {name: x.T if name in tables else x for name, x in params.items()}

        turned = turn(params)

        def objective(weights: Array, held: Params, moving: Params) -> Array:
            x = turn(turned | held | moving)
            loss = self._loss(self.scores(x, score), weights) + (penalty(x) if penalty else 0)
            return loss + weights @ sample_penalty(x) if sample_penalty else loss

        @jax.jit
        @jax.named_scope("steps")
        def step(t: Array, carry: tuple[Params, Params]) -> tuple[Params, Params]:
            moving, states = carry
            moved, stepped, weights = dict(moving), {}, batch(t)
            for names in [[name] for name in optimizers] if in_turn else [list(optimizers)]:
                group = {name: moving[name] for name in names}
                gradient = sam_gradient(partial(objective, weights, moved), group, self._radii(names))
                for name in names:
                    hint = {"rows_last": name in tables} if isinstance(optimizers[name], Elementwise) else {}
                    updates, stepped[name] = optimizers[name].update(gradient[name], states[name], moving[name], **hint)
                    moved[name] = optax.apply_updates(moving[name], updates)
            return moved, stepped

        @jax.named_scope("steps")
        def step_if_live(t: Array, carry: tuple[Params, Params]) -> tuple[Params, Params]:
            moved, states = step(t, carry)
            return self._if_live(t < steps, moved, carry[0]), states

        def looped() -> Params:
            most = steps if one_batch else epochs * -(-len(self._loss.entry) // size)
            return jax.lax.fori_loop(
                0, most if one_batch or STATIC(self._config) else largest(steps), step_if_live, start
            )[0]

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
        self._epochs_so_far += epochs if first_epoch is None else 0
        return params | turn(moving)

    def outer(self, column: Array, vector: Array) -> Array:
        """The `[rows, dim]` product of `[rows]` and `[dim]`. Uploaded as it is, it is clipped by these factors."""
        self._products.append(Product(jnp.outer(column, vector), column, vector))
        return self._products[-1].rows

    def _factors(self, rows: Array) -> Product | None:
        return next((product for product in self._products if product.rows is rows), None)

    def _scaled(self, rows: Array, scale: Array) -> Array:
        """Each of `[rows, ...]` times its scale, which leaves a product a product. A scale of 0 wipes out a NaN too."""
        if product := self._factors(rows):
            return self.outer(jnp.where(scale == 0, 0, product.column * scale), product.vector)
        scale = jnp.expand_dims(scale, range(jnp.ndim(scale), rows.ndim))
        return jnp.where(scale == 0, 0, rows * scale)

    def _shuffle(self, epoch: Array | int) -> Stream:
        """What orders the examples in an epoch."""
        return self._stream.branch(SHUFFLES + epoch)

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
