"""From a log of interactions to a leave-one-out split that does not depend on row order."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedjax_rec.data.dataset import Dataset, ItemLists
from fedjax_rec.data.hashing import hash_ids, mix
from fedjax_rec.errors import InputError

TRAIN, VALIDATION, TEST = range(3)


@dataclass(frozen=True)
class Log:
    """Interactions as a reader found them, one entry a row. The categories are text ids."""

    users: pd.Categorical
    items: pd.Categorical
    times: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    parts: np.ndarray | None = None  # TRAIN, VALIDATION or TEST for each row, if the data is already split


def split(log: Log, min_interactions: int, seed: int) -> Dataset:
    """Merge repeated pairs, drop small users, and hold out each user's last two items.

    Data that is already split keeps its test part. Without a validation part, each user's last training item
    becomes one.
    """
    user_ids, users = _in_id_order(log.users)
    item_ids, items = _in_id_order(log.items)
    notes = list(log.notes)

    pairs = (users.astype(np.int64) << 32) | items
    order = np.argsort(pairs)
    pairs = pairs[order]
    first = np.flatnonzero(np.diff(pairs, prepend=-1))
    if len(first) < len(pairs):
        notes.append(f"merged {len(pairs) - len(first):,} rows that repeat a (user, item) pair")
    times = np.zeros(len(first), bool) if log.times is None else np.minimum.reduceat(log.times[order], first)
    parts = np.zeros(len(first), np.int8)
    if log.parts is not None:
        parts = np.maximum.reduceat(log.parts[order], first)
        if overlap := (parts != np.minimum.reduceat(log.parts[order], first)).sum():
            notes.append(f"{overlap:,} pairs are in two parts of the split; each is kept only in the later one")
    users, items = users[order[first]], items[order[first]]
    del pairs, order, first

    sizes = np.bincount(users, minlength=len(user_ids))
    large = (sizes >= min_interactions) & (np.bincount(users, parts == TRAIN, len(sizes)) > 0)
    if not large.any():
        raise InputError(
            f"No user has {min_interactions} distinct items (the most is {sizes.max(initial=0)}). "
            "Lower data.min_interactions, which can go down to 3, or check the user and item columns."
        )
    if not large.all():
        keep = large[users]
        wanted = np.ones(len(item_ids), bool)
        wanted[items[~keep]] = False
        wanted[items[keep]] = True
        notes.append(
            f"dropped {(~large).sum():,} users with fewer than {min_interactions} items or none to train on, "
            f"their {(~keep).sum():,} interactions, and {(~wanted).sum():,} items that only they had"
        )
        user_ids, users = user_ids[large], (np.cumsum(large) - 1)[users[keep]]
        item_ids, items = item_ids[wanted], (np.cumsum(wanted) - 1)[items[keep]]
        times, parts = times[keep], parts[keep]

    ties = mix(mix(seed, hash_ids(user_ids))[users], hash_ids(item_ids)[items])
    test = _latest(users, times, ties, parts == TRAIN) if log.parts is None else parts == TEST
    validation = parts == VALIDATION
    if not validation.any():
        validation = _latest(users, times, ties, ~test) & (np.bincount(users, ~test) > 1)[users]
        if log.parts is not None:
            notes.append("took one training item of each user for validation")
    if not (test.any() and validation.any()):
        raise InputError("The split leaves nothing to test or to validate on. Do its files name the same users?")
    train_lists, validation_lists, test_lists = (
        ItemLists.from_pairs(users[part], items[part], len(user_ids))
        for part in (~(test | validation), validation, test)
    )
    return Dataset(user_ids, item_ids, train_lists, validation_lists, test_lists, seed, tuple(notes))


def _in_id_order(column: pd.Categorical) -> tuple[np.ndarray, np.ndarray]:
    """The sorted ids, and each row's place among them."""
    order = column.categories.argsort()
    place = np.empty(len(order), np.int32)
    place[order] = np.arange(len(order))
    return column.categories.to_numpy(object)[order], place[column.codes]


def _latest(users: np.ndarray, times: np.ndarray, ties: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Mark each user's last pair of those in `among`: by time, and then by hash. `users` is sorted."""
    starts = np.flatnonzero(np.diff(users, prepend=-1))
    for key in (times, ties):
        among = among & (key == np.maximum.reduceat(np.where(among, key, key.min()), starts)[users])
    return among
