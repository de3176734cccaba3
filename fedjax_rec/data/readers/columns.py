"""Which column of a table is the user, the item, the time, the rating and the label. Every format asks here."""

import re
from collections.abc import Mapping, Sequence

import pandas as pd

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from . import looks

# Each role's usual names. Those of an earlier group win over those of a later one.
_USUAL_NAMES = {
    "user": ["user userid uid client clientid customer customerid reviewerid useridx visitorid", "username users"],
    "item": [
        "item itemid iid movie movieid product productid artist artistid asin itemidx businessid bookid isbn trackid",
        "parentasin items",
    ],
    "time": ["timestamp ts unixreviewtime unixtime datetime", "time date createdat eventtime", "reviewtime"],
    "rating": ["rating overall score stars bookrating", "label labels"],
    "label": ["label labels", "click clicked isclick isclicked"],
}
IDS = ("user", "item")
DATE_PARTS = ("year", "month", "day")


def plain_name(label: object) -> str:
    """A column's name without case, punctuation, or a RecBole type such as `:token`."""
    return re.sub(r"[^a-z0-9]", "", re.sub(r":(token|float).*|\(.*\)|\[.*\]", "", str(label)[:200].lower()))


def has_usual_name(label: object, role: str) -> bool:
    return plain_name(label) in " ".join(_USUAL_NAMES[role]).split()


def is_named_as_id(label: object) -> bool:
    return re.fullmatch(r"[a-z]{2,}id", name := plain_name(label)) is not None and name not in ("paid", "valid")


def is_header(row: Sequence[str], config: KeyValues) -> bool:
    """Whether a row names both a user column and an item column, or one of them and another id."""
    named = [{x for x in row if has_usual_name(x, role) or _is_named(x, role, config)} for role in IDS]
    return all(named) or (any(named) and any(is_named_as_id(x) for x in set(row).difference(*named)))


def _is_named(field: str, role: str, config: KeyValues) -> bool:
    return bool(field) and not field.isdecimal() and config[f"data.{role}_column"] in (field, _untyped(field))


def _untyped(label: str) -> str:
    return re.sub(r":(token|float)\w*$", "", label)


def has_no_names(sample: pd.DataFrame) -> bool:
    return list(map(str, sample.columns)) == [str(i) for i in range(sample.shape[1])]


def describe_columns(sample: pd.DataFrame) -> str:
    if has_no_names(sample):
        return f"it has {sample.shape[1]} columns and no header"
    return f"its columns are {str(list(map(str, sample.columns)))[:400]}"


def find_columns(sample: pd.DataFrame, name: str, config: KeyValues, first: int = 0) -> dict[str, int]:
    """The position of `user` and `item`, of the time and the `label` if there are any, and of `rating` if needed.

    Without a header, the user is in column `first`, and the item and the rating follow it.
    """
    unnamed = has_no_names(sample)
    if sample.shape[1] < 2:
        raise InputError(f"{name} needs a user column and an item column, but {describe_columns(sample)}.")
    if config["data.rating_column"] and "data.min_rating" not in config:
        raise InputError("data.rating_column is used only by data.min_rating: feedback is otherwise implicit.")
    no_time = config["data.time_column"] == "none" or (config["data.time_column"] == "rows" and "rows" not in sample)
    roles = [*IDS, *([] if no_time else ["time"]), *(["rating"] if "data.min_rating" in config else [])]
    found = {role: _given(sample, name, role, config) for role in roles if config[f"data.{role}_column"]}
    for role in (role for role in roles if role not in found):
        matches = _by_place(sample, role, found, first) if unnamed else _by_name(sample, role)
        if not matches and not unnamed and role in IDS:
            matches = _only_other_id(sample, role, found)
        if not matches and not unnamed and role == "time":
            plain = list(map(plain_name, sample.columns))
            if set(DATE_PARTS) <= set(plain):
                found |= {part: plain.index(part) for part in DATE_PARTS}
                continue
            named_so = (i for i, label in enumerate(plain) if re.search("time|date|at$", label))
            matches = [i for i in named_so if i not in found.values() and looks.times(sample.iloc[:, i])]
        if len(matches) == 1:
            found[role] = matches[0]
        elif matches or role != "time":
            raise InputError(_cannot_tell(sample, name, role))
    if len(set(found.values())) < len(found):
        raise InputError(f"One column of {name} has two roles. Set data.user_column and data.item_column.")
    labels = [i for i in _by_name(sample, "label") if i not in found.values()]
    return {role: found[role] for role in (*roles, *found) if role in found} | ({"label": labels[0]} if labels else {})


