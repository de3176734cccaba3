"""What one evaluation asks: which users, which held-out items, against which sampled negatives."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedjax_rec.data import Dataset, ItemLists, mix
from fedjax_rec.data.candidates import candidates, new_pool, within
from fedjax_rec.errors import InputError

from .metrics import Ranks

_SAMPLE = 2


def evaluated_users(data: Dataset, part: str, sample: int, ranked: str = "all") -> np.ndarray:
    users = np.flatnonzero(within(data.held_out(part)[0], new_pool(data, part, ranked)).sizes)
    return np.sort(users[np.argsort(mix(data.seed, _SAMPLE, users))[:sample]]) if 0 < sample < len(users) else users


@dataclass(frozen=True)
class EvaluationSet:
    """The validation or the test part of a data set, for all users or a fixed sample of them."""

    data: Dataset
    users: np.ndarray  # sorted
    held_out: ItemLists
    also_known: ItemLists  # left out of the whole-catalogue ranking, beside the training items
    candidates: np.ndarray  # [users, sampled]
    sample: int = 0  # the most users that were asked for; 0 is all
    pool: np.ndarray | None = None  # the items that are ranked, unless all are

    @classmethod
    def of(cls, data: Dataset, part: str, sample: int = 0, ranked: str = "all") -> Self:
        """`sample` is the number of users, chosen by the data's seed; 0 takes all. `ranked` is `eval.items`."""
        users = evaluated_users(data, part, sample, ranked)
        pool = new_pool(data, part, ranked)
        held_out, also_known = (within(lists, pool) for lists in data.held_out(part))
        return cls(data, users, held_out, also_known, candidates(data, part, users, pool), sample, pool)

    @classmethod
    def everyone(cls, data: Dataset) -> Self:
        """For lists of new items: nothing is held out, and every item that a user has touched is known."""
        nothing = ItemLists.empty(data.users)
        users = np.flatnonzero(~data.forgotten)
        return cls(data, users, nothing, data.validation | data.test, np.zeros((len(users), 0), np.int32))

    @classmethod
    def exposure(cls, data: Dataset, part: "EvaluationSet", target: int) -> Self:
        """The target as the held-out item of each of the part's users who does not have it. Its hit rate is ER@K."""
        known = part.also_known | part.held_out
        has = np.concatenate([lists.owners()[lists.items == target] for lists in (data.train, known)])
        users = np.setdiff1d(part.users, has)
        if not len(users):
            raise InputError(f"Every user has the item {data.item_ids[target]!r}, so it cannot be attack.target.")
        held_out = ItemLists.from_pairs(users, np.full(len(users), target), data.users)
        return cls(data, users, held_out, known, np.full((len(users), 1), data.items), part.sample)

    def popular_lists(self, k: int) -> np.ndarray:
        """`[users, k]`, the commonest items that each user does not have."""
        data = self.data
        order = np.argsort(-np.bincount(data.train.items, minlength=data.items), kind="stable")
        order = order if self.pool is None else self.pool
        known = data.train | self.also_known
        lists = np.full((len(self.users), k), data.items)
        for row, user in zip(lists, self.users, strict=True):
            new = np.setdiff1d(order[: k + known.sizes[user]], known[user], assume_unique=True)[:k]
            row[: len(new)] = new
        return lists

    def popularity(self) -> Ranks:
        """The ranks when every user scores an item by its number of training interactions."""
        data = self.data
        counts = np.bincount(data.train.items, minlength=data.items).astype(np.int32)
        owners = self.held_out.owners()
        asked = np.isin(owners, self.users)
        users = owners[asked]
        items = self.held_out.items[asked]
        targets = counts[items]

        rivals = np.sort(counts if self.pool is None else counts[self.pool])
        full = len(rivals) - np.searchsorted(rivals, targets)
        for part in (within(data.train, self.pool), self.also_known, self.held_out):
            ordered = np.sort((part.owners().astype(np.int64) << 32) | counts[part.items])
            full -= part.starts[users + 1] - np.searchsorted(ordered, (users.astype(np.int64) << 32) | targets)

        rows = np.searchsorted(self.users, users)
        padded = np.concatenate([counts, [-1]])
        sampled = sum((padded[column[rows]] >= targets for column in self.candidates.T), np.zeros_like(targets))
        return Ranks.from_counts(users, items, sampled, full)
