"""Columns of numbers and of times, however people write them."""

import re
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_rec.errors import InputError

_GROUPS = r"[-+]?\d{{1,3}}({0}\d{{3}})*({1}\d+)?"
# Each style's pattern, its thousands separator and its decimal mark.
_STYLES = [
    (r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?", "_", ","),
    (_GROUPS.format(",", r"\."), ",", "."),
    (_GROUPS.format(r"\.", ","), r"\.", ","),
    (_GROUPS.format("[ \u00a0\u202f'’]", "[.,]"), "[ \u00a0\u202f'’]", ","),
]
_THREE_NUMBERS = r"^(\d{1,2})[-/. ] ?(\d{1,2})[-/., ] ?(\d{4}|\d\d)\b,?(.*)$"
DATE_ORDERS = ("dmy", "mdy", "ymd")
_SECONDS = 1e8, 4e9  # 1973 to 2096


def as_numbers(column: pd.Series) -> pd.Series:
    """A column of plainly written numbers as numbers, and any other as it is."""
    if column.dtype.kind in "iufM":
        return column
    text = column.astype(str).str.strip()
    for kind in (pa.int64(), pa.float64()):
        try:
            return pd.Series(pc.cast(pa.array(text), kind).to_numpy(zero_copy_only=False), column.index)
        except pa.ArrowInvalid:
            pass
    return text


def numbers(column: pd.Series, role: str, where: str) -> np.ndarray:
    """The values of a column of numbers in one style: with decimal commas, say, or thousands separators."""
    values = readings(column, role, where)
    _refuse_first(column, ~np.isfinite(values), role, where, "which is not a number.")
    return values


def readings(column: pd.Series, role: str, where: str) -> np.ndarray:
    """NaN where the style that fits the most values does not fit."""
    if column.dtype.kind in "iuf":
        return column.to_numpy(float, na_value=np.nan) if column.hasnans else np.asarray(column.to_numpy())
    codes, text = _distinct(column)
    styled = [pd.to_numeric(text, errors="coerce")]
    for pattern, thousands, decimal in _STYLES:
        fitting = text.where(text.str.fullmatch(pattern))
        plain = fitting.str.replace(thousands, "", regex=True).str.replace(decimal, ".")
        styled.append(pd.to_numeric(plain, errors="coerce"))
    found = [reading.to_numpy(float, na_value=np.nan) for reading in styled]
    best, *rivals = sorted(found, key=lambda values: np.isnan(values).sum())
    for rival in rivals:
        if np.isfinite(best).all() and np.isfinite(rival).all() and text.str.contains(",").any():
            _refuse_first(column, (best != rival)[codes], role, where, "whose comma may mark decimals or thousands.")
    return best[codes]


def times(column: pd.Series, order: str, where: str) -> tuple[np.ndarray, list[str]]:
    """The times, as numbers or as `datetime64` in UTC, and notes. `order` is that of day, month and year, or `auto`."""
    advice = (
        "but times must be all numbers or all dates. Choose another column with data.time_column, or set it to none."
    )
    if column.dtype.kind == "M":
        _refuse_first(column, column.isna().to_numpy(), "time", where, advice)
        return _in_utc(column), []
    values = readings(column, "time", where)
    if np.isfinite(values).mean() > 0.5 or column.dtype.kind in "iuf":
        _refuse_first(column, ~np.isfinite(values), "time", where, advice)
        return _in_one_unit(values)

    codes, text = _distinct(column)
    fields = text.str.extract(_THREE_NUMBERS)
    orders = [order] if order != "auto" or fields[0].isna().all() else DATE_ORDERS
    found = {order: _dates(text, fields, order) for order in orders}
    complete = [order for order, dates in found.items() if dates.notna().all()]
    chosen = complete[0] if complete else min(found, key=lambda order: found[order].isna().sum())
    _refuse_first(column, found[chosen].isna().to_numpy()[codes], "time", where, advice)
    for other in complete[1:]:
        if (found[chosen].rank() != found[other].rank()).any():
            differ = (found[chosen] != found[other]).to_numpy()[codes]
            settle = f"which may have the day or the month first. Set data.date_order to {' or '.join(complete)}."
            _refuse_first(column, differ, "time", where, settle)
    return _in_utc(found[chosen])[codes], [f"dates read as {chosen}"] * int(fields[0].notna().any())


def _in_utc(dates: pd.Series) -> np.ndarray:
    return dates.astype("int64").to_numpy().view(f"datetime64[{dates.dt.unit}]")


def _distinct(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    codes, text = pd.factorize(column.astype(str).fillna(""))
    return codes, pd.Series(text).str.strip()


def _in_one_unit(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    seconds, milliseconds = ((values >= _SECONDS[0] * unit) & (values <= _SECONDS[1] * unit) for unit in (1, 1000))
    if seconds.any() and milliseconds.any() and (seconds | milliseconds).all():
        return np.where(seconds, values * 1000, values), ["the times mix seconds and milliseconds, and were made alike"]
    return values, []


def _dates(text: pd.Series, fields: pd.DataFrame, order: str) -> pd.Series:
    """NaT where a value is no date. Only those of three numbers that do not start with a full year need an order."""
    short = fields[0].notna()
    if short.any():
        year, month, day = (fields.loc[short, order.index(letter)] for letter in "ymd")
        year = year.where(year.str.len() == 4, np.where(year < "69", "20", "19") + year)
        iso = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2)
        exists = pd.to_datetime(iso, format="%Y-%m-%d", errors="coerce").notna()
        text = text.mask(short, (iso + fields.loc[short, 3]).where(exists, ""))
    # The lenient parser fills in what is missing, so it gets only what has a day, a month and a year.
    whole = text.str.contains(r"\d{4}[-/.]\d\d?[-/.]\d|[A-Za-z]{3}.*\d.*\D\d\d|\d.*[A-Za-z]{3}.*\d\d")
    text = text.where(whole, "")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dates = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
        for form in (None, "mixed"):  # the first value's form for all, and then each its own, which is slow
            if (left := dates.isna() & whole).any():
                dates[left] = pd.to_datetime(text[left], format=form, utc=True, errors="coerce").dt.as_unit("us")
    return dates


def _refuse_first(column: pd.Series, bad: np.ndarray, role: str, where: str, reason: str) -> None:
    if bad.any():
        first = int(bad.argmax())
        value = re.sub(r"^(nan|NaT|None|<NA>)$", "", str(column.iloc[first]))[:80]
        raise InputError(f"{where} {column.index[first]}: the {role} is {value!r}, {reason}")
