"""The tasks of `data.feedback=ratings`, in which a score is a predicted rating."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from fedjax_rec.key import Key, KeyValues

from ..arrays import Stream, look_up, permute
from .losses import SHUFFLE_ROUNDS, Loss
from .negatives import Samples, Urn, other_items
from .tasks import ClientData, Implicit, Task


def rating_scale(config: KeyValues) -> tuple[float, float]:
    """The middle of the training ratings' range, and a quarter of its length: 3 and 1 for one to five stars."""
    lowest = config["lowest_rating"]
    highest = config["highest_rating"]
    return (lowest + highest) / 2, (highest - lowest) / 4


def ratings_by_row(data: ClientData, samples: Samples) -> Array:
    ratings = data.events["rating"][: len(samples.ids)]
    return jnp.pad(ratings, (0, len(samples.ids) - len(ratings))) * samples.positive


class SquaredError(Loss):
    """The mean squared error on the history, in a `unit` that lets one learning rate suit any scale of ratings."""

    def __init__(self, data: ClientData, samples: Samples, unit: float) -> None:
        self._ratings = ratings_by_row(data, samples)
        self._unit = unit
        self.examples = samples.positives
        self.everything = samples.positive.astype(jnp.float32)
        places = jnp.arange(data.longest, dtype=jnp.int32)
        self.entry = jnp.where(places < samples.positives, places, len(samples.ids))

    def __call__(self, scores: Array, batch: Array) -> Array:
        return batch @ jnp.square((scores - self._ratings) / self._unit)


class Ratings(Task):
    """A working set is the history, and the loss is the squared error of its scores. Nothing is sampled.

    Examples:
        >>> class ItemMeans(fr.Method):
        ...     task = fr.tasks.Ratings
        ...
        ...     def parameters(self):
        ...         return {"b": fr.Parameter(shared=True, rows="all")}
        ...
        ...     def score(self, params):
        ...         return 3 + params["b"]
        ...
        ...     def update(self, params, client):
        ...         return params, {"b": (client.ratings - self.score(params)) * client.positive}
        >>> fr.run(ItemMeans, data, {"data.feedback": "ratings"}, rounds=5).test["rmse"]
    """

    rated = True

    def loss(self, data: ClientData, samples: Samples, stream: Stream) -> Loss:
        return SquaredError(data, samples, rating_scale(self.config)[1])


class Decoys(Ratings):
    """As `Ratings`, and a working set also has different unrated items, which are `real` but not `positive`.

    Examples:
        >>> fr.methods.FedRec.task is fr.tasks.Decoys
    """

    keys = {
        "client.decoys": Key(1, "ρ, the unrated items that a client adds for each rated one", most=1000),
        "client.resample": Implicit.keys["client.resample"],
    }

    def __init__(self, config: KeyValues) -> None:
        super().__init__(config)
        self.negatives = config["client.decoys"]

    def draw(self, data: ClientData, stream: Stream, width: int, urn: Urn | None = None) -> Samples:
        own = super().draw(data, stream, width)
        if not self.negatives:
            return own
        items = self.config["items"]
        free, items_of = other_items(data.own.get("avoid", data.items), items, urn)
        count = jnp.minimum(data.size * self.negatives, free)
        turns = jnp.arange(min(data.longest * self.negatives, items), dtype=jnp.int32)
        ranks = jnp.where(turns < count, permute(stream, turns, free, 2 * SHUFFLE_ROUNDS), items)
        decoys = items_of(jnp.sort(ranks, stable=False))
        place = jnp.arange(width, dtype=jnp.int32) - data.size
        drawn = (place >= 0) & (place < count)
        ids = jnp.where(drawn, look_up(decoys, jnp.clip(place, 0, len(decoys) - 1)), own.ids)
        return replace(own, ids=ids, counts=own.counts + drawn)