def _given(sample: pd.DataFrame, name: str, role: str, config: KeyValues) -> int:
    key = f"data.{role}_column"
    labels = [] if has_no_names(sample) else list(map(str, sample.columns))
    given = config[key]
    matches = [i for i, x in enumerate(labels) if x == given] or [
        i for i, x in enumerate(labels) if _untyped(x) == given
    ]
    if len(matches) > 1:
        raise InputError(_cannot_tell(sample, name, role))
    if matches:
        return matches[0]
    if given.isdecimal() and 1 <= int(given[:9]) <= sample.shape[1]:
        return int(given) - 1
    raise InputError(f"{key}={given!r} is neither a name nor a number from 1 in {name}: {describe_columns(sample)}.")


def _by_name(sample: pd.DataFrame, role: str) -> list[int]:
    plain = list(map(plain_name, sample.columns))
    return next(filter(None, ([i for i, x in enumerate(plain) if x in g.split()] for g in _USUAL_NAMES[role])), [])


def _only_other_id(sample: pd.DataFrame, role: str, found: Mapping[str, int]) -> list[int]:
    """The columns that could be this id, if the other id is known."""
    [other] = set(IDS) - {role}
    known = [found[other]] if other in found else _by_name(sample, other)
    free = [
        i
        for i, label in enumerate(sample.columns)
        if i not in (*known, *found.values())
        and not re.fullmatch(r"|id|index|unnamed\d+|year|month|day|.*(time|date|timestamp)", plain_name(label))
        and not any(has_usual_name(label, usual) for usual in _USUAL_NAMES)
        and looks.ids(sample.iloc[:, i])
    ]
    return ([i for i in free if is_named_as_id(sample.columns[i])] or free) if known else []


def _by_place(sample: pd.DataFrame, role: str, found: Mapping[str, int], first: int) -> list[int]:
    """The next free column. If dates stand in an id's place, the ids are the columns that could be ids."""
    free = [i for i in range(first, sample.shape[1]) if i not in found.values()]
    if role == "time":  # failing dates and Unix times, the last of four, as in MovieLens
        timed = [i for i in free if looks.times(sample.iloc[:, i])]
        return timed or (free[1:] if free == [first + 2, first + 3] else [])
    if role == "rating":
        return [i for i in free if not looks.dates(sample.iloc[:, i])][:1]
    if not any(looks.dates(sample.iloc[:, i]) for i in free[:1]):
        return free[:1]
    could = [i for i in free if looks.ids(sample.iloc[:, i])]
    could = [i for i in could if not looks.ratings(sample.iloc[:, i])] if len(could) > 1 else could
    return could[:1] if role == "user" and len(could) == 2 - ("item" in found) else could


def _cannot_tell(sample: pd.DataFrame, name: str, role: str) -> str:
    listed = next((i for i in range(sample.shape[1]) if looks.lists(sample.iloc[:, i])), None)
    if role in IDS and listed is not None:
        return holds_lists(name, listed)
    return f"Cannot tell which column of {name} is the {role}: {describe_columns(sample)}. Set data.{role}_column."


def holds_lists(name: str, column: int) -> str:
    return (
        f"{name} is a table with lists in its fields, as in column {column + 1}. A row must be one interaction: "
        "write a row for each item, or name columns of single ids in data.user_column and data.item_column."
    )
