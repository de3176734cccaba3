"""The task of sequence models: at each step of a stretch of the history, predict the item that comes next."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_rec.key import Key, KeyValues

from ..arrays import Params, Stream, look_up, take
from .losses import Loss
from .negatives import Samples, Urn, other_items
from .tasks import ClientData, History, Implicit, Task

_DEAR_PADDING = 2**30  # padded histories of so many items in all are as bad as twice the work
_EXCLUDED = -1e30


class NextItem(Task):
    """A working set has a stretch of the history in time order, and then the negatives.

    The stretch has up to one item more than the window, since its last is only a target.

    Examples:
        >>> fr.SequenceMethod.task is fr.tasks.NextItem
    """

    keys = {
        "sequence.window": Key(50, "the latest items that a score depends on", least=1, most=4096),
        "sequence.negatives": Key(256, "other items in a client's softmax, drawn once a round", least=1, most=2**15),
        "sequence.stretch": Key(
            "random",
            "what a history longer than the window trains on in a round: any stretch of it, or the latest",
            choices=("random", "latest"),
        ),
        "client.resample": Implicit.keys["client.resample"],
    }
    encodes = ordered = True

    def __init__(self, config: KeyValues) -> None:
        super().__init__(config)
        self.window = config["sequence.window"]
        self.share_in_layers = min(self.window / self.width(0), 1)

    def width(self, longest: Any) -> Any:
        rows = self.window + 1 + self.config["sequence.negatives"]
        return np.full_like(longest, min(rows, self.config["items"]))

    def load(self, longest: Any) -> Any:
        """Every client does the same work, so only memory speaks for more size classes."""
        return self.width(longest) * (1 + longest * (self.config["clients"] / _DEAR_PADDING))

    def history_rows(self, longest: int) -> int:
        return min(longest, self.window + 1)

    @jax.named_scope("sampling")
    def draw(self, data: ClientData, stream: Stream, width: int, urn: Urn | None = None) -> Samples:
        count = self.config["sequence.negatives"]
        length = jnp.minimum(data.size, self.window + 1)
        start = data.size - length
        if self.config["sequence.stretch"] == "random":
            # Starts past the last possible one count as that, or the newest items would seldom be trained on.
            start = jnp.minimum((stream.uniform(count) * data.size).astype(jnp.int32), start)
        own = self._stretch(data, start, length, width)
        negatives, weights = _stratified(stream, data.own.get("avoid", data.items), count, self.config["items"], urn)

        place = jnp.arange(width, dtype=jnp.int32) - length
        drawn = (place >= 0) & (place < count) & (length > 0)
        place = jnp.clip(place, 0, count - 1)
        return replace(
            own,
            ids=jnp.where(drawn, look_up(negatives, place), own.ids),
            counts=jnp.where(drawn, look_up(weights, place), own.counts),
        )

    def loss(self, data: ClientData, samples: Samples, stream: Stream) -> Loss:
        return NextItemSoftmax(samples, self.window)

    def latest(self, data: ClientData) -> Samples:
        length = jnp.minimum(data.size, self.window)
        return self._stretch(data, data.size - length, length, self.window)

    def history(self, tables: Params, samples: Samples, steps: int) -> History:
        """Always a whole window, so that a model's shapes, and its dropout, do not depend on the size class."""
        return super().history(tables, samples, self.window)

    def scores(self, score: Callable[[Array], Array], queries: Array) -> Array:
        return jax.vmap(score, out_axes=1)(queries)

    def query(self, queries: Array, samples: Samples) -> Array:
        return take(queries, jnp.clip(samples.positives - 1, 0, self.window - 1))

    def _stretch(self, data: ClientData, start: Array, length: Array, width: int) -> Samples:
        rows = jnp.arange(width, dtype=jnp.int32)
        real = rows < length
        timeline = data.events["timeline"]
        ids = jnp.where(real, look_up(timeline, jnp.minimum(start + rows, len(timeline) - 1)), self.config["items"])
        row = jnp.where(real, rows, width)[: self.window + 1]
        return Samples(ids=ids, row=row, counts=real.astype(jnp.float32), positives=length, total=length)


def _stratified(stream: Stream, avoid: Array, count: int, items: int, urn: Urn | None) -> tuple[Array, Array]:
    """One item from each of `count` equal runs of the items not in `avoid`, and how many items each stands for.

    So no item comes twice, and a small catalogue comes whole. A run that is empty gives padding.
    """
    free, items_of = other_items(avoid, items, urn)
    run = jnp.arange(count, dtype=jnp.int32)
    shortest, longer = jnp.divmod(free, count)
    lengths = shortest + (run < longer)
    offsets = jnp.minimum((stream.uniform(run) * lengths).astype(jnp.int32), lengths - 1)
    ranks = jnp.where(lengths > 0, run * shortest + jnp.minimum(run, longer) + offsets, items)
    return items_of(ranks), lengths.astype(jnp.float32)


class NextItemSoftmax(Loss):
    """The mean of -log softmax of each step's next item. Each step that has one is an example.

    Its rivals are the stretch's later items, and the negatives, each as often as the items that it stands for.
    Earlier items are none, as they are none in a ranking.
    """

    def __init__(self, samples: Samples, window: int) -> None:
        steps = jnp.arange(window, dtype=jnp.int32)
        self.examples = jnp.maximum(samples.positives - 1, 0)
        self.everything = (steps < self.examples).astype(jnp.float32)
        self.entry = jnp.where(steps < self.examples, steps, window)
        self._counts = samples.counts

    def __call__(self, scores: Array, batch: Array) -> Array:
        """`scores` is `[rows, window]`."""
        rows, steps = np.indices(scores.shape, sparse=True)
        weighted = scores + jnp.log(jnp.maximum(self._counts, 1))[:, None]
        rivals = jnp.where((rows > steps) & (self._counts > 0)[:, None], weighted, _EXCLUDED)
        own = len(batch) + 1  # the targets lie in these first rows
        targets = jnp.where(rows[:own] == steps + 1, scores[:own], 0).sum(axis=0)
        return batch @ jnp.where(self.everything > 0, jax.nn.logsumexp(rivals, axis=0) - targets, 0)
