"""Read the columns that have a role. Every format comes here.

A column that is left out must not be able to change the result. If it could, it is used when its meaning is plain.
Otherwise the table is refused, with all the keys that it needs.
"""

import textwrap
from typing import Any

import pandas as pd

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from . import looks, values
from .names import IDS, has_usual_name, reads_ratings, untyped
from .roles import Doubt, Roles
from .table import Table

_ROLES = (*IDS, "split", "time", "rating", "label")
_NO_LABEL = "(?!verified).*"  # Amazon's flag is about the review, not the purchase
_ENOUGH_FOR_REPEATS = 20  # rows


def read_columns(table: Table, config: KeyValues, first: int) -> tuple[pd.DataFrame, dict[str, str], list[str]]:
    """A column for each role, what each is called, and notes. Columns before `first` number the rows."""
    roles = Roles(table.sample, first, config["data.date_order"])
    found = roles.found
    labels = [x.label for x in roles.columns]
    shape = f"it has {len(labels)} columns and no header" if roles.unnamed else f"its columns are {str(labels)[:400]}"
    if table.sample.empty:
        raise InputError(f"{table.name} has no rows of data.")
    if len(roles.columns) < 2:
        raise InputError(f"{table.name} does not look like a table: {shape}. Set data.separator, or data.layout=lists.")
    if config["data.rating_column"] and not reads_ratings(config):
        raise InputError("data.rating_column is used only by data.min_rating, or with data.feedback=ratings.")

    given = {role: name for role in _ROLES if (name := config.get(f"data.{role}_column"))}
    for role, name in given.items():
        columns = [x for x in roles.columns if name in (x.label, untyped(x.label))]
        columns = columns or [x for x in roles.columns if name == str(x.place + 1)]
        if len(columns) == 1 and all(x is not columns[0] for x in found.values()):
            found[role] = columns[0]
        elif role in (*IDS, "rating") or name not in ("none", "rows"):
            raise InputError(
                f"data.{role}_column={name!r} is not the name, or the number from 1, of one column of {table.name} "
                f"that has no other role: {shape}."
            )
    if "time" in found:
        roles.widen_time()
    doubts: dict[str, Doubt] = {}
    for role in _ROLES:
        to_guess = role not in given and (role != "rating" or reads_ratings(config))
        try:
            if to_guess and (column := roles.id(role) if role in IDS else getattr(roles, role)()):
                found[role] = column
        except Doubt as doubt:
            doubts[role] = doubt

    # Only all the rows can show a label, or an item that never repeats.
    flags = [] if "label" in given | found else roles.free(_NO_LABEL, looks.flags)
    frame = table.read({role: x.place for role, x in (found | {str(x): x for x in flags}).items()} or {0: 0})
    for flag in flags:
        if _may_be_label(frame[str(flag)], frame.get("user", lambda _: 0)):
            doubts["label"] = Doubt(f"{flag} holds 0 and 1, and its zeros may be no interactions", flag)
    if "item" in found.keys() - given.keys() and "user" in found and _never_repeats(frame, roles):
        doubts["item"] = Doubt(f"{found['item']} has no value twice")
    if doubts:
        advice = " ".join(doubt.advice(role) for role, doubt in doubts.items())
        if doubts.keys() - IDS:
            advice += " For a time, a label or a split, `none` says that there is none."
        raise InputError(f"Cannot tell the columns of {table.name} apart: {shape}. {advice}")

    notes = [f"{role}: {x}" for role, x in found.items()]
    if first:
        notes.append("left out column 1, which numbers the rows")
    if unread := roles.free():
        notes.append(f"not read: {textwrap.shorten(', '.join(map(str, unread)), 300)}")
    return frame[list(found)], {role: x.label or f"column {x.place + 1}" for role, x in found.items()}, notes


def _may_be_label(column: pd.Series, users: Any) -> bool:
    """Whether a column has 0 and 1, and little else, and is no attribute of the users."""
    kinds = pd.Series(values.matches(column, looks.NO, looks.YES), column.index)
    flag = kinds[kinds >= 0]
    return len(flag) > 0.9 * len(kinds) and flag.groupby(users, observed=True).nunique().max() > 1


def _never_repeats(frame: pd.DataFrame, roles: Roles) -> bool:
    """Whether a guessed item column is more like a review's id, where another column could be meant."""
    rivalled = roles.spare_ids() if roles.unnamed else not has_usual_name(roles.found["item"].name, "item")
    enough = len(frame) >= _ENOUGH_FOR_REPEATS
    return bool(rivalled) and enough and frame["user"].nunique() > 2 and frame["item"].is_unique
