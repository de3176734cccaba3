"""The further metrics of `eval.metrics`, and what a user's own metric is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from fedjax_rec.data import Dataset
from fedjax_rec.errors import InputError
from fedjax_rec.key import as_list

from .metrics import CutOffs, Ranks

HEAD = 0.2  # the share of the catalogue, by training interactions, that is its head


@dataclass(frozen=True)
class Ranking:
    """One model's ranking of a held-out part, at one cut-off. A metric is a function from it to a number.

    The number may also be an array with a value for each user, whose mean is taken, or a dictionary of several.
    It is reported as NAME@k, by the function's name.

    Attributes:
        data: the data set.
        k: the cut-off.
        users: `[held-out items]`, the user of each, in rising order.
        items: `[held-out items]`.
        rank: `[held-out items]`, each one's rank from 1 among its sampled negatives.
        full_rank: `[held-out items]`, its rank in the whole catalogue.

    Examples:
        >>> def median_rank(ranking):
        ...     return np.median(ranking.full_rank)
        >>> fr.run("fedmf", data, {"eval.metrics": [median_rank]}, rounds=5).test["median_rank@10"]
    """

    data: Dataset
    k: int
    users: np.ndarray
    items: np.ndarray
    rank: np.ndarray
    full_rank: np.ndarray
    _lists: Callable[[], np.ndarray]

    @property
    def top(self) -> np.ndarray:
        """`[evaluated users, k]`, each one's best items. A list that is too short ends in the catalogue's size."""
        return self._lists()[:, : self.k]

    def by_user(self, values: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        """Each user's mean of a value for each held-out item. With a mask `among`, of those items and their users."""
        chosen = slice(None) if among is None else among
        owner = np.unique(self.users[chosen], return_inverse=True)[1]
        return np.bincount(owner, values[chosen]) / np.bincount(owner)


Metric = Callable[[Ranking], Any]


def mrr(found: Ranking) -> dict[str, np.ndarray]:
    """1 over the rank, or 0 beyond k. In the whole catalogue it is that of a user's first held-out item."""
    first = np.minimum.reduceat(found.full_rank, np.flatnonzero(np.diff(found.users, prepend=-1)))
    return {"mrr": found.by_user((found.rank <= found.k) / found.rank), "full_mrr": (first <= found.k) / first}


def _exposures(found: Ranking) -> np.ndarray:
    return np.bincount(found.top.ravel(), minlength=found.data.items + 1)[:-1]


def coverage(found: Ranking) -> float:
    """The share of the catalogue that is in some user's list."""
    return float((_exposures(found) > 0).mean())


def gini(found: Ranking) -> float:
    """Of how often each item is in a list: 0 if all alike, and near 1 if one item fills them all."""
    counts = np.sort(_exposures(found)).astype(float)
    return float(counts @ (2 * np.arange(len(counts)) + 1 - len(counts)) / max(len(counts) * counts.sum(), 1))


def head_and_tail(found: Ranking) -> dict[str, np.ndarray]:
    """Recall in the whole catalogue, on the held-out items of its head, and on the others."""
    counts = np.bincount(found.data.train.items, minlength=found.data.items)
    head = np.isin(found.items, np.argsort(-counts, kind="stable")[: round(HEAD * len(counts))])
    hits = found.full_rank <= found.k
    return {"head_recall": found.by_user(hits, head), "tail_recall": found.by_user(hits, ~head)}


EXTRA_METRICS: dict[str, Metric] = {"mrr": mrr, "coverage": coverage, "gini": gini, "head-tail": head_and_tail}


def measured(
    data: Dataset, ranks: Ranks, top: Callable[[int], np.ndarray], k: CutOffs, extra: Sequence[Metric]
) -> tuple[dict[str, float], dict[str, float]]:
    """Every metric, and the standard error over users of each. That is NaN where a metric is no mean over users."""
    values: dict[str, Any] = ranks.per_user(k)
    lists = cache(lambda: top(max(as_list(k))))
    for metric, cut in product(extra, as_list(k)):
        result = metric(Ranking(data, cut, ranks.users, ranks.items, ranks.sampled, ranks.full, lists))
        named = result if isinstance(result, Mapping) else {getattr(metric, "__name__", "metric").strip("<>"): result}
        for name, x in named.items():
            if f"{name}@{cut}" in values or np.ndim(x) > 1 or np.asarray(x).dtype.kind not in "biuf":
                raise InputError(
                    f"The metric {name!r} must have a name of its own, and give a number or one for each user."
                )
            values[f"{name}@{cut}"] = np.asarray(x, float)
    means = {name: float(x.mean()) if x.size else np.nan for name, x in values.items()}
    return means, {
        name: float(x.std() / np.sqrt(max(x.size - 1, 1))) if x.ndim and x.size else np.nan
        for name, x in values.items()
    }
