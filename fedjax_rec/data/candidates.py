"""The items that a held-out item is ranked against in the sampled metrics."""

import numpy as np

from fedjax_rec.data.dataset import Dataset
from fedjax_rec.data.hashing import uniform

CANDIDATES = 99
_USERS_AT_ONCE = 2048


def candidates(data: Dataset, part: str, users: np.ndarray) -> np.ndarray:
    """`[users, 99]` distinct items that each user never touched, drawn uniformly.

    A user with fewer untouched items gets all of them, and then `data.items` as padding.
    Validation and test have separate draws, and a user's draw depends on no other user's.
    """
    salt = ("validation", "test").index(part)
    # Item = rank + the number of touched items that have at most `rank` untouched ones below them.
    touched, owners = data.touched, data.touched.owners()
    below = touched.items - (np.arange(len(owners)) - touched.starts[owners])
    below += owners.astype(np.int64) << 32
    table = np.empty((len(users), CANDIDATES), np.min_scalar_type(data.items))
    for start in range(0, len(users), _USERS_AT_ONCE):
        block = users[start : start + _USERS_AT_ONCE].astype(np.int64)
        free = (data.items - touched.sizes[block])[:, None]
        ranks = _distinct_ranks(data.seed, salt, block[:, None], free)
        skipped = np.searchsorted(below, (block[:, None] << 32) + ranks, "right") - touched.starts[block, None]
        table[start : start + len(block)] = np.where(ranks < free, ranks + skipped, data.items)
    return table


def _distinct_ranks(seed: int, salt: int, users: np.ndarray, free: np.ndarray) -> np.ndarray:
    """A sorted uniform subset of `range(max(free, 99))` for each user, by Floyd's algorithm."""
    tops = (np.maximum(free, CANDIDATES) - CANDIDATES + np.arange(CANDIDATES)).T.astype(np.int32, order="C")
    ranks = (uniform(seed, salt, users.T, np.arange(CANDIDATES)[:, None]) * (tops + 1)).astype(np.int32)
    for i in range(1, CANDIDATES):
        ranks[i] = np.where((ranks[:i] == ranks[i]).any(axis=0), tops[i], ranks[i])
    return np.sort(ranks.T, axis=1)
