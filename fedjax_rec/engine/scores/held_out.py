"""HR and NDCG, which the host and compiled programs share; and evaluation inside a compiled program."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from fedjax_rec.data import Dataset, ItemLists
from fedjax_rec.data.candidates import candidates, new_pool, places_in, within

from ..arrays import take
from ..machine.devices import AXIS
from .scorer import Queries, Scorer, in_chunks, rows_at_once


@struct.dataclass
class HeldOut:
    """The validation or the test part of a data set as a pytree, for `sim.evaluate`. Each leaf is `[users, ...]`.

    Attributes:
        items: `[users, most]`, each user's held-out items. Padding is the catalogue's size.
        also_known: `[users, most]`, the items beside the training items that are not ranked.
        candidates: `[users, candidates]`, the sampled negatives.
        pool: under `eval.items=new`, the items that are ranked. The three lists then have places in it.
        ratings: `[users, most]`, those of `items`, if the data has ratings.

    Examples:
        >>> jax.jit(lambda sim, state, part: sim.evaluate(state, part))(sim, state, fr.HeldOut.of(data))
    """

    items: np.ndarray
    also_known: np.ndarray
    candidates: np.ndarray
    pool: np.ndarray | None = None
    ratings: np.ndarray | None = None
    part: str = struct.field(pytree_node=False, default="validation")

    @classmethod
    def of(cls, data: Dataset, part: str = "validation", ranked: str = "all") -> Self:
        """`ranked` is the value of `eval.items`."""
        users = np.arange(data.users)
        pool = new_pool(data, part, ranked)
        held_out, also_known = (within(lists, pool) for lists in data.held_out(part))

        def padded(lists: ItemLists, values: np.ndarray | None = None) -> np.ndarray:
            return lists.padded(users, max(lists.sizes.max(), 1), data.items, values)

        return cls(
            items=places_in(pool, padded(held_out)),
            also_known=places_in(pool, padded(also_known)),
            candidates=places_in(pool, candidates(data, part, users, pool)),
            pool=pool,
            ratings=None if data.ratings is None else padded(held_out, data.ratings_of(held_out)),
            part=part,
        )


def held_out_metrics(scorer: Scorer, part: HeldOut, cuts: tuple[int, ...]) -> dict[str, Array]:
    """They are NaN if a score is not finite."""
    numbers = scorer.roster.data.number

    def of_user(sampled: Array, full: Array, real: Array) -> dict[str, Array]:
        sampled = jnp.where(real, sampled, jnp.inf) + 1
        # A user's held-out items queue behind each other.
        full = jnp.sort(jnp.where(real, full, jnp.inf)) + 1 + jnp.arange(len(real))
        return gains(sampled, full, jnp.maximum(real.sum(), 1), len(real), cuts, jnp)

    def of_chunk(slots: Array) -> dict[str, Array]:
        users = jnp.where(slots >= 0, take(numbers, slots), -1)
        own = take(replace(part, pool=None), users)
        asked = Queries(slots, own.items, own.also_known, own.candidates)
        real = (own.items < scorer.ranked) & (users >= 0)[:, None]
        sampled, full = scorer.ahead(asked)
        metrics = jax.vmap(of_user)(sampled, full, real)
        if own.ratings is not None and scorer.plan.task.rated:
            errors = jnp.where(real, scorer.predicted(asked) - own.ratings, 0)
            metrics |= {"rmse": errors**2, "mae": jnp.abs(errors), "pairs": real}
        fault = jnp.where((real & jnp.isinf(full)).any(), jnp.nan, 0)
        return {name: x.sum() + fault for name, x in metrics.items()} | {"users": real.any(axis=1).sum()}

    by_chunk = jax.lax.map(of_chunk, in_chunks(jnp.arange(len(numbers)), rows_at_once(scorer.plan)))
    sums = jax.lax.psum(jax.tree.map(jnp.sum, by_chunk), AXIS)
    users = sums.pop("users")
    pairs = sums.pop("pairs", None)
    means = {name: x / users for name, x in sums.items()}
    return means if pairs is None else means | {"rmse": jnp.sqrt(sums["rmse"] / pairs), "mae": sums["mae"] / pairs}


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
