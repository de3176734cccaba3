"""The baseline of ratings: their mean, plus a bias for the user and one for the item."""

from dataclasses import replace

import numpy as np

from fedjax_rec.data import Dataset

from .metrics import Ranks

_PENALTY = 5  # on a bias's square, as if it had so many more ratings at the mean
_SWEEPS = 10


def with_biases(ranks: Ranks, data: Dataset) -> Ranks:
    """With the baseline's predictions. It is fitted to the training ratings, by alternating least squares."""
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
