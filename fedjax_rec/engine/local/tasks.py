"""What a client holds, and what it trains on."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, Keys, KeyValues

from ..arrays import WHOLE, Params, Stream, Tile, masked, resized
from .losses import LOSSES, CrossEntropy, Loss
from .negatives import Samples, Urn, draw_samples, history_samples


@struct.dataclass
class ClientData:
    """One client's data, or with a first axis on every leaf, many clients'. The engine only pads and slices it."""

    number: Any  # in the data set, which seeds the client's random numbers; -1 is padding
    size: Any  # the length of its history
    items: Any  # [longest], its history: sorted, and padded with the catalogue's size
    events: Params  # [longest, ...], a value for each of `items`
    own: Params  # anything else

    @property
    def longest(self) -> int:
        return self.items.shape[-1]


class History(NamedTuple):
    """What a method's `encode` reads: the item rows of one client's history.

    Attributes:
        rows: `[steps, ...]` for each parameter that has a row for every item, and for their features.
            Padding comes last, and is 0.
        real: `[steps]`, false for padding.

    Examples:
        >>> def mean_row(history):
        ...     return history.rows["Q"].sum(axis=0) / history.real.sum()
    """

    rows: Params
    real: Array
    tile: Tile = WHOLE

    def total(self, x: Any) -> Any:
        """As `client.total`, for the `encode` of a method that is `tiled`."""
        return self.tile.total(x)


class Task:
    """What a client trains on. This plainest task has the client's history, and samples nothing."""

    keys: ClassVar[Keys] = {}
    encodes: ClassVar[bool] = False  # whether p, in a score, is what the method's `encode` makes of the history
    ordered: ClassVar[bool] = False  # whether a working set begins with a stretch of the history in time order
    rated: ClassVar[bool] = False  # whether it needs `data.feedback=ratings`, and a score is a predicted rating
    row_hooks: ClassVar[tuple[str, ...]] = (
        *("width", "history_rows", "draw", "loss"),
        *("latest", "history", "scores", "query"),
    )
    negatives = 0  # for each positive
    share_in_layers = 1.0  # of a working set's rows, those that pass through a model's layers

    def __init__(self, config: KeyValues) -> None:
        self.config = config

    @property
    def tiled(self) -> bool:
        """Whether its samples can be drawn, and its loss taken, in tiles."""
        return True

    def check(self) -> None:
        """Raise `InputError` if the keys do not go together."""

    def width(self, longest: Any) -> Any:
        """The most rows that a history of this length can touch. It is the one place that knows."""
        return np.minimum(longest * (1 + self.negatives), self.config["items"])

    def load(self, longest: Any) -> Any:
        """What a client of a size class with that longest history costs, in rows."""
        return self.width(longest)

    def history_rows(self, longest: int) -> int:
        """The first rows of a working set, among which those of the history lie."""
        return longest

    def draw(self, data: ClientData, stream: Stream, width: int, urn: Urn | None = None) -> Samples:
        """One round's samples, in a working set of at least `self.width` rows."""
        return history_samples(data.items, data.size, self.config["items"], width)

    def loss(self, data: ClientData, samples: Samples, stream: Stream) -> Loss:
        return CrossEntropy(samples, data.longest, 0, 1.0, stream)

    def latest(self, data: ClientData) -> Samples:
        """The working set from which a client is scored."""
        return history_samples(data.items, data.size, self.config["items"], data.longest)

    def history(self, tables: Params, samples: Samples, steps: int) -> History:
        """The first `steps` rows of a working set's `tables`."""
        real = jnp.arange(steps) < samples.positives
        return History(masked(real, jax.tree.map(partial(resized, rows=steps), tables)), real, samples.tile)

    def scores(self, score: Callable[[Array], Array], queries: Array) -> Array:
        """What the loss takes, given what `encode` gave. `score` goes from one query to `[rows]`."""
        return score(queries)

    def query(self, queries: Array, samples: Samples) -> Array:
        """Of what `encode` gave, the query that scores the catalogue."""
        return queries


class Implicit(Task):
    """The history's items are positives, against negatives drawn uniformly from the other items.

    Examples:
        >>> fr.Method.task is fr.tasks.Implicit
    """

    keys = {
        "client.negatives": Key(4, "sampled negatives for each positive, drawn once a round", least=1, most=1000),
        "client.resample": Key(True, "false draws the same negatives and batches in every round"),
        "client.loss": Key(
            "bce", "the training loss: cross-entropy, pairwise, or a sampled softmax", choices=tuple(LOSSES)
        ),
        "client.negative_weight": Key(
            1.0, "beside a positive's 1: a negative's weight in `bce`, and that of all negatives in `softmax`"
        ),
    }

    def __init__(self, config: KeyValues) -> None:
        super().__init__(config)
        self.negatives = config["client.negatives"]

    @property
    def tiled(self) -> bool:
        return self.config["client.loss"] != "bpr"  # whose pairs join any two tiles

    def check(self) -> None:
        if self.config["client.loss"] == "bpr" and self.config["client.negative_weight"] != 1:
            raise InputError("client.negative_weight does not apply to client.loss=bpr. Set it to 1.")

    def draw(self, data: ClientData, stream: Stream, width: int, urn: Urn | None = None) -> Samples:
        avoid = data.own.get("avoid")
        free = data.own.get("free")
        items = self.config["items"]
        return draw_samples(stream, data.items, data.size, avoid, self.negatives, items, width, free, urn)

    def loss(self, data: ClientData, samples: Samples, stream: Stream) -> Loss:
        loss = LOSSES[self.config["client.loss"]]
        return loss(samples, data.longest, self.negatives, self.config["client.negative_weight"], stream)


class Star(Implicit):
    """As `Implicit`, but p in a score is the one vector that `encode` makes of the whole history, in no order.

    Examples:
        >>> class MeanItem(fr.methods.FedMF):
        ...     task = fr.tasks.Star
        ...
        ...     def encode(self, params, history, key):
        ...         return params["p"] + history.rows["Q"].sum(axis=0) / history.real.sum().clip(1)
        >>> fr.run(MeanItem, data, {"server.lr": 1}, rounds=2)
    """

    encodes = True
