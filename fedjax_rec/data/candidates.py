"""The items that a held-out item is ranked against: sampled negatives, or the new items of `eval.items=new`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from fedjax_rec.errors import InputError

from .dataset import CANDIDATES, Dataset, ItemLists
from .hashing import uniform
from .split import VALIDATION, Log

_USERS_AT_ONCE = 2048
_THREADS = 4


def candidates(data: Dataset, part: str, users: np.ndarray, pool: np.ndarray | None = None) -> np.ndarray:
    """`[users, data.sampled]` distinct items that each user never touched, drawn uniformly; or the data's own.

    A user with fewer untouched items gets all of them, and then `data.items` as padding.
    Validation and test have separate draws, and a user's draw depends on no other user's.
    With a `pool`, they are drawn from those items alone.
    """
    if pool is None and part in data.candidates:
        given = data.candidates[part]
        return given.padded(users, max(given.sizes.max(), 1), data.items)
    salt = ("validation", "test").index(part)
    items = data.items if pool is None else len(pool)
    touched = within(data.touched, pool)
    # Item = rank + the number of touched items that have at most `rank` untouched ones below them.
    owners = touched.owners()
    below = places_in(pool, touched.items) - (np.arange(len(owners)) - touched.starts[owners])
    below += owners.astype(np.int64) << 32
    table = np.empty((len(users), data.sampled), np.min_scalar_type(items))

    def fill(start: int) -> None:
        block = users[start : start + _USERS_AT_ONCE, None].astype(np.int64)
        free = items - touched.sizes[block]
        ranks = _distinct_ranks(data.seed, salt, block, free, data.sampled)
        skipped = np.searchsorted(below, (block << 32) + ranks, "right") - touched.starts[block]
        table[start : start + len(block)] = np.where(ranks < free, ranks + skipped, items)

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(fill, range(0, len(users), _USERS_AT_ONCE)))
    return table if pool is None else np.concatenate([pool, [data.items]])[table]


def with_given_candidates(data: Dataset, log: Log) -> Dataset:
    """`data` with the candidates in its files. As in NCF's code, a repeat or the held-out item does not count."""
    if log.candidates and data.sampled != CANDIDATES:
        return replace(data, notes=(*data.notes, f"drew {data.sampled} candidates, in place of the files' own"))
    own = {}
    notes = list(data.notes)
    for number, given in log.candidates.items():
        part = "validation" if number == VALIDATION else "test"
        held_out = getattr(data, part)
        users = given.users.set_categories(data.user_ids).codes
        items = given.items.set_categories(data.item_ids).codes
        asked = (users >= 0) & (held_out.sizes[users] > 0)
        pairs, counts = np.unique((users[asked].astype(np.int64) << 32) | items[asked], return_counts=True)
        itself, false = (np.isin(pairs, lists.pairs()) for lists in (held_out, data.touched))
        negatives = pairs[~itself]
        lists = ItemLists.from_pairs(negatives >> 32, negatives, data.users)

        evaluated = np.flatnonzero(held_out.sizes)
        notes.append(
            f"kept the {part} candidates of {len(evaluated):,} users: {len(np.unique(pairs[counts > 1] >> 32)):,} "
            f"lists repeat an item, which counts once; {itself.sum():,} include the held-out item, "
            "which does not compete with "
            f"itself; {(false & ~itself).sum():,} candidates are other items of their user, and stay"
        )
        # Our own export holds the candidates that would be drawn anyway. Leaving those out keeps the fingerprint.
        drawn = candidates(data, part, evaluated)
        if lists.sizes.max() > data.sampled or (drawn != lists.padded(evaluated, data.sampled, data.items)).any():
            own[part] = lists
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
    pool = np.setdiff1d(data.held_out(part)[0].items, np.flatnonzero(~data.new_items))
    if not len(pool):
        raise InputError(
            f"eval.items=new has nothing to rank: somebody trains on every {part} item. Set data.split=new-items."
        )
    return pool


def within(lists: ItemLists, pool: np.ndarray | None) -> ItemLists:
    """The lists with only the items of the pool. A pool of None is the whole catalogue."""
    return lists if pool is None else lists.where(np.isin(lists.items, pool))


def places_in(pool: np.ndarray | None, items: np.ndarray) -> np.ndarray:
    """Each item's place in the pool. Any other item becomes padding, which is the pool's size."""
    if pool is None:
        return items
    return np.where(np.isin(items, pool), np.searchsorted(pool, items), len(pool)).astype(np.int32)
