"""The order in time of each user's items."""

import itertools
from dataclasses import replace

import numpy as np

from fedjax_rec.errors import InputError

from .dataset import Dataset, ItemLists
from .hashing import mix

_TIES = 6  # the hash that orders items of one moment


def order_by_time(lists: ItemLists, times: np.ndarray) -> np.ndarray | None:
    """For each entry, how many of its user's entries are earlier. None if no user has two different times."""
    owners = lists.owners()
    whole = times.dtype.kind in "iu" or not (times % 1).any()
    small = whole and float(times.max()) - float(times.min()) < 2**32
    ranks = (times - times.min()).astype(np.int64) if small else np.unique(times, return_inverse=True)[1]
    order = np.empty(len(times), np.int32)
    # A few users at a time, whose keys sort within the cache and leave room for their places.
    cuts = np.unique(np.r_[lists.starts[np.searchsorted(lists.starts, np.arange(0, len(times), 2**15))], len(times)])
    for start, end in itertools.pairwise(cuts):
        keys, places = sorted_with_places(
            ((owners[start:end] - owners[start]).astype(np.int64) << 32) | ranks[start:end]
        )
        first_tied = np.maximum.accumulate(np.where(np.diff(keys, prepend=-1) > 0, np.arange(start, end), 0))
        order[start + places] = first_tied - lists.starts[owners[start:end]]
    return order if order.any() else None


def order_among(whole: ItemLists, order: np.ndarray, marked: np.ndarray, lists: ItemLists) -> np.ndarray | None:
    """The order within `lists`, which are the `marked` entries of `whole`, from the `order` within `whole`."""
    places = np.repeat(whole.starts[:-1], lists.sizes) + order[marked]
    at_each_place = np.bincount(places)
    earlier = (np.cumsum(at_each_place) - at_each_place)[places] - np.repeat(lists.starts[:-1], lists.sizes)
    return earlier.astype(np.int32) if earlier.any() else None


def sorted_with_places(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys in order, and where each was. Packed together, they sort without argsort's cache misses."""
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        order = np.argsort(keys)
        return keys[order], order
    packed = (keys << bits) | np.arange(len(keys))
    packed.sort()
    return packed >> bits, packed & (2**bits - 1)


def timelines(data: Dataset) -> np.ndarray:
    """`data.train.items`, with each user's in time order. A seeded hash orders the items of one moment."""
    train = data.train
    owners = train.owners()
    moments = train.starts[owners] + (0 if data.order is None else data.order)
    # With the history's length in the hash, tied items have no one order that a model could learn.
    ties = mix(data.seed, _TIES, train.sizes[owners], train.items) >> 33
    return train.items[np.argsort((moments << 31) | ties.astype(np.int64), kind="stable")]


def check_ordered(data: Dataset | None, subject: str) -> None:
    """Raise `InputError` unless some user has two items with different times. None is `synthetic` without times."""
    if data and (data.order is not None or data.whole_order is not None):
        return
    if not data or "data.items" in data.config:
        cure = "Set data.follow=0.5, which gives `synthetic` times, and items that follow from the one before."
    else:
        cure = "Name a column in data.time_column, or set it to rows if the file is in time order."
    raise InputError(f"{subject} needs the order of each user's items, and this data has no times that differ. {cure}")


def with_validation(data: Dataset) -> Dataset:
    """The same data, with each user's validation items in their history."""
    train = data.train | data.validation
    order = None
    if data.whole_order is not None:
        known = ~np.isin(data.touched.pairs(), data.test.pairs())
        order = order_among(data.touched, data.whole_order, known, train)
    return replace(data, train=train, validation=ItemLists.empty(data.users), order=order)
