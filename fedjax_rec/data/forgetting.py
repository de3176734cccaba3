"""A data set without some users, and without the items that only they had.

A user leaves an empty place, since the others' draws follow their numbers. An item leaves nothing: a place among the
sorted ids would tell which item it was.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError

from .dataset import Dataset
from .features.table import DENSE, Features

_MOST_NAMED = 20
_QUOTES = re.compile(r"""(?<!\w)['"]""")  # a note quotes every id and value that it shows


@dataclass(frozen=True)
class Erasure:
    """The ids of the users to forget, and of the items that nobody else has."""

    users: pd.Index
    items: pd.Index

    @classmethod
    def of(cls, users: Sequence[str], data: Dataset, start: Dataset | None = None) -> Self:
        """`start` is what the run's start has trained on. It raises `InputError` for an id that neither has."""
        ids = pd.Index(users, dtype=object).unique()
        holders = [data, start] if start else [data]
        known = np.concatenate([x.user_ids[~x.forgotten] for x in holders])
        if len(unknown := ids[~ids.isin(known)]):
            more = f" and {len(unknown) - _MOST_NAMED:,} more" if len(unknown) > _MOST_NAMED else ""
            raise InputError(
                f"The run has no user {', '.join(map(repr, unknown[:_MOST_NAMED]))}{more}. Nothing was erased."
            )

        def items_of(named: bool) -> pd.Index:
            lists = ((x, x.touched.items[_among(x.user_ids, ids)[x.touched.owners()] == named]) for x in holders)
            return pd.Index(np.concatenate([x.item_ids[np.unique(items)] for x, items in lists]), dtype=object)

        return cls(ids, items_of(named=True).difference(items_of(named=False)))

    def numbers(self, data: Dataset) -> np.ndarray:
        """The numbers in `data` of the users to forget, in rising order."""
        return np.flatnonzero(_among(data.user_ids, self.users))

    def from_run(self, data: Dataset) -> Dataset:
        """A run's data without the users. Everyone else's split is as it was."""
        count = data.config.get("data.forgotten", 0) + len(self.users)
        notes = tuple(note for note in data.notes if not _QUOTES.search(note))
        others = self.without_items(self._without_users(data))
        evaluated = len(others.validation.items) and others.has_held_out
        if not len(others.train.items) or (data.has_held_out and not evaluated):
            raise InputError(
                "Without those users, nobody would be left to train or to evaluate. Delete the run instead."
            )
        return replace(others, notes=notes, config={**data.config, "data.forgotten": count})

    def from_start(self, trained_on: Dataset) -> Dataset:
        """A start's users are matched by id, so they leave no place."""
        return self.without_items(trained_on.of(np.flatnonzero(~_among(trained_on.user_ids, self.users))))

    def without_items(self, data: Dataset) -> Dataset:
        """The items leave the catalogue, the features and every list, the others' candidates too."""
        stays = ~_among(data.item_ids, self.items)
        numbers = np.cumsum(stays) - 1
        others = data.where(lambda lists: stays[lists.items])
        others = others.with_lists(lambda lists: replace(lists, items=numbers[lists.items].astype(np.int32)))
        features = data.item_features
        if features and len(self.items):
            features = _rows(features, np.r_[np.flatnonzero(stays), data.items : features.rows])
        return replace(others, item_ids=data.item_ids[stays], item_features=features)

    def _without_users(self, data: Dataset) -> Dataset:
        """Each user leaves an empty place, under an id that no file can hold."""
        gone = _among(data.user_ids, self.users)
        ids = data.user_ids.copy()
        ids[gone] = [f"\0forgotten {number}" for number in np.flatnonzero(gone)]
        features = data.user_features and _rows(data.user_features, np.where(gone, -1, np.arange(data.users)))
        others = replace(data.where(lambda lists: ~gone[lists.owners()]), user_ids=ids, user_features=features)
        if others.silo_ids is None:
            return others
        silos = others.silo_ids.copy()  # the name of a silo that is left empty may be theirs too
        silos[others.as_clients.forgotten] = [f"(emptied {x})" for x in np.flatnonzero(others.as_clients.forgotten)]
        return replace(others, silo_ids=silos)


def _among(ids: np.ndarray, named: pd.Index) -> np.ndarray:
    """`np.isin` would compare every pair of texts."""
    return pd.Index(ids, dtype=object).isin(named)


def _rows(features: Features, rows: np.ndarray) -> Features:
    """Some rows, where -1 is a gap. A category that no row still has goes too, since it would reveal the user."""
    columns = (x if x.kind in DENSE else x.with_labels_of(slice(None)) for x in features.of(rows).columns)
    return replace(features, columns=tuple(columns))
