"""Which column of a table is the user, the item and the time."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from fedjax_rec.errors import InputError

_USUAL_NAMES = {
    "user": {"user", "userid", "uid", "client", "clientid", "customer", "customerid", "reviewerid"},
    "item": {
        "item",
        "itemid",
        "iid",
        "movie",
        "movieid",
        "product",
        "productid",
        "artist",
        "artistid",
        "asin",
    },
    "time": {"time", "timestamp", "ts", "date", "datetime", "unixreviewtime"},
}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}")
_EARLIEST_TIMESTAMP = 1e8  # 1973 in seconds; no rating or play count is so large


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def plain_name(label: object) -> str:
    """A column's name without case, punctuation, or a RecBole type such as `:token`."""
    return re.sub(r"[^a-z0-9]", "", str(label).lower().split(":")[0])


def is_header(row: Sequence[str], config: Mapping[str, Any]) -> bool:
    """Whether a row names both a user column and an item column."""
    return all(
        any(plain_name(field) in _USUAL_NAMES[role] or _is_named(field, role, config) for field in row)
        for role in ("user", "item")
    )


def _is_named(field: str, role: str, config: Mapping[str, Any]) -> bool:
    return bool(field) and not field.isdecimal() and field == config[f"data.{role}_column"]


def find_columns(table: pd.DataFrame, name: str, config: Mapping[str, Any]) -> dict[str, int]:
    """The position of `user`, `item` and, if there is one, `time`."""
    labels = [str(label) for label in table.columns]
    unnamed = labels == [str(i) for i in range(len(labels))]
    shown = f"it has {len(labels)} columns and no header" if unnamed else f"its columns are {labels}"
    if len(labels) < 2:
        raise InputError(f"{name} needs a user column and an item column, but {shown}.")
    found: dict[str, int] = {}
    for position, (role, usual) in enumerate(_USUAL_NAMES.items()):
        key = f"data.{role}_column"
        given = config[key]
        if role == "time" and given == "none":
            continue
        if given in labels and given and not unnamed:
            matches = [i for i, label in enumerate(labels) if label == given]
        elif given.isdecimal() and 1 <= int(given) <= len(labels):
            matches = [int(given) - 1]
        elif given:
            raise InputError(f"{key}={given!r} is neither a name nor a number from 1 in {name}: {shown}.")
        elif unnamed:
            matches = _unnamed_times(table, found) if role == "time" else [position]
        else:
            matches = [i for i, label in enumerate(labels) if plain_name(label) in usual]
        if len(matches) == 1:
            found[role] = matches[0]
        elif matches or role != "time":
            raise InputError(f"Cannot tell which column of {name} is the {role}: {shown}. Set {key}.")
    if len(set(found.values())) < len(found):
        raise InputError(f"One column of {name} has two roles. Set data.user_column and data.item_column.")
    return found


def _unnamed_times(table: pd.DataFrame, taken: Mapping[str, int]) -> list[int]:
    """Columns of dates or Unix times; failing those, the last of four, as in MovieLens."""
    free = [i for i in range(table.shape[1]) if i not in taken.values()]
    times = [i for i in free if table.iloc[:200, i].map(_looks_like_time).mean() > 0.5]
    return times or ([3] if free == [2, 3] else [])


def _looks_like_time(value: object) -> bool:
    text = str(value).strip()
    return float(text.replace(",", ".")) >= _EARLIEST_TIMESTAMP if is_number(text) else bool(_DATE.match(text))
