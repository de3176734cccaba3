"""From a log of interactions to a split that does not depend on row order."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from .dataset import Dataset, ItemLists
from .hashing import hash_ids, mix
from .holding_out import (
    MOMENT_KEYS,
    TEST,
    TRAIN,
    VALIDATION,
    Shares,
    by_item,
    by_ratio,
    latest,
    moment_text,
    moments,
    parsed_moment,
)
from .notes import CHECK, PLAIN, Note
from .ordering import order_among, order_by_time, sorted_with_places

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
    silos: pd.DataFrame | None = None  # the distinct pairs of a `user` and their `silo`

    def where(self, stays: np.ndarray, note: str) -> "Log":
        """With only the rows that are marked, and a note on the others."""
        by_row = {name: x[stays] for name in ("times", "subsets", "ratings") if (x := getattr(self, name)) is not None}
        by_row |= {name: getattr(self, name)[stays].remove_unused_categories() for name in ("users", "items")}
        return replace(self, notes=(*self.notes, note), **by_row)


def before_the_end(log: Log, config: KeyValues) -> Log:
    """Without the rows from `data.test_until` on, so that nothing can depend on them."""
    if "data.test_until" not in config or log.times is None:
        return log
    end = parsed_moment("data.test_until", config["data.test_until"], log.times, log.time_unit)
    return log.where(log.times < end, f"dropped {(log.times >= end).sum():,} rows from data.test_until on")


def split(log: Log, config: KeyValues) -> Dataset:
    """Merge repeated pairs, drop small users and rare items, and hold out the pairs that `data.split` names.

    Data that is already split keeps its test part. Without a validation part, each user's last training item
    becomes one.
    """
    if not len(log.users):
        raise InputError(f"No interaction is left: {'; '.join(log.notes)}.")
    seed = config["data.seed"]
    rule = config["data.split"]
    of_user = config["data.min_interactions"]
    of_item = config["data.min_item_interactions"]
    shares = _shares(log, config)
    user_ids, users = _in_id_order(log.users)
    item_ids, items = _in_id_order(log.items, *(given.items.categories for given in log.candidates.values()))
    notes = list(log.notes)

    # 1. Merge the rows of each pair. From here on, the arrays have one entry a pair, sorted by user and item.
    item_bits = len(item_ids).bit_length()
    pairs, order = sorted_with_places((users.astype(np.int64) << item_bits) | items)
    first = np.flatnonzero(np.diff(pairs, prepend=-1))
    if repeats := len(pairs) - len(first):
        notes.append(f"merged {repeats:,} rows that repeat a (user, item) pair")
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

    # 2. Mark the pairs to keep. Where only training counts, held-out pairs cannot decide who trains.
    training_counts = rule == "new-items" or config.get("data.minimums_count") == "training"
    keep = (
        np.ones(len(users), bool) if training_counts else _dense_core(users, items, subsets == TRAIN, of_user, of_item)
    )
    if rule == "time":
        cuts = moments(times[keep], log.time_unit, config)
        subsets[times >= cuts[0]] = VALIDATION
        subsets[times >= cuts[1]] = TEST
        held_out = np.count_nonzero(subsets[keep])
    if rule == "new-items":
        item_subsets = by_item(mix(seed, _NEW_ITEMS, hash_ids(item_ids)), shares)
        subsets = item_subsets[items]
        if TRAIN not in subsets:
            raise InputError(f"data.split=new-items leaves none of the {len(item_ids)} items to train on.")
    if training_counts:
        core = subsets == TRAIN
        core[core] = _dense_core(users[core], items[core], True, of_user, of_item)
        keep = (np.bincount(users, core) > 0)[users]
        if of_item > 1:  # a new item has no training pair, and is exempt
            keep &= (np.bincount(items, core) > 0)[items] | ((subsets != TRAIN) & (rule == "new-items"))

    # 3. Choose the users and the catalogue, and number both anew.
    large = np.bincount(users[keep], minlength=len(user_ids)) > 0
    wanted, known = (np.bincount(x, minlength=len(item_ids)) > 0 for x in (items[keep], items))
    for given in log.candidates.values():
        wanted |= pd.Index(item_ids).isin(given.items[given.users.isin(user_ids[large])].unique())
    if added := (wanted & ~known).sum():
        notes.append(f"{added:,} items are only candidates; they join the catalogue")
    if rule == "new-items":  # so that the catalogue does not depend on who has them
        wanted |= item_subsets != TRAIN
    if config.get("data.whole_catalogue") and of_item == 1:
        wanted[:] = True
    if dropped := not (large.all() and wanted.all() and keep.all()):
        rare = f" or that fewer than {of_item} had" if of_item > 1 else ""
        notes.append(
            f"dropped {(~large).sum():,} users with fewer than {of_user} items"
            f"{'' if training_counts else ' or none'} to train on, "
            f"{(known & ~wanted).sum():,} items that only they had{rare}, and {(~keep).sum():,} interactions with them"
        )
    if rule == "time":  # a user who first appears after training ends has nothing to train on
        large &= np.bincount(users, keep & (subsets == TRAIN)) > 0
        keep &= large[users]
    if dropped or not large.all():
        user_ids = user_ids[large]
        users = (np.cumsum(large, dtype=np.int32) - 1)[users[keep]]
        item_ids = item_ids[wanted]
        items = (np.cumsum(wanted, dtype=np.int32) - 1)[items[keep]]
        times = times[keep]
        subsets = subsets[keep]
        ratings = None if ratings is None else ratings[keep]

    # 4. Hold out each user's latest pairs, under the rules that do so.
    ties = mix(mix(seed, hash_ids(user_ids))[users], hash_ids(item_ids)[items])
    if rule == "ratio":
        subsets = by_ratio(users, times, ties, shares)
    if rule == "last" and log.subsets is None:
        subsets[latest(users, times, ties, subsets == TRAIN)] = TEST
    if rule == "last" and VALIDATION not in subsets:
        rest = subsets == TRAIN
        subsets[latest(users, times, ties, rest) & (np.bincount(users, rest) > 1)[users]] = VALIDATION
        if log.subsets is not None:
            notes.append("took one training item of each user for validation")

    # 5. Check the parts, and describe them.
    marks = [subsets == part for part in _PART_NAMES]
    train, validation, test = (ItemLists.from_pairs(users[x], items[x], len(user_ids)) for x in marks)
    complete = VALIDATION in subsets and TEST in subsets
    if rule == "time":
        start, test_start = (moment_text(cut, log.time_unit) for cut in cuts)
        if not complete:
            raise InputError(
                f"No user with {of_user} items before {start} has any in "
                f"{'validation' if TEST in subsets else 'the test'}. "
                f"Lower data.min_interactions, or change {' or '.join(MOMENT_KEYS)}."
            )
        lost = held_out - np.count_nonzero(subsets)
        text = (
            f"validation is from {start} and the test from {test_start}; {lost:,} of "
            f"the {held_out:,} held-out interactions were dropped, as their users or items had too few before"
        )
        notes.append(Note(text, CHECK))
    if rule != "none" and not complete:
        raise InputError("The split leaves nothing to test or to validate on. Do its files name the same users?")
    if ratings is not None and np.ptp(trained := ratings[marks[TRAIN]]) == 0:
        raise InputError(
            f"Every training rating is {trained[0]:g}, so data.feedback=ratings has nothing to predict. "
            "Name another column in data.rating_column."
        )
    if rule == "new-items":
        counts = np.bincount(item_subsets)
        notes.append(f"held out {counts[VALIDATION]:,} whole items for validation, and {counts[TEST]:,} for the test")
    elif rule != "none" and "data.items" not in config:  # a generator's user has no file to check
        notes += _cold_items(train, test, len(item_ids), always=rule != "last")
    touched = ItemLists.from_pairs(users, items, len(user_ids))
    whole_order = None if log.times is None else order_by_time(touched, times)
    return Dataset(
        user_ids,
        item_ids,
        train,
        validation,
        test,
        seed,
        tuple(notes),
        config,
        sampled=config["data.candidates"],
        order=None if whole_order is None else order_among(touched, whole_order, marks[TRAIN], train),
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


def _overlaps(first: np.ndarray, last: np.ndarray) -> Iterator[str]:
    """Notes on the pairs that are in two parts of a given split, from the first and the last part of each pair."""
    for early, late in itertools.combinations(_PART_NAMES, 2):
        if both := ((first == early) & (last == late)).sum():
            yield Note(
                f"{both:,} of the {(first == early).sum():,} {_PART_NAMES[early]} pairs are in the "
                f"{_PART_NAMES[late]} part too. A pair that is in two parts is kept only in the later one",
                CHECK,
            )


def _cold_items(train: ItemLists, test: ItemLists, items: int, always: bool) -> Iterator[str]:
    """A note on the test items that nobody trains on, which no method that learns from ids can rank."""
    cold = test.items[(np.bincount(train.items, minlength=items) == 0)[test.items]]
    share = len(cold) / len(test.items)
    much = share >= _MUCH_OF_A_TEST
    if always or much:
        part = "all" if share == 1 else f"{share:.1%}"
        count = len(np.unique(cold))
        text = f"{part} of the test is on {count:,} cold item{'' if count == 1 else 's'}, which nobody trains on"
        yield Note(text, CHECK if much else PLAIN)


def _shares(log: Log, config: KeyValues) -> Shares:
    """The shares of validation and of the test. It refuses a rule or shares that do not suit the log."""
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


def _dense_core(
    users: np.ndarray, items: np.ndarray, train: np.ndarray | bool, of_user: int, of_item: int
) -> np.ndarray:
    """Mark the pairs that are left when no user and no item is below its minimum, and each user has a `train` pair."""
    keep = np.ones(len(users), bool)
    while True:
        sizes = np.bincount(users, keep)
        large = (sizes >= of_user) & (np.bincount(users, keep & train) > 0)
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
        if (common == keep).all():
            return keep
        keep = common


def _in_id_order(column: pd.Categorical, *more_ids: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """The sorted ids of the column and of `more_ids`, and each row's place among them."""
    ids = column.categories.append(list(more_ids)).unique() if more_ids else column.categories
    order = ids.argsort()
    place = np.empty(len(order), np.int32)
    place[order] = np.arange(len(order))
    return ids.to_numpy(object)[order], place[column.codes]
