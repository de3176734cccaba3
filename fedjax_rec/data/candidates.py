"""The items that a held-out item is ranked against: sampled negatives, or the new items of `eval.items=new`."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError

from .dataset import CANDIDATES, Dataset, ItemLists
from .hashing import uniform
from .split import VALIDATION, Log

_USERS_AT_ONCE = 2048


def candidates(data: Dataset, part: str, users: np.ndarray, pool: np.ndarray | None = None) -> np.ndarray:
    """`[users, data.sampled]` distinct items that each user never touched, drawn uniformly; or the data's own.

    A user with fewer untouched items gets all of them, and then `data.items` as padding.
    Validation and test have separate draws, and a user's draw depends on no other user's.
    With a `pool`, they are drawn from those items alone.
    """
    if pool is not None:
        touched = within(data.touched, pool)
        nothing = ItemLists.empty(data.users)
        renumbered = replace(touched, items=places_in(pool, touched.items))
        among = Dataset(data.user_ids, pool, renumbered, nothing, nothing, data.seed, sampled=data.sampled)
        return np.concatenate([pool, [data.items]])[candidates(among, part, users)]
    if part in data.candidates:
        given = data.candidates[part]
        return given.padded(users, max(given.sizes.max(), 1), data.items)
    salt = ("validation", "test").index(part)
    # Item = rank + the number of touched items that have at most `rank` untouched ones below them.
    touched = data.touched
    owners = data.touched.owners()
    below = touched.items - (np.arange(len(owners)) - touched.starts[owners])
    below += owners.astype(np.int64) << 32
    table = np.empty((len(users), data.sampled), np.min_scalar_type(data.items))
    for start in range(0, len(users), _USERS_AT_ONCE):
        block = users[start : start + _USERS_AT_ONCE].astype(np.int64)
        free = (data.items - touched.sizes[block])[:, None]
        ranks = _distinct_ranks(data.seed, salt, block[:, None], free, data.sampled)
        skipped = np.searchsorted(below, (block[:, None] << 32) + ranks, "right") - touched.starts[block, None]
        table[start : start + len(block)] = np.where(ranks < free, ranks + skipped, data.items)
    return table


def with_given_candidates(data: Dataset, log: Log) -> Dataset:
    """`data` with the candidates in its files. As in NCF's code, a repeat or the held-out item does not count."""
    if log.candidates and data.sampled != CANDIDATES:
        return replace(data, notes=(*data.notes, f"drew {data.sampled} candidates, in place of the files' own"))
    own = {}
    notes = list(data.notes)
    for number, given in log.candidates.items():
        part = "validation" if number == VALIDATION else "test"
        held_out = getattr(data, part)
        users = pd.Index(data.user_ids).get_indexer(given.users.categories)[given.users.codes]
        items = pd.Index(data.item_ids).get_indexer(given.items.categories)[given.items.codes]
        asked = (users >= 0) & (held_out.sizes[users] > 0)
        pairs, counts = np.unique((users[asked].astype(np.int64) << 32) | items[asked], return_counts=True)
        itself, false = (np.isin(pairs, lists.pairs()) for lists in (held_out, data.touched))
        negatives = pairs[~itself]
        lists = ItemLists.from_pairs(negatives >> 32, negatives.astype(np.int32), data.users)

        evaluated = np.flatnonzero(held_out.sizes)
        notes.append(
            f"kept the {part} candidates of {len(evaluated):,} users: {len(np.unique(pairs[counts > 1] >> 32)):,} "
            f"lists repeat an item, which counts once; {itself.sum():,} include the held-out item, "
            "which does not compete with "
            f"itself; {(false & ~itself).sum():,} candidates are other items of their user, and stay"
        )
        drawn = candidates(data, part, evaluated)
        if not np.array_equal((drawn < data.items).sum(axis=1), lists.sizes[evaluated]) or not np.array_equal(
            drawn[drawn < data.items], lists.items
        ):
            own[part] = lists  # those of our own export need no keeping, and leave the fingerprint as it was
    return replace(data, candidates=own, notes=tuple(notes))


def _distinct_ranks(seed: int, salt: int, users: np.ndarray, free: np.ndarray, count: int) -> np.ndarray:
    """A sorted uniform subset of `range(max(free, count))` for each user, by Floyd's algorithm."""
    tops = (np.maximum(free, count) - count + np.arange(count)).T.astype(np.int32, order="C")
    ranks = (uniform(seed, salt, users.T, np.arange(count)[:, None]) * (tops + 1)).astype(np.int32)
    for i in range(1, count):
        ranks[i] = np.where((ranks[:i] == ranks[i]).any(axis=0), tops[i], ranks[i])
    return np.sort(ranks.T, axis=1)


def new_pool(data: Dataset, part: str, ranked: str) -> np.ndarray | None:
    """The items that are ranked under that value of `eval.items`, in rising order. None is the whole catalogue."""
    if ranked == "all":
        return None
    items = np.unique(data.held_out(part)[0].items)
    if not data.new_items[items].any():
        raise InputError(
            f"eval.items=new has nothing to rank: somebody trains on every {part} item. Set data.split=new-items."
        )
    return items[data.new_items[items]]


def within(lists: ItemLists, pool: np.ndarray | None) -> ItemLists:
    """Without the items that are not in the pool."""
    if pool is None:
        return lists
    inside = np.isin(lists.items, pool)
    return ItemLists.from_pairs(lists.owners()[inside], lists.items[inside], len(lists.sizes))


def places_in(pool: np.ndarray | None, items: np.ndarray) -> np.ndarray:
    """Each item's place in the pool. Any other item becomes padding, which is the pool's size."""
    if pool is None:
        return items
    return np.where(np.isin(items, pool), np.searchsorted(pool, items), len(pool)).astype(np.int32)
