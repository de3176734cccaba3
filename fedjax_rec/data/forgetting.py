"""A data set without some users. Each leaves an empty place, since the others' draws follow their numbers."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError

from .dataset import Dataset, ItemLists
from .features.table import DENSE, Column, Features

_MOST_NAMED = 20
_SHOWN = 24  # a note shows at least so much of an id


def numbers_of(data: Dataset, users: Iterable[str]) -> np.ndarray:
    """The numbers of the users with these ids, in rising order. It raises `InputError` for an id that is no user's."""
    ids = list(dict.fromkeys(users))
    numbers = pd.Index(data.user_ids).get_indexer(ids)
    if unknown := [x for x, number in zip(ids, numbers, strict=True) if number < 0 or data.forgotten[number]]:
        more = f" and {len(unknown) - _MOST_NAMED:,} more" if len(unknown) > _MOST_NAMED else ""
        raise InputError(
            f"The run has no user {', '.join(map(repr, unknown[:_MOST_NAMED]))}{more}. Nothing was erased."
        )
    return np.sort(numbers)


def without_users(data: Dataset, users: np.ndarray) -> Dataset:
    """The catalogue and everyone else's split are as they were. In the place of each of `users` stands nobody."""
    stays = ~np.isin(np.arange(data.users), users)

    def emptied(lists: ItemLists) -> ItemLists:
        entries = stays[lists.owners()]
        return ItemLists.from_pairs(lists.owners()[entries], lists.items[entries], data.users)

    def of_others(values: np.ndarray | None, lists: ItemLists) -> np.ndarray | None:
        return None if values is None else values[stays[lists.owners()]]

    ids = data.user_ids.copy()
    ids[users] = [f"\0forgotten {number}" for number in users]
    others = replace(
        data,
        user_ids=ids,
        train=emptied(data.train),
        validation=emptied(data.validation),
        test=emptied(data.test),
        candidates={part: emptied(lists) for part, lists in data.candidates.items()},
        order=of_others(data.order, data.train),
        whole_order=of_others(data.whole_order, data.touched),
        ratings=of_others(data.ratings, data.touched),
        user_features=data.user_features and _blanked(data.user_features, stays),
        notes=tuple(note for note in data.notes if not any(_names(note, x) for x in data.user_ids[users])),
        config={**data.config, "data.forgotten": int(data.forgotten.sum()) + len(users)},
    )
    if not len(others.train.items) or (
        data.has_held_out and not (len(others.validation.items) and others.has_held_out)
    ):
        raise InputError("Without those users, nobody would be left to train or to evaluate. Delete the run instead.")
    return others


def _blanked(features: Features, stays: np.ndarray) -> Features:
    return Features(tuple(map(_with_used_labels, features.of(np.where(stays, np.arange(len(stays)), -1)).columns)))


def _with_used_labels(column: Column) -> Column:
    """A category that nobody else has would tell of the user."""
    if column.kind in DENSE:
        return column
    used = np.unique(column.values.indices)
    return replace(column, values=column.values[:, used], labels=tuple(column.labels[i] for i in used))


def _names(note: str, user: str) -> bool:
    """An id that is a number stands in quotes, which tell it from a count."""
    spellings = [repr(user)] if user.isdecimal() else [x(user)[1:-1][:_SHOWN] for x in (repr, ascii)]
    return ("user" in note) and any(x in note for x in spellings)
