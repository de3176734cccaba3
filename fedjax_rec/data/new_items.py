"""`eval.items=new`: a held-out part is ranked among its own items that nobody trains on."""

import numpy as np

from fedjax_rec.errors import InputError

from .dataset import Dataset, ItemLists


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
