"""A seeded latent-factor generator, whose cost is linear in the number of interactions.

A user's chance of item i is Σₖ θₖ φₖᵢ. The item factors are φₖᵢ ∝ popularityᵢ · exp(5 zₖᵢ) with normal z
and Zipf popularity. A user's factors θ put 0.7, 0.2 and 0.1 on three of the 16 tastes.

With times, some of a user's items are not drawn so: each is one of three fixed successors of the item before it.
Features tell of the z and of a user's first taste. A rating is two biases, a product of two vectors, and noise.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from ..hashing import mix, uniform
from ..split import Log

_SHORTEST = 5
_LONGEST = 500
_TASTES = 16
_USERS_AT_ONCE = 4096
_THREADS = 4
_SAMPLE = 20_000
_FACTOR, _POPULARITY, _LENGTH, _MIXTURE, _TASTE, _ITEM, _FOLLOWS, _BRANCH, _SUCCESSOR = range(9)
_SUCCESSORS = 3
_TAG, _AGE, _ITEM_VECTOR, _USER_VECTOR, _RATING = range(9, 14)
_TAGS = 3  # of an item
_RATING_RANK = 2


def generate(clients: int, items: int, seed: int, follow: float | None) -> Log:
    """The log of `clients` users. A user's history does not depend on how many others there are.

    It has times if `follow` is given, which is the share of the items that are successors.
    """
    catalogue = np.arange(items)
    affinity = np.exp(5 * _by_taste(seed, _FACTOR, catalogue))
    popularity = (np.argsort(uniform(seed, _POPULARITY, catalogue)) + 10.0) ** -0.8
    factors = popularity * affinity / affinity.sum(axis=0)
    # Taste k owns the stretch from k to k + 1 of one increasing table.
    cumulative = np.cumsum(factors / factors.sum(axis=1, keepdims=True))

    def block(start: int) -> tuple[np.ndarray, np.ndarray]:
        return _histories(np.arange(start, min(start + _USERS_AT_ONCE, clients)), cumulative, items, seed, follow)

    with ThreadPoolExecutor(_THREADS) as pool:
        pairs, times = map(np.concatenate, zip(*pool.map(block, range(0, clients, _USERS_AT_ONCE)), strict=True))
    return Log(
        pd.Categorical.from_codes(pairs >> 32, np.arange(clients).astype(str)),
        pd.Categorical.from_codes(pairs.astype(np.int32), catalogue.astype(str)),
        times=None if follow is None else times,
        notes=("generated; the held-out items are chosen by a seeded hash" if follow is None else "generated",),
    )


def history_draws(users: np.ndarray, seed: int) -> np.ndarray:
    """How many items each user draws, a log-normal number. Repeats make the history a little shorter."""
    lengths = _SHORTEST + np.exp(2.6 + _normal(seed, _LENGTH, users))
    return np.minimum(lengths, _LONGEST).astype(np.int64)


def _histories(
    users: np.ndarray, cumulative: np.ndarray, items: int, seed: int, follow: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Distinct pairs, as user·2³² + item; and with `follow`, the time of each."""
    draws = history_draws(users, seed)
    while True:
        owner = np.repeat(users, draws)
        turn = np.arange(len(owner)) - np.repeat(np.cumsum(draws) - draws, draws)
        favourite = np.searchsorted([0.7, 0.9], uniform(seed, _MIXTURE, owner, turn))
        taste = np.floor(uniform(seed, _TASTE, owner, favourite) * _TASTES)
        place = np.searchsorted(cumulative, taste + uniform(seed, _ITEM, owner, turn))
        if follow is None:
            pairs = np.sort((owner << 32) | (place % items))
            pairs = pairs[np.diff(pairs, prepend=-1) > 0]
            times = np.zeros(0, int)
        else:
            chosen = _with_successors(place % items, owner, turn, items, seed, follow)
            pairs, first = np.unique((owner << 32) | chosen, return_index=True)
            times = turn[first]
        short = np.bincount((pairs >> 32) - users[0]) < _SHORTEST
        if not short.any():
            return pairs, times
        draws[short] *= 2


def _with_successors(
    chosen: np.ndarray, owner: np.ndarray, turn: np.ndarray, items: int, seed: int, share: float
) -> np.ndarray:
    waiting = (uniform(seed, _FOLLOWS, owner, turn) < share) & (turn > 0)
    branch = np.floor(uniform(seed, _BRANCH, owner, turn) * _SUCCESSORS)
    while waiting.any():
        ready = np.flatnonzero(waiting & ~np.roll(waiting, 1))
        chosen[ready] = mix(seed, _SUCCESSOR, chosen[ready - 1], branch[ready]) % np.uint64(items)
        waiting[ready] = False
    return chosen


def history_lengths(clients: int, items: int, seed: int) -> np.ndarray:
    """About how long the training histories will be, for a sample of the users."""
    return np.minimum(history_draws(np.arange(min(clients, _SAMPLE)), seed), items) - 2


def _normal(*words: ArrayLike) -> np.ndarray:
    return scipy.special.ndtri(uniform(*words))


def _by_taste(seed: int, purpose: int, items: np.ndarray) -> np.ndarray:
    """`[tastes, items]` normal numbers. Those for the purpose `_FACTOR` are the z."""
    return _normal(seed, purpose, np.arange(_TASTES)[:, None], items)


def item_features(items: np.ndarray, seed: int) -> pd.DataFrame:
    """An item's tags are the tastes that it suits best, as judged with some noise."""
    seeming = _by_taste(seed, _FACTOR, items) + 0.5 * _by_taste(seed, _TAG, items)
    tags = [[f"taste {k}" for k in best] for best in np.argsort(-seeming, axis=0)[:_TAGS].T]
    return pd.DataFrame({"item": items, "tags": tags})


def user_features(users: np.ndarray, seed: int) -> pd.DataFrame:
    """A user's region follows from their first taste. Their age tells nothing."""
    taste = (uniform(seed, _TASTE, users, 0) * _TASTES).astype(int)
    region = np.array(["north", "east", "south", "west"])[taste % 4]
    return pd.DataFrame({"user": users, "region": region, "age": np.floor(18 + 50 * uniform(seed, _AGE, users))})


def with_ratings(log: Log, seed: int) -> Log:
    """Whole stars from 1 to 5."""

    def factor(column: pd.Categorical, purpose: int, k: int) -> np.ndarray:
        """Entry k of the vector of each row's user or item. Entry 0 is the bias."""
        return _normal(seed, purpose, k, np.arange(len(column.categories)))[column.codes]

    biases = factor(log.users, _USER_VECTOR, 0) + factor(log.items, _ITEM_VECTOR, 0)
    stars = 3.3 + 0.4 * biases + 0.4 * _normal(seed, _RATING, log.users.codes, log.items.codes)
    for k in range(1, 1 + _RATING_RANK):
        stars += 0.5 * factor(log.users, _USER_VECTOR, k) * factor(log.items, _ITEM_VECTOR, k)
    return replace(log, ratings=stars.round().clip(1, 5))
