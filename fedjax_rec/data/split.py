"""From a log of interactions to a split that does not depend on row order."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from . import holding_out
from .dataset import Dataset, ItemLists
from .hashing import hash_ids, mix
from .holding_out import MOMENT_KEYS, moment_text, moments
from .notes import CHECK, PLAIN, Note
from .ordering import order_among, order_by_time, sorted_with_places

TRAIN, VALIDATION, TEST = range(3)
_PART_NAMES = {TRAIN: "training", VALIDATION: "validation", TEST: "test"}
_MUCH_OF_A_TEST = 0.05
_NEW_ITEMS = 7  # the hash that picks them


@dataclass(frozen=True)
class Log:
    """Interactions as a reader found them, one entry a row. The categories are text ids."""

    users: pd.Categorical
    items: pd.Categorical
    times: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    subsets: np.ndarray | None = None  # TRAIN, VALIDATION or TEST for each row, if the data is already split
    candidates: Mapping[int, "Log"] = field(default_factory=dict)  # a part's own, as (user, candidate) pairs
    one_clock: bool = True  # whether the times of different users can be compared
    time_unit: str | None = None  # as `datetime64` names it, if the times were dates
    ratings: np.ndarray | None = None
    labels: Mapping[str, str] = field(default_factory=dict)  # the name of each role's column


def split(log: Log, config: KeyValues) -> Dataset:
    """Merge repeated pairs, drop small users and rare items, and hold out the pairs that `data.split` names.

    Data that is already split keeps its test part. Without a validation part, each user's last training item
    becomes one.
    """
    if not len(log.users):
        raise InputError(f"No interaction is left: {'; '.join(log.notes)}.")
    seed = config["data.seed"]
    rule = config["data.split"]
    min_interactions = config["data.min_interactions"]
    min_item_interactions = config["data.min_item_interactions"]
    shares = _shares(log, config)
    named = [given.items.categories for given in log.candidates.values()]
    user_ids, users = _in_id_order(log.users)
    item_ids, items = _in_id_order(
        log.items.add_categories(log.items.categories[:0].append(named).difference(log.items.categories))
        if named
        else log.items
    )
    notes = list(log.notes)

    item_bits = len(item_ids).bit_length()
    pairs, order = sorted_with_places((users.astype(np.int64) << item_bits) | items)
    first = np.flatnonzero(np.diff(pairs, prepend=-1))
    if len(first) < len(pairs):
        notes.append(f"merged {len(pairs) - len(first):,} rows that repeat a (user, item) pair")
    times = np.zeros(len(first), bool) if log.times is None else np.minimum.reduceat(log.times[order], first)
    subsets = np.zeros(len(first), np.int8)
    if log.subsets is not None and rule != "none":
        subsets = np.maximum.reduceat(log.subsets[order], first)
        notes += _overlaps(np.minimum.reduceat(log.subsets[order], first), subsets)
    ratings = None if log.ratings is None else _merged_ratings(log, order, first, subsets)
    pairs = pairs[first]
    users = (pairs >> item_bits).astype(np.int32)
    items = (pairs & (2**item_bits - 1)).astype(np.int32)
    del pairs, order, first

    # Under a time split, what comes later may not decide who trains.
    by_the_past = config.get("data.minimums_count") == "training"
    if by_the_past:
        cuts = moments(times, log.time_unit, config)
        later = times >= cuts[0]
        keep = _past_core(users, items, ~later, min_interactions, min_item_interactions)
        held_out = int(later.sum())
    elif rule == "new-items":
        new = holding_out.by_item(mix(seed, _NEW_ITEMS, hash_ids(item_ids)), shares)
        subsets = np.select([x[items] for x in new], [VALIDATION, TEST], TRAIN)
        if (subsets != TRAIN).all():
            raise InputError(f"data.split=new-items leaves none of the {len(item_ids)} items to train on.")
        keep = _past_core(users, items, subsets == TRAIN, min_interactions, min_item_interactions)
        keep |= (subsets != TRAIN) & (np.bincount(users, keep) > 0)[users]
    else:
        keep = _dense_core(users, items, subsets, min_interactions, min_item_interactions)
    large, wanted, known = (
        np.bincount(x, minlength=len(ids)) > 0
        for x, ids in ((users[keep], user_ids), (items[keep], item_ids), (items, item_ids))
    )
    for given in log.candidates.values():
        of_kept = given.items[given.users.isin(user_ids[large])].remove_unused_categories().categories
        wanted[pd.Index(item_ids).get_indexer(of_kept)] = True
    if added := (wanted & ~known).sum():
        notes.append(f"{added:,} items are only candidates; they join the catalogue")
    if rule == "new-items":  # so that the catalogue does not depend on who has them
        wanted |= new[0] | new[1]
    if config.get("data.whole_catalogue") and min_item_interactions == 1:
        wanted[:] = True
    if not (large.all() and wanted.all() and keep.all()):
        rare = f" or that fewer than {min_item_interactions} had" if min_item_interactions > 1 else ""
        notes.append(
            f"dropped {(~large).sum():,} users with fewer than {min_interactions} items"
            f"{'' if by_the_past or rule == 'new-items' else ' or none'} to train on, "
            f"{(known & ~wanted).sum():,} items that only they had{rare}, and {(~keep).sum():,} interactions with them"
        )
        user_ids = user_ids[large]
        users = (np.cumsum(large, dtype=np.int32) - 1)[users[keep]]
        item_ids = item_ids[wanted]
        items = (np.cumsum(wanted, dtype=np.int32) - 1)[items[keep]]
        times = times[keep]
        subsets = subsets[keep]
        ratings = None if ratings is None else ratings[keep]

    ties = mix(mix(seed, hash_ids(user_ids))[users], hash_ids(item_ids)[items])
    if rule == "time":
        if not by_the_past:
            cuts = moments(times, log.time_unit, config)
            held_out = int((times >= cuts[0]).sum())
            warm = np.bincount(users, times < cuts[0]) > 0
            items = items[warm[users]]
            times = times[warm[users]]
            ratings = None if ratings is None else ratings[warm[users]]
            user_ids = user_ids[warm]
            users = (np.cumsum(warm, dtype=np.int32) - 1)[users[warm[users]]]
        test = times >= cuts[1]
        validation = (times >= cuts[0]) & ~test
        start, test_start = (moment_text(cut, log.time_unit) for cut in cuts)
        lost = held_out - (validation | test).sum()
        text = (
            f"validation is from {start} and the test from {test_start}; {lost:,} of "
            f"the {held_out:,} held-out interactions were dropped, as their users or items had too few before"
        )
        notes.append(Note(text, CHECK))
    elif rule == "none":
        validation = test = np.zeros(len(users), bool)
    elif rule == "new-items":
        validation = subsets == VALIDATION
        test = subsets == TEST
    elif rule == "ratio":
        validation, test = holding_out.by_ratio(users, times, ties, shares)
    else:
        test = holding_out.latest(users, times, ties, subsets == TRAIN) if log.subsets is None else subsets == TEST
        validation = subsets == VALIDATION
        if not validation.any():
            validation = holding_out.latest(users, times, ties, ~test) & (np.bincount(users, ~test) > 1)[users]
            if log.subsets is not None:
                notes.append("took one training item of each user for validation")
    if rule == "time" and not (test.any() and validation.any()):
        empty = "validation" if test.any() else "the test"
        raise InputError(
            f"No user with {min_interactions} items before {start} has any in {empty}. "
            f"Lower data.min_interactions, or change {' or '.join(MOMENT_KEYS)}."
        )
    if rule != "none" and not (test.any() and validation.any()):
        raise InputError("The split leaves nothing to test or to validate on. Do its files name the same users?")
    train_lists, validation_lists, test_lists = (
        ItemLists.from_pairs(users[part], items[part], len(user_ids))
        for part in (~(test | validation), validation, test)
    )
    train = ~(test | validation)
    if ratings is not None and np.ptp(ratings[train]) == 0:
        raise InputError(
            f"Every training rating is {ratings[train][0]:g}, so data.feedback=ratings has nothing to predict. "
            "Name another column in data.rating_column."
        )
    if rule == "new-items":
        notes.append(f"held out {new[0].sum():,} whole items for validation, and {new[1].sum():,} for the test")
    elif rule != "none" and "data.items" not in config:  # a generator's user has no file to check
        notes += _cold_items(train_lists, test_lists, len(item_ids), always=rule != "last")
    whole_order = None if log.times is None else order_by_time(ItemLists.from_pairs(users, items, len(user_ids)), times)
    in_time = None if whole_order is None else order_among(users, whole_order, train, train_lists)
    return Dataset(
        user_ids,
        item_ids,
        train_lists,
        validation_lists,
        test_lists,
        seed,
        tuple(notes),
        order=in_time,
        whole_order=whole_order,
        ratings=ratings,
        id_names={role: log.labels[role] for role in ("user", "item") if role in log.labels},
    )


def _merged_ratings(log: Log, order: np.ndarray, first: np.ndarray, subsets: np.ndarray) -> np.ndarray:
    """A repeated pair has the mean rating of its earliest rows, in the part that it is kept in."""
    pair = np.repeat(np.arange(len(first)), np.diff(first, append=len(order)))
    counted = np.ones(len(order), bool)
    if log.subsets is not None and subsets.any():
        counted = log.subsets[order] == subsets[pair]
    if log.times is not None:
        times = np.where(counted, log.times[order], log.times.max())
        counted &= times == np.minimum.reduceat(times, first)[pair]
    ratings = np.where(counted, np.asarray(log.ratings)[order], 0)
    return (np.bincount(pair, ratings) / np.bincount(pair, counted)).astype(np.float32)


def _overlaps(earliest: np.ndarray, latest: np.ndarray) -> Iterator[str]:
    """From the first and the last part that each pair is in."""
    for early, late in itertools.combinations(_PART_NAMES, 2):
        if both := ((earliest == early) & (latest == late)).sum():
            yield Note(
                f"{both:,} of the {(earliest == early).sum():,} {_PART_NAMES[early]} pairs are in the "
                f"{_PART_NAMES[late]} part too. A pair that is in two parts is kept only in the later one",
                CHECK,
            )


def _cold_items(train: ItemLists, test: ItemLists, items: int, always: bool) -> Iterator[str]:
    """No method that learns from ids can rank an item that nobody trains on."""
    cold = test.items[(np.bincount(train.items, minlength=items) == 0)[test.items]]
    share = len(cold) / len(test.items)
    if always or share >= _MUCH_OF_A_TEST:
        kind = CHECK if share >= _MUCH_OF_A_TEST else PLAIN
        part = "all" if share == 1 else f"{share:.1%}"
        count = len(np.unique(cold))
        yield Note(
            f"{part} of the test is on {count:,} cold item{'' if count == 1 else 's'}, which nobody trains on", kind
        )


def _shares(log: Log, config: KeyValues) -> holding_out.Shares:
    rule = config["data.split"]
    shares = (config["data.validation_share"], config["data.test_share"])
    if rule in ("time", "ratio", "new-items") and log.subsets is not None:
        raise InputError(f"data.split={rule} does not apply to data that is already split. See data.split_column.")
    if rule == "time" and (log.times is None or not log.one_clock):
        raise InputError("data.split=time needs times, and this data has none. See data.time_column.")
    if rule in ("last", "none") and shares != (0.1, 0.1):
        raise InputError(
            "data.validation_share and data.test_share apply only if data.split is time, ratio or new-items."
        )
    if sum(shares) >= 1:
        raise InputError("data.validation_share and data.test_share leave nothing to train on.")
    return shares


def _dense_core(users: np.ndarray, items: np.ndarray, subsets: np.ndarray, of_user: int, of_item: int) -> np.ndarray:
    """Mark the pairs that are left when no user and no item is below its minimum."""
    keep = np.ones(len(users), bool)
    while True:
        sizes = np.bincount(users, keep)
        large = (sizes >= of_user) & (np.bincount(users, keep & (subsets == TRAIN)) > 0)
        if not large.any():
            rare = f" with {of_item} users each" if of_item > 1 else ""
            raise InputError(
                f"No user has {of_user} distinct items{rare} (the most is {sizes.max():.0f}). "
                "Lower data.min_interactions, which can go down to "
                f"3{', or data.min_item_interactions' if rare else ''}, "
                "or check the user and item columns."
            )
        keep &= large[users]
        common = keep if of_item == 1 else keep & (np.bincount(items, keep) >= of_item)[items]
        if common is keep or (common == keep).all():
            return keep
        keep = common


def _past_core(users: np.ndarray, items: np.ndarray, past: np.ndarray, of_user: int, of_item: int) -> np.ndarray:
    """As `_dense_core`, but only the `past` pairs count. An item with none stays, unless items have a minimum."""
    core = np.zeros(len(users), bool)
    core[past] = _dense_core(users[past], items[past], np.full(past.sum(), TRAIN), of_user, of_item)
    keep = (np.bincount(users, core) > 0)[users]
    return keep if of_item == 1 else keep & (np.bincount(items, core) > 0)[items]


def _in_id_order(column: pd.Categorical) -> tuple[np.ndarray, np.ndarray]:
    """The sorted ids, and each row's place among them."""
    order = column.categories.argsort()
    place = np.empty(len(order), np.int32)
    place[order] = np.arange(len(order))
    return column.categories.to_numpy(object)[order], place[column.codes]
