"""The rank of each held-out item, with its predicted rating if it has one, and the metrics that follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedjax_rec.data import Dataset
from fedjax_rec.engine.scores.held_out import gains
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import as_list

CutOffs = int | Sequence[int]
RATING_METRICS = ("rmse", "mae")
_LOWER_IS_BETTER = ("gini", *RATING_METRICS)
_PENALTY = 5  # on a bias's square, as if it had so many more ratings at the mean
_SWEEPS = 10


def direction(metric: str) -> int:
    """1 if a higher value is better, and otherwise -1."""
    return -1 if metric.partition("@")[0] in _LOWER_IS_BETTER else 1


def baseline_of(metric: str) -> str:
    """The name of the baseline that stands beside a metric."""
    return "biases" if metric in RATING_METRICS else "popularity"


@dataclass(frozen=True)
class Ranks:
    """One entry for each held-out item, sorted by user. The best rank is 1; a non-finite score gives inf."""

    users: np.ndarray
    items: np.ndarray
    sampled: np.ndarray
    full: np.ndarray
    predictions: np.ndarray | None = None
    ratings: np.ndarray | None = None

    @classmethod
    def from_counts(
        cls,
        users: np.ndarray,
        items: np.ndarray,
        sampled: np.ndarray,
        full: np.ndarray,
        predictions: np.ndarray | None = None,
    ) -> Self:
        """From the number of other items ahead of each item. A user's held-out items also queue behind each other."""
        ahead = cls(users, items, sampled, full, predictions).entries(np.lexsort((items, full, users)))
        place = np.arange(len(users)) - np.searchsorted(ahead.users, ahead.users)
        return replace(ahead, sampled=ahead.sampled.astype(float) + 1, full=ahead.full.astype(float) + 1 + place)

    def pairs(self) -> np.ndarray:
        """Each as user·2³² + item."""
        return (self.users.astype(np.int64) << 32) | self.items

    def with_ratings(self, data: Dataset) -> Self:
        return replace(self, ratings=data.ratings_at(self.pairs()))

    def of_groups(self, groups: Sequence[np.ndarray], k: CutOffs, metric: str) -> list[np.ndarray]:
        """One metric as `per_user` gives it, in each group. A group is a mask with an entry for each user."""
        values = self.per_user(k)
        if metric not in values:
            raise InputError(f"{metric!r} has no value for each user. {nearest(metric, values)}")
        if metric not in RATING_METRICS:
            return [values[metric][members] for members in groups]
        owner = np.unique(self.users, return_inverse=True)[1]
        return [self.entries(x[owner]).per_user(k)[metric] if x.any() else np.zeros(0) for x in groups]

    def entries(self, index: np.ndarray) -> Self:
        return replace(self, **{name: x[index] for name, x in vars(self).items() if x is not None})

    def per_user(self, k: CutOffs) -> dict[str, np.ndarray]:
        """Each metric for each user, so that their mean is the metric."""
        _, owner, held = np.unique(self.users, return_inverse=True, return_counts=True)
        by_item = gains(self.sampled, self.full, held[owner], held.max(), as_list(k), np)
        values = {name: np.bincount(owner, x) for name, x in by_item.items()}
        if self.predictions is None or self.ratings is None:
            return values
        return _errors(self.predictions.astype(float) - self.ratings, owner, held) | values

    def means(self, k: CutOffs) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.per_user(k).items()}

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.full).all())


def _errors(errors: np.ndarray, owner: np.ndarray, held: np.ndarray) -> dict[str, np.ndarray]:
    """RMSE and MAE are over ratings, and no means over users. So a user's value is the metric plus their influence.

    That is the delta method: the values' mean is the metric, and their spread gives its standard error.
    """

    def influence(terms: np.ndarray) -> np.ndarray:
        return (np.bincount(owner, terms) - terms.mean() * held) / held.mean()

    rmse = np.sqrt(np.mean(errors**2))
    return {
        "rmse": rmse + influence(errors**2) / (2 * rmse or 1),
        "mae": np.abs(errors).mean() + influence(np.abs(errors)),
    }


def with_biases(ranks: Ranks, data: Dataset) -> Ranks:
    """`ranks` with the predictions of the baseline for ratings: their mean, plus a user's and an item's bias.

    The biases are fitted to the training ratings, by alternating least squares.
    """
    users = data.train.owners()
    items = data.train.items
    ratings = data.ratings_of(data.train).astype(float)
    mean = ratings.mean()
    raters = np.bincount(items, minlength=data.items)
    of_users = np.zeros(data.users)
    for _ in range(_SWEEPS):
        of_items = np.bincount(items, ratings - mean - of_users[users], data.items) / (raters + _PENALTY)
        of_users = np.bincount(users, ratings - mean - of_items[items], data.users) / (data.train.sizes + _PENALTY)
    predictions = np.clip(mean + of_users[ranks.users] + of_items[ranks.items], *data.rating_range)
    return replace(ranks, predictions=predictions.astype(np.float32)).with_ratings(data)
