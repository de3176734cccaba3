"""From a table, read from a file or given as a DataFrame, to a log of text ids and times."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.data.columns import find_columns, plain_name
from fedjax_rec.data.split import Log
from fedjax_rec.errors import InputError

_DATE_PARTS = ("year", "month", "day")


def table_to_log(table: pd.DataFrame, name: str, unit: str, config: Mapping[str, Any]) -> Log:
    """`unit` is what messages call an entry of the table's index: a line or a row."""
    table = _without_empty_rows(table)
    if table.empty:
        raise InputError(f"{name} has no rows of data.")
    columns = find_columns(table, name, config)
    where = f"{name}, {unit}"
    users, items = (_ids(table.iloc[:, columns[role]], role, where) for role in ("user", "item"))
    notes = [
        f"{role}: column {i + 1}" + (f" ({table.columns[i]!r})" if isinstance(table.columns[i], str) else "")
        for role, i in columns.items()
    ]
    names = [plain_name(label) for label in table.columns]
    if "time" in columns:
        times = _times(table.iloc[:, columns["time"]], where)
    elif set(_DATE_PARTS) <= set(names) and not config["data.time_column"]:
        year, month, day = (_times(table.iloc[:, names.index(part)], where) for part in _DATE_PARTS)
        times = (year * 100 + month) * 100 + day
        notes.append("time: the year, month and day columns")
    else:
        times = None
        notes.append("no time column: the held-out items are chosen by a seeded hash")
    return Log(users, items, times, tuple(notes))


def _is_blank(column: pd.Series) -> np.ndarray:
    return (column.isna() | (column.astype(str).str.strip() == "")).to_numpy()


def _without_empty_rows(table: pd.DataFrame) -> pd.DataFrame:
    empty = np.arange(len(table))
    for i in range(table.shape[1]):
        empty = empty[_is_blank(table.iloc[empty, i])]
    return table.iloc[np.delete(np.arange(len(table)), empty)] if len(empty) else table


def _ids(column: pd.Series, role: str, where: str) -> pd.Categorical:
    codes, values = pd.factorize(column)
    if values.dtype.kind == "f" and (values % 1 == 0).all():
        values = values.astype(np.int64)  # pandas turns whole numbers into floats beside a gap
    merged, ids = pd.factorize(values.astype(str).str.strip())
    missing = np.append(ids[merged] == "", True)[codes]
    if missing.any():
        raise InputError(f"{where} {column.index[missing.argmax()]}: the {role} is missing.")
    return pd.Categorical.from_codes(merged[codes], ids)


def _times(column: pd.Series, where: str) -> np.ndarray:
    """Numbers in the order of the times: the column holds numbers throughout, or ISO 8601 dates."""
    if column.dtype.kind != "M":
        numbers = pd.to_numeric(column, errors="coerce")
        bad = ~np.isfinite(numbers.to_numpy(float, na_value=np.nan))
        if not bad.any():
            return numbers.to_numpy()
    if column.dtype.kind == "M" or bad.mean() > 0.5:
        dates = pd.to_datetime(column.astype(str).str.strip(), format="ISO8601", utc=True, errors="coerce")
        bad = dates.isna().to_numpy()
        if not bad.any():
            return dates.astype("int64").to_numpy()
    first = bad.argmax()
    raise InputError(
        f"{where} {column.index[first]}: the time is {column.iloc[first]!r}. Times must be all numbers or all "
        "dates such as 2024-12-31. Choose another column with data.time_column, or set it to none."
    )
