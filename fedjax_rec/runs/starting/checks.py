"""Whether a run may start from an earlier one, and what it then inherits."""

import numpy as np
import pandas as pd

from fedjax_rec.config import Config, Start, set_by_everyone
from fedjax_rec.data import Dataset, ItemLists
from fedjax_rec.errors import InputError

from .earlier import Earlier
from .parameters import Matched


def start_from(earlier: Earlier, config: Config, data: Dataset) -> Start:
    _check_items(earlier.data, data)
    _check_features(earlier.data, data, config.bind(data).reads)
    _check_held_out(_trained_on(earlier, leaks_anyway=config["protocol"] == "published"), config, data)
    return inherited_from(earlier, config, data)


def inherited_from(earlier: Earlier, config: Config, data: Dataset) -> Start:
    """`data` has no item and no feature that the earlier run lacks. `trained_on` has the earlier run's catalogue."""
    matched = Matched(earlier, config.bind(data), data)
    if not matched.names:
        raise InputError(f"init is a run of {earlier.keys['method']}, which has no parameter of {config['method']}'s.")
    known = (matched.users >= 0).sum()
    note = f"Started from {', '.join(matched.names)} of {earlier.keys['method']} at its round {earlier.round}"
    note += f", which had {known:,} of these {data.users:,} users." if known < data.users else "."
    # A stored summary may state an ε that these keys do not allow.
    privacy = {"epsilon_total": None} if set_by_everyone(earlier.keys, earlier.data) else earlier.privacy
    return Start(note=note, privacy=privacy, trained_on=_trained_on(earlier, leaks_anyway=False), parameters=matched)


def _check_items(earlier: Dataset, data: Dataset) -> None:
    differences = []
    for side, ours, theirs in (("this run", data, earlier), ("init", earlier, data)):
        if len(extra := pd.Index(ours.item_ids).difference(theirs.item_ids)):
            differences.append(f"only {side} has {len(extra):,}, such as {extra[0]!r}")
    if differences:
        raise InputError(f"init has other items: {'; '.join(differences)}.")


def _check_features(earlier: Dataset, data: Dataset, reads: set[str]) -> None:
    """A table with a row for each feature means nothing for other features, even if they are as many."""
    for role in ("item", "user"):
        before, now = (getattr(x, f"encoded_{role}s") for x in (earlier, data))
        if f"{role}_features" in reads and before and now and before.names != now.names:
            raise InputError(f"init has other {role} features, or other categories of them among its training rows.")


def _trained_on(earlier: Earlier, leaks_anyway: bool) -> Dataset:
    """What the earlier run and its own start have seen. Under `published`, negatives show the held-out items."""
    leaked = earlier.keys["protocol"] == "published" and not leaks_anyway
    seen = [(earlier.data.user_ids, earlier.data.touched if leaked else earlier.data.train)]
    if earlier.start and not leaks_anyway:
        seen.append((earlier.start.trained_on.user_ids, earlier.start.trained_on.train))
    ids = np.unique(np.concatenate([ids for ids, _ in seen]))
    pairs = np.unique(np.concatenate([_pairs(lists, np.searchsorted(ids, own)) for own, lists in seen]))
    nothing = ItemLists.empty(len(ids))
    lists = ItemLists.from_pairs(pairs >> 32, pairs.astype(np.int32), len(ids))
    return Dataset(ids, earlier.data.item_ids, lists, nothing, nothing)


def _pairs(lists: ItemLists, numbers: np.ndarray) -> np.ndarray:
    """As `lists.pairs()`, with other numbers for the users."""
    return (numbers[lists.owners()].astype(np.int64) << 32) | lists.items


def _check_held_out(trained_on: Dataset, config: Config, data: Dataset) -> None:
    held_out = data.validation | data.test
    numbers = pd.Index(trained_on.user_ids).get_indexer(data.user_ids)
    leaks = np.flatnonzero(np.isin(_pairs(held_out, numbers), trained_on.train.pairs()))
    if len(leaks):
        user = data.user_ids[held_out.owners()[leaks[0]]]
        item = data.item_ids[held_out.items[leaks[0]]]
        raise InputError(
            f"init has trained on {len(leaks):,} of this run's held-out items, such as {item!r} of user {user!r}, so "
            "they would leak. Start from a run with the same split, under protocol=strict."
        )
    if config["data.split"] == "new-items" or config["eval.items"] == "new":
        new = np.unique(held_out.items[data.new_items[held_out.items]])
        if len(seen := new[~trained_on.new_items[new]]):
            raise InputError(
                f"init has trained on {len(seen):,} of the items that this run holds out as new, such as "
                f"{data.item_ids[seen[0]]!r}, so they would leak. Start from a run with the same split."
            )
