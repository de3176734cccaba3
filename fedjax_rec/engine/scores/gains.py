"""HR and NDCG. The host and a compiled program share this one definition."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def gains(sampled: Any, full: Any, held: Any, most: int, cuts: Sequence[int], xp: Any) -> dict[str, Any]:
    """What each held-out item adds to its user's metrics. With several such items, a hit rate is a recall.

    Args:
        sampled: each item's rank, from 1, among its sampled negatives.
        full: its rank in the whole catalogue.
        held: how many items its user holds out.
        most: the largest of `held`.
        cuts: the cut-offs.
        xp: `numpy` or `jax.numpy`.
    """
    ideal = xp.asarray(np.cumsum(1 / np.log2(np.arange(most) + 2)))

    def gain(ranks: Any, k: int) -> Any:
        return (ranks <= k) / xp.log2(ranks + 1)

    def full_ndcg(k: int) -> Any:
        return gain(full, k) / ideal[xp.minimum(held, k) - 1]

    metrics = {}
    for k in cuts:
        metrics[f"hr@{k}"] = (sampled <= k) / held
        metrics[f"ndcg@{k}"] = gain(sampled, k) / held
        metrics[f"full_hr@{k}"] = (full <= k) / held
        metrics[f"full_ndcg@{k}"] = full_ndcg(k)
    if most > 1:  # as LightGCN defines them
        metrics |= {"full_recall@20": (full <= 20) / held, "full_ndcg@20": full_ndcg(20)}
    return metrics
