"""From a table to a log of text ids and times."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from ..split import CHECK, Log
from . import roles, values
from .columns import DATE_PARTS, IDS, find_columns
from .table import Table, is_blank


class Ids(NamedTuple):
    """A part of a column. Unlike a Categorical's, its categories may repeat, which spares a slow check."""

    codes: np.ndarray  # -1 where a cell is empty
    categories: pd.Index

    def among(self, values: Sequence[object]) -> np.ndarray:
        found = np.logical_or.reduce([self.categories == value for value in values])
        return np.append(found, "" in values)[self.codes]


def read_table(table: Table, config: KeyValues, first: int = 0, training: bool = True, drop_zeros: bool = False) -> Log:
    """Find the columns, check them, and read them. Those before `first` number the rows.

    A part of a split that is not for `training` may be too short for the checks. With `drop_zeros`, the third
    column is a rating, and a row rated 0 is no interaction.
    """
    columns = find_columns(table.sample, table.name, config, first)
    if training:
        roles.check_roles(table.sample, table.name, columns, config)
    if drop_zeros and 2 not in columns.values():
        columns["weight"] = 2
    log = _to_log(table, columns, config)
    if training:
        roles.check_repeats(log, table.sample, table.name, columns, config)
    index = ["left out column 1, which numbers the rows"] if first else []
    return replace(log, notes=(*log.notes, *index, *roles.left_out(table.sample, columns, config)))


def _to_log(table: Table, columns: Mapping[str, int], config: KeyValues) -> Log:
    where = f"{table.name}, {table.unit}"
    labels = table.sample.columns
    notes = [*table.notes]
    for role, i in columns.items():
        notes.append(f"{role}: column {i + 1}" + (f" ({labels[i]!r})" if isinstance(labels[i], str) else ""))
    users, items, rest = _gather(table, columns, missing_ids(config), notes)

    keep = np.ones(len(users), bool)
    if "label" in rest:
        keep = _positive(rest["label"], columns["label"], notes)
    if "weight" in rest and not (keep := values.numbers(rest["weight"], "rating", where) > 0).all():
        notes.append(f"{CHECK}dropped {(~keep).sum():,} rows rated 0, as NCF's reader does")
    if "rating" in rest:
        high = values.numbers(rest["rating"], "rating", where) >= config["data.min_rating"]
        notes.append(f"dropped {(keep & ~high).sum():,} rows with a rating below {config['data.min_rating']:g}")
        keep = keep & high
    times = None
    unit = None
    if "time" in rest:
        times, said = values.times(rest["time"], config["data.date_order"], where)
        notes += said
        if times.dtype.kind == "M":
            times, unit = times.view(np.int64), np.datetime_data(times.dtype)[0]
    elif "year" in rest:
        year, month, day = (values.numbers(rest[part], part, where) for part in DATE_PARTS)
        times = (year * 100.0 + month) * 100 + day
    elif config["data.time_column"] == "rows":
        times = np.arange(len(users))
        notes.append("time: the order of the rows")
    else:
        notes.append("no time column: the held-out items are chosen by a seeded hash")
    return Log(users, items, times, tuple(notes), time_unit=unit).only(keep)


def missing_ids(config: KeyValues) -> list[str]:
    return [word.strip() for word in config.get("data.missing", "").split(",") if word.strip()]


def _gather(
    table: Table, columns: Mapping[str, int], missing: list[str], notes: list[str]
) -> tuple[pd.Categorical, pd.Categorical, dict[str, pd.Series]]:
    """The users, the items and the other roles' values, less repeats of the header and rows that lack an id."""
    where = f"{table.name}, {table.unit}"
    header = [table.sample.columns[columns[role]] for role in IDS]
    ids: dict[str, list[Ids]] = {role: [] for role in IDS}
    others: dict[str, list[pd.Series]] = {role: [] for role in columns if role not in ids}
    dropped: Counter[str] = Counter()
    for chunk in _one_ahead(table.chunks(columns)):
        user, item = found = [_ids(chunk[role], role, where) for role in IDS]
        reasons = {"rows with no user": user.among(["", *missing]), "rows with no item": item.among(["", *missing])}
        if all(isinstance(name, str) and (x.categories == name).any() for name, x in zip(header, found, strict=True)):
            reasons["repeats of the header"] = user.among(header[:1]) & item.among(header[1:])
        keep = np.ones(len(chunk), bool)
        for reason, marked in reasons.items():
            dropped[reason] += int((marked & keep).sum())
            keep &= ~marked
        if not keep.all():
            chunk = chunk[keep]
            found = [_ids(chunk[role], role, where) for role in IDS]
        if len(chunk):
            for role, part in zip(IDS, found, strict=True):
                ids[role].append(part)
            for role, pieces in others.items():
                pieces.append(values.as_numbers(chunk[role]))
    for reason, count in (+dropped).items():
        notes.append(f"{'' if 'header' in reason else CHECK}dropped {count:,} {reason}")
    if not ids["user"]:
        raise InputError(f"{table.name} has no rows of data{', with both a user and an item' if +dropped else ''}.")
    return joined(ids["user"]), joined(ids["item"]), {role: pd.concat(pieces) for role, pieces in others.items()}


def _one_ahead(chunks: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """The chunks, each parsed on another core while the one before is in use."""
    rest = iter(chunks)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, rest, None)
        while (chunk := coming.result()) is not None:
            coming = pool.submit(next, rest, None)
            yield chunk


def _positive(labels: pd.Series, place: int, notes: list[str]) -> np.ndarray:
    """Mark the rows to keep. Only labels that are all 0 or 1 drop any."""
    codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    text = pd.Series(distinct).astype(str).str.lower()
    zero, one = (text.str.fullmatch(rf"{x}([.,]0+)?|{word}").to_numpy(bool) for x, word in ((0, "false"), (1, "true")))
    key = f"data.rating_column={place + 1} with data.min_rating"
    if not (zero | one | is_blank(pd.Series(distinct)).to_numpy(bool)).all():
        notes.append(f"{CHECK}the labels are not all 0 or 1, so every row counts. {key} drops the low ones")
        return np.ones(len(labels), bool)
    if zero.any():
        notes.append(f"{CHECK}dropped {zero[codes].sum():,} rows labelled 0. {key}=0 keeps them")
    return ~zero[codes]


def joined(pieces: Sequence[Ids | pd.Categorical]) -> pd.Categorical:
    """Columns of text ids, end to end."""
    codes, ids = pd.factorize(pd.Index([], dtype=str).append([part.categories.astype(str) for part in pieces]))
    places = np.split(codes.astype(np.int32), np.cumsum([len(part.categories) for part in pieces[:-1]], dtype=int))
    codes = np.concatenate([place[part.codes] for place, part in zip(places, pieces, strict=True)])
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
    text = distinct.astype(str)
    ids = text.str.strip()
    if (odd := text.str.contains(r"[\x00\r]")).any():
        if (broken := np.append(text.str.contains("\0", regex=False), False)[codes]).any():
            raise InputError(f"{where} {column.index[broken.argmax()]}: the {role} holds a NUL character.")
        ids = ids.where(~odd, text.str.strip(" "))  # a quoted carriage return is part of its id
    return Ids(codes.astype(np.int32), ids)
