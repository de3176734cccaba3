"""Which pairs are held out. Each rule gives the masks of the validation and the test part.

Pairs are sorted by user. `ties` is a seeded hash of each pair, which orders those of one time.
"""

import numpy as np

SPLITS = ("last", "time", "ratio", "new-items", "none")
Shares = tuple[float, float]  # of the validation and the test part


def latest(users: np.ndarray, times: np.ndarray, ties: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Mark each user's last pair of those in `among`: by time, and then by hash. `users` is sorted."""
    starts = np.flatnonzero(np.diff(users, prepend=-1))
    for key in (times, ties):
        among = among & (key == np.maximum.reduceat(np.where(among, key, key.min()), starts)[users])
    return among


def by_ratio(users: np.ndarray, times: np.ndarray, ties: np.ndarray, shares: Shares) -> tuple[np.ndarray, np.ndarray]:
    """Each user's latest pairs. Every part gets at least one."""
    sizes = np.bincount(users)
    later = np.empty(len(users), np.int64)
    later[np.lexsort((ties, times, users))] = np.cumsum(sizes)[users] - 1 - np.arange(len(users))
    test = np.clip(np.round(sizes * shares[1]), 1, sizes - 2)
    both = test + np.clip(np.round(sizes * shares[0]), 1, sizes - 1 - test)
    return (later >= test[users]) & (later < both[users]), later < test[users]


def by_item(hashes: np.ndarray, shares: Shares) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the items, from a seeded hash of each. No interaction has a say. Every part gets at least one."""
    place = np.argsort(np.argsort(hashes))
    validation, test = (max(round(len(hashes) * share), 1) for share in shares)
    return (place >= test) & (place < test + validation), place < test
