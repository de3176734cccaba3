"""Whether a run may start from an earlier one, and what it then inherits."""

import numpy as np
import pandas as pd

from fedjax_rec.config import Config, Start, set_by_everyone
from fedjax_rec.data import Dataset
from fedjax_rec.errors import InputError

from .earlier import Earlier, pairs_of
from .parameters import Matched


def start_from(earlier: Earlier, config: Config, data: Dataset) -> Start:
    _check_items(earlier.data, data)
    _check_features(earlier.data, data, config.bind(data).reads)
    # Under `published` the negatives leak anyway, so only the earlier run's own training items count.
    _check_held_out(earlier.data if config["protocol"] == "published" else earlier.trained_on, config, data)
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
    return Start(note=note, privacy=privacy, trained_on=earlier.trained_on, parameters=matched.placed)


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


def _check_held_out(trained_on: Dataset, config: Config, data: Dataset) -> None:
    held_out = data.validation | data.test
    numbers = pd.Index(trained_on.user_ids).get_indexer(data.user_ids)
    leaks = np.flatnonzero(np.isin(pairs_of(held_out, numbers), trained_on.train.pairs()))
    if len(leaks):
        user = data.user_ids[held_out.owners()[leaks[0]]]
        item = data.item_ids[held_out.items[leaks[0]]]
        raise InputError(
            f"init has trained on {len(leaks):,} of this run's held-out items, such as {item!r} of user {user!r}, so "
            "they would leak. Start from a run with the same split, under protocol=strict."
        )
    seen = np.intersect1d(held_out.items, np.flatnonzero(data.new_items & ~trained_on.new_items))
    if len(seen) and (config["data.split"] == "new-items" or config["eval.items"] == "new"):
        raise InputError(
            f"init has trained on {len(seen):,} of the items that this run holds out as new, such as "
            f"{data.item_ids[seen[0]]!r}, so they would leak. Start from a run with the same split."
        )
