"""Which column of a table is the user, the item, the time and the rating."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from fedjax_rec.errors import InputError

# Each role's usual names. Those of an earlier group win over those of a later one.
_USUAL_NAMES = {
    "user": ["user userid uid client clientid customer customerid reviewerid useridx visitorid", "username users"],
    "item": [
        "item itemid iid movie movieid product productid artist artistid asin itemidx businessid bookid isbn trackid",
        "parentasin items",
    ],
    "time": ["timestamp ts unixreviewtime unixtime datetime", "time date createdat eventtime", "reviewtime"],
    "rating": ["rating overall score stars bookrating"],
}
DATE_PARTS = ("year", "month", "day")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_DATE = re.compile(
    r"\d{1,4}[-/.] ?\d\d?[-/.] ?\d{1,4}|(\w+,? )?([A-Za-z]{3,9}\.? \d\d?|\d\d?[- ][A-Za-z]{3,9})[-, ]+\d\d"
)
_GROUPED = re.compile(r"\d{1,3}([^\w:]\d{3}){2,}([.,]\d+)?")
_EARLIEST_TIMESTAMP = 1e8  # 1973 in seconds; no rating or play count is so large


def is_number(text: str) -> bool:
    return len(text) < 100 and _NUMBER.fullmatch(text) is not None


def plain_name(label: object) -> str:
    """A column's name without case, punctuation, or a RecBole type such as `:token`."""
    return re.sub(r"[^a-z0-9]", "", re.sub(r":(token|float).*|\(.*\)|\[.*\]", "", str(label)[:200].lower()))


def is_header(row: Sequence[str], config: Mapping[str, Any]) -> bool:
    """Whether a row names both a user column and an item column."""
    return all(
        any(
            plain_name(field) in " ".join(_USUAL_NAMES[role]).split() or _is_named(field, role, config) for field in row
        )
        for role in ("user", "item")
    )


def _is_named(field: str, role: str, config: Mapping[str, Any]) -> bool:
    return bool(field) and not field.isdecimal() and field == config[f"data.{role}_column"]


def find_columns(sample: pd.DataFrame, name: str, config: Mapping[str, Any], first: int = 0) -> dict[str, int]:
    """The position of `user` and `item`, of the time if there is one, and of `rating` if it is needed.

    Without a header, the user is in column `first`, and the item and the rating follow it.
    """
    labels = [str(label) for label in sample.columns]
    plain, unnamed = list(map(plain_name, labels)), has_no_names(sample)
    shown = f"it has {len(labels)} columns and no header" if unnamed else f"its columns are {str(labels)[:400]}"
    if len(labels) < 2:
        raise InputError(f"{name} needs a user column and an item column, but {shown}.")
    if config["data.rating_column"] and "data.min_rating" not in config:
        raise InputError("data.rating_column is used only by data.min_rating: feedback is otherwise implicit.")
    found: dict[str, int] = {}
    for role, groups in _USUAL_NAMES.items():
        key = f"data.{role}_column"
        given = config[key]
        if (role == "time" and given in ("none", "rows") and (given == "none" or given not in labels)) or (
            role == "rating" and "data.min_rating" not in config
        ):
            continue
        if given in labels and given and not unnamed:
            matches = [i for i, label in enumerate(labels) if label == given]
        elif given.isdecimal() and 1 <= int(given[:9]) <= len(labels):
            matches = [int(given) - 1]
        elif given:
            raise InputError(f"{key}={given!r} is neither a name nor a number from 1 in {name}: {shown}.")
        elif unnamed:
            free = [i for i in range(first, len(labels)) if i not in found.values()]
            matches = _unnamed_times(sample, free, first) if role == "time" else free[:1]
        else:
            by_group = ([i for i, label in enumerate(plain) if label in group.split()] for group in groups)
            matches = next(filter(None, by_group), [])
            if role == "time" and not matches:
                if set(DATE_PARTS) <= set(plain):
                    found |= {part: plain.index(part) for part in DATE_PARTS}
                    continue
                matches = [
                    i for i, label in enumerate(plain) if re.search("time|date|at$", label) and _holds_times(sample, i)
                ]
        if len(matches) == 1:
            found[role] = matches[0]
        elif matches or role != "time":
            raise InputError(f"Cannot tell which column of {name} is the {role}: {shown}. Set {key}.")
    if len(set(found.values())) < len(found):
        raise InputError(f"One column of {name} has two roles. Set data.user_column and data.item_column.")
    if unnamed and not config["data.item_column"] and _holds_ratings(sample, found["item"]):
        raise InputError(
            f"Cannot tell which column of {name} is the item: {shown}, and column {found['item'] + 1} looks like "
            "ratings. Set data.item_column."
        )
    return found


def has_no_names(sample: pd.DataFrame) -> bool:
    return list(map(str, sample.columns)) == [str(i) for i in range(sample.shape[1])]


def _unnamed_times(sample: pd.DataFrame, free: list[int], first: int) -> list[int]:
    """Columns of dates or Unix times; failing those, the last of four, as in MovieLens."""
    return [i for i in free if _holds_times(sample, i)] or (free[1:] if free == [first + 2, first + 3] else [])


def _holds_times(sample: pd.DataFrame, column: int) -> bool:
    return sum(map(looks_like_time, sample.iloc[:, column])) > len(sample) / 2


def _holds_ratings(sample: pd.DataFrame, column: int) -> bool:
    """Whether a column has only small numbers, in a table whose other columns could be the item."""
    if len(sample) < 50 or sample.shape[1] - column < 2:
        return False
    small = sample.iloc[:, column].astype(str).str.fullmatch(r"[0-5]([.,][05])?")
    others = (i for i in range(column + 1, sample.shape[1]) if not _holds_times(sample, i))
    return (
        bool(small.all())
        and sample.iloc[:, column].nunique() > 1
        and any(sample.iloc[:, i].astype(str).nunique() > 20 for i in others)
    )


def looks_like_time(value: object) -> bool:
    text = str(value).strip()[:100]
    if _GROUPED.fullmatch(text):
        return len(re.sub(r"\D", "", text)) > 8
    return float(text.replace(",", ".")) >= _EARLIEST_TIMESTAMP if is_number(text) else bool(_DATE.match(text))
