"""From a table to a log of text ids and times."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedjax_rec.data.readers import values
from fedjax_rec.data.readers.columns import DATE_PARTS
from fedjax_rec.data.readers.table import Table
from fedjax_rec.data.split import Log
from fedjax_rec.errors import InputError

_FORMATTED = r"\d+[.,]0+|\d{1,3}([., \xa0]\d{3})+|\d[.,]\d+E\+\d+"  # as a spreadsheet may have rewritten an id


class Ids(NamedTuple):
    """A part of a column. Unlike a Categorical's, its categories may repeat, which spares a slow check."""

    codes: np.ndarray
    categories: pd.Index

    def equal(self, value: str) -> np.ndarray:
        return (self.categories == value)[self.codes]


def table_to_log(table: Table, columns: Mapping[str, int], config: Mapping[str, Any]) -> Log:
    """`columns` gives the position of each role."""
    where, labels = f"{table.name}, {table.unit}", table.sample.columns
    notes = [*table.notes]
    for role, i in columns.items():
        notes.append(f"{role}: column {i + 1}" + (f" ({labels[i]!r})" if isinstance(labels[i], str) else ""))

    ids: dict[str, list[Ids]] = {"user": [], "item": []}
    others: dict[str, list[pd.Series]] = {role: [] for role in columns if role not in ids}
    headers = 0
    for chunk in table.chunks(columns):
        found = {role: _ids(chunk[role], role, where) for role in ids}
        keep: Any = slice(None)
        names = {role: labels[columns[role]] for role in ids}
        if all(isinstance(name, str) and (found[role].categories == name).any() for role, name in names.items()):
            keep = ~(found["user"].equal(names["user"]) & found["item"].equal(names["item"]))
            found = {role: _ids(chunk[role][keep], role, where) for role in ids}
            headers += (~keep).sum()
        if len(found["user"].codes):
            for role in columns:
                (ids | others)[role].append(found[role] if role in ids else values.as_numbers(chunk[role][keep]))
    if not ids["user"]:
        raise InputError(f"{table.name} has no rows of data.")
    notes += [f"dropped {headers:,} repeats of the header"] * bool(headers)
    users, items = (joined(parts) for parts in ids.values())
    for role, column in zip(ids, (users, items), strict=True):
        if len(formatted := column.categories[column.categories.str.fullmatch(_FORMATTED)]):
            notes.append(
                f"{len(formatted):,} {role} ids such as {formatted[0]!r} look like formatted numbers; they stay as text"
            )
    rest = {role: pd.concat(parts) for role, parts in others.items()}

    times = None
    if "time" in rest:
        times, said = values.times(rest["time"], config["data.date_order"], where)
        notes += said
    elif "year" in rest:
        year, month, day = (values.numbers(rest[part], part, where) for part in DATE_PARTS)
        times = (year * 100.0 + month) * 100 + day
    elif config["data.time_column"] == "rows":
        times = np.arange(len(users))
        notes.append("time: the order of the rows")
    else:
        notes.append("no time column: the held-out items are chosen by a seeded hash")
    if "rating" in rest:
        keep = values.numbers(rest["rating"], "rating", where) >= config["data.min_rating"]
        notes.append(f"dropped {(~keep).sum():,} rows with a rating below {config['data.min_rating']:g}")
        users, items = (column[keep].remove_unused_categories() for column in (users, items))
        times = None if times is None else times[keep]
    return Log(users, items, times, tuple(notes))


def joined(parts: Sequence[Ids | pd.Categorical]) -> pd.Categorical:
    """Columns of text ids, end to end."""
    codes, ids = pd.factorize(pd.Index([], dtype=str).append([part.categories.astype(str) for part in parts]))
    places = np.split(codes.astype(np.int32), np.cumsum([len(part.categories) for part in parts[:-1]], dtype=int))
    codes = np.concatenate([place[part.codes] for place, part in zip(places, parts, strict=True)])
    return pd.Categorical.from_codes(codes, ids, validate=False)


def _ids(column: pd.Series, role: str, where: str) -> Ids:
    if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
        column = column.map(str, na_action="ignore")  # or 1 and True would be one id
    codes, distinct = pd.factorize(column)
    distinct = distinct if distinct.dtype == "str" else pd.Index(np.asarray(distinct))
    if distinct.dtype.kind == "f" and (distinct % 1 == 0).all():
        if (np.abs(distinct) > 2 ** (np.finfo(distinct.dtype).nmant + 1)).any():
            raise InputError(f"{where} {column.index[0]} on: the {role} ids are floats too large to be exact.")
        distinct = distinct.astype(np.int64)  # pandas turns whole numbers into floats beside a gap
    ids = distinct.astype(str).str.strip()
    broken = np.append((ids == "") | ids.str.contains("\0", regex=False), True)[codes]
    if broken.any():
        fault = "holds a NUL character" if "\0" in str(column.iloc[broken.argmax()]) else "is missing"
        raise InputError(f"{where} {column.index[broken.argmax()]}: the {role} {fault}.")
    return Ids(codes.astype(np.int32), ids)
