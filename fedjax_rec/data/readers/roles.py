"""Whether each chosen column looks like its role, and whether a column that was left out looks like one."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from ..split import CHECK, Log
from . import looks
from .columns import IDS, has_no_names, has_usual_name, holds_lists

_ENOUGH_FOR_RATINGS, _ENOUGH_FOR_REPEATS = 50, 20  # rows


def check_roles(sample: pd.DataFrame, name: str, columns: Mapping[str, int], config: KeyValues) -> None:
    """Refuse an id column that does not look like ids. A column that a key names is taken as it is."""
    spare = _spare_ids(sample, columns)
    listed = [i for i in range(sample.shape[1]) if looks.lists(sample.iloc[:, i])]
    if listed and has_no_names(sample) and not config["data.item_column"] and columns["item"] > columns["user"] + 1:
        raise InputError(holds_lists(name, listed[0]))
    for role in (role for role in IDS if not config[f"data.{role}_column"]):
        place = columns[role]
        column = sample.iloc[:, place]
        guessed = not has_usual_name(sample.columns[place], role)
        if looks.lists(column):
            raise InputError(holds_lists(name, place))
        if looks.dates(column):
            _refuse(name, role, place, "holds dates")
        if guessed and (spare or sample.shape[1] > 4) and looks.fractions(column):
            _refuse(name, role, place, "holds fractions")
        if not (guessed and spare):
            continue
        if looks.unix_times(column) and "time" not in columns and any(not looks.ratings(x) for x in spare):
            _refuse(name, role, place, "looks like Unix times")
        few = role == "item" and len(sample) >= _ENOUGH_FOR_RATINGS and 1 < column.nunique() <= 11
        if few and looks.ratings(column) and any(x.astype(str).nunique() > 20 and not looks.times(x) for x in spare):
            _refuse(name, role, place, "looks like ratings")


def check_repeats(log: Log, sample: pd.DataFrame, name: str, columns: Mapping[str, int], config: KeyValues) -> None:
    """Refuse a guessed item column in which nothing repeats, such as a review's id, if another could be meant."""
    guessed = not config["data.item_column"] and not has_usual_name(sample.columns[columns["item"]], "item")
    rivals = not has_no_names(sample) or any(not looks.ratings(x) for x in _spare_ids(sample, columns))
    enough = len(log.items) >= _ENOUGH_FOR_REPEATS and len(log.users.categories) > 2
    if guessed and rivals and enough and np.bincount(log.items.codes).max() == 1:
        _refuse(name, "item", columns["item"], "has no value twice")


def left_out(sample: pd.DataFrame, columns: Mapping[str, int], config: KeyValues) -> list[str]:
    """Notes on the columns that have no role."""
    unread = [i for i in range(sample.shape[1]) if i not in columns.values()]
    shown = [str(i + 1) if has_no_names(sample) else repr(str(sample.columns[i])[:40]) for i in unread]
    notes = [f"columns not read: {', '.join(shown[:12])}{', ...' if len(shown) > 12 else ''}"] if unread else []
    for i, label in zip(unread, shown, strict=True):
        column = sample.iloc[:, i]
        timeless = not ({"time", "year"} & set(columns) or config["data.time_column"])
        if timeless and (looks.dates(column) or looks.unix_times(column)):
            notes.append(f"{CHECK}column {label} looks like times, and is not read. See data.time_column={i + 1}")
        as_rating = has_no_names(sample) or has_usual_name(sample.columns[i], "rating")
        if as_rating and not {"rating", "label", "weight"} & set(columns) and looks.zeros_and_ones(column):
            notes.append(
                f"{CHECK}column {label} holds 0 and 1, and every row counts. data.rating_column={i + 1} with "
                "data.min_rating=1 drops the zeros"
            )
    return notes


def _spare_ids(sample: pd.DataFrame, columns: Mapping[str, int]) -> list[pd.Series]:
    after = range(min(columns[role] for role in IDS), sample.shape[1])
    return [sample.iloc[:, i] for i in after if i not in columns.values() and looks.ids(sample.iloc[:, i])]


def _refuse(name: str, role: str, place: int, reason: str) -> None:
    raise InputError(
        f"Cannot tell which column of {name} is the {role}: column {place + 1} {reason}. Set data.{role}_column."
    )
