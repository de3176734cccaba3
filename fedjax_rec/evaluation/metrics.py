"""The rank of each held-out item, and the metrics that follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedjax_rec.engine.scores.gains import gains
from fedjax_rec.key import as_list

CutOffs = int | Sequence[int]


@dataclass(frozen=True)
class Ranks:
    """One entry for each held-out item, sorted by user. The best rank is 1; a non-finite score gives inf."""

    users: np.ndarray
    items: np.ndarray
    sampled: np.ndarray
    full: np.ndarray

    @classmethod
    def from_counts(cls, users: np.ndarray, items: np.ndarray, sampled: np.ndarray, full: np.ndarray) -> Self:
        """From the number of other items ahead of each item. A user's held-out items also queue behind each other."""
        order = np.lexsort((items, full, users))
        users = users[order]
        place = np.arange(len(users)) - np.searchsorted(users, users)
        return cls(users, items[order], sampled[order].astype(float) + 1, full[order].astype(float) + 1 + place)

    def per_user(self, k: CutOffs) -> dict[str, np.ndarray]:
        """Each metric for each user."""
        _, owner, held = np.unique(self.users, return_inverse=True, return_counts=True)
        by_item = gains(self.sampled, self.full, held[owner], held.max(), as_list(k), np)
        return {name: np.bincount(owner, x) for name, x in by_item.items()}

    def means(self, k: CutOffs) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.per_user(k).items()}

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.full).all())
