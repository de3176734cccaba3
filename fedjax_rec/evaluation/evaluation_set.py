"""What one evaluation asks: which users, which held-out items, against which sampled negatives."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedjax_rec.data.candidates import candidates
from fedjax_rec.data.dataset import Dataset, ItemLists
from fedjax_rec.data.hashing import mix
from fedjax_rec.evaluation.metrics import Ranks

_SAMPLE = 2


@dataclass(frozen=True)
class EvaluationSet:
    """The validation or the test part of a data set, for all users or a fixed sample of them."""

    data: Dataset
    users: np.ndarray  # sorted
    held_out: ItemLists
    also_known: ItemLists  # left out of the whole-catalogue ranking, beside the training items
    candidates: np.ndarray  # [users, 99]

    @classmethod
    def of(cls, data: Dataset, part: str, sample: int = 0) -> Self:
        """`sample` is the number of users, chosen by the data's seed; 0 takes all."""
        held_out, also_known = data.held_out(part)
        users = np.flatnonzero(held_out.sizes)
        if 0 < sample < len(users):
            users = np.sort(users[np.argsort(mix(data.seed, _SAMPLE, users))[:sample]])
        return cls(data, users, held_out, also_known, candidates(data, part, users))

    def popularity(self) -> Ranks:
        """The ranks when every user scores an item by its number of training interactions."""
        data = self.data
        counts = np.bincount(data.train.items, minlength=data.items).astype(np.int32)
        owners = self.held_out.owners()
        asked = np.isin(owners, self.users)
        users, items = owners[asked], self.held_out.items[asked]
        targets = counts[items]

        full = data.items - np.searchsorted(np.sort(counts), targets)
        for part in (data.train, self.also_known, self.held_out):
            keys = np.sort((part.owners().astype(np.int64) << 32) | counts[part.items])
            full -= part.starts[users + 1] - np.searchsorted(keys, (users.astype(np.int64) << 32) | targets)

        rows, padded = np.searchsorted(self.users, users), np.append(counts, -1)
        sampled = sum(padded[column[rows]] >= targets for column in self.candidates.T)
        return Ranks.from_counts(users, items, np.asarray(sampled), full)
