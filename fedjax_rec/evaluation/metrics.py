"""HR and NDCG, from the rank of each held-out item."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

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
        """Each metric for each user. With several held-out items, a user's hit rate is their recall."""
        _, owner, held = np.unique(self.users, return_inverse=True, return_counts=True)
        ideal = np.cumsum(1 / np.log2(np.arange(held.max()) + 2))

        def hits(ranks: np.ndarray, k: int) -> np.ndarray:
            return np.bincount(owner, ranks <= k) / held

        def gain(ranks: np.ndarray, k: int) -> np.ndarray:
            return np.bincount(owner, (ranks <= k) / np.log2(ranks + 1))

        def full_ndcg(k: int) -> np.ndarray:
            return gain(self.full, k) / ideal[np.minimum(held, k) - 1]

        metrics: dict[str, np.ndarray] = {}
        for cut in as_list(k):
            metrics |= {f"hr@{cut}": hits(self.sampled, cut), f"ndcg@{cut}": gain(self.sampled, cut) / held}
            metrics |= {f"full_hr@{cut}": hits(self.full, cut), f"full_ndcg@{cut}": full_ndcg(cut)}
        if held.max() > 1:  # as LightGCN defines them
            metrics |= {"full_recall@20": hits(self.full, 20), "full_ndcg@20": full_ndcg(20)}
        return metrics

    def means(self, k: CutOffs) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.per_user(k).items()}

    def standard_errors(self, k: CutOffs) -> dict[str, float]:
        """The standard error of each mean over users."""
        return {
            name: float(values.std() / np.sqrt(max(len(values) - 1, 1))) for name, values in self.per_user(k).items()
        }

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.full).all())
