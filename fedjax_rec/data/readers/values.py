"""Columns of numbers and of times, however people write them.

Messages call a column by its name, and a row by the name of the index, such as "ratings.csv, line", and its number.
"""

import math
import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues


class _Style(NamedTuple):
    """A way to write numbers."""

    pattern: re.Pattern[str]
    thousands: str  # any of these may part them
    decimal: str

    def read(self, words: Sequence[str]) -> np.ndarray:
        marks = str.maketrans(self.decimal, ".", self.thousands)
        return np.array([float(x.translate(marks)) if self.pattern.fullmatch(x) else math.nan for x in words])


_GROUPS = r"[-+]?\d{{1,3}}({0}\d{{3}})*({1}\d+)?"
_SPACERS = " \u00a0\u202f'’"
_STYLES = [
    _Style(re.compile(pattern, re.ASCII | re.IGNORECASE), thousands, decimal)
    for pattern, thousands, decimal in (
        (r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)", "", "."),
        (r"[-+]?\d+(,\d+)?(e[-+]?\d+)?", "", ","),
        (_GROUPS.format(",", r"\."), ",", "."),
        (_GROUPS.format(r"\.", ","), ".", ","),
        (_GROUPS.format(f"[{_SPACERS}]", "[.,]"), _SPACERS, ","),
    )
]
ANY_STYLE = re.compile("|".join(style.pattern.pattern for style in _STYLES), re.ASCII | re.IGNORECASE)
EMPTY = "empty"  # in `data.missing`, it stands for a cell with nothing in it
_MOST_MARKS = 5  # of a gap, in one column
_THREE_NUMBERS = r"^([0-9]{1,2})[-/. ] ?([0-9]{1,2})[-/., ] ?([0-9]{4}|[0-9]{2})\b,?(.*)$"
_WHOLE_DATE = r"^\d{4}[-/.](?:0?\d|1[0-2])[-/.]\d|[A-Za-z]{3}.*\d.*\D\d\d|\d.*[A-Za-z]{3}.*\d\d"
_ONE_KIND = (
    "but times must be all numbers or all dates. Choose another column with data.time_column, or set it to none."
)
DATE_ORDERS = ("dmy", "mdy", "ymd")
_SECONDS = 1e8, 4e9  # 1973 to 2096


def matches(column: pd.Series, *patterns: str) -> np.ndarray:
    """For each value, which of the patterns it fits first, or -1."""
    codes, words = distinct(column)
    text = pd.Series(words, dtype=str).str.lower()
    fits = [text.str.fullmatch(x).to_numpy(bool) for x in patterns]
    return np.select(fits, range(len(fits)), -1)[codes]


def numbers(column: pd.Series) -> np.ndarray:
    """The values of a column of numbers in one style: with decimal commas, say, or thousands separators."""
    values = readings(column)
    refuse_first(column, ~np.isfinite(values), "which is not a number.")
    return values


def readings(column: pd.Series) -> np.ndarray:
    """NaN where the style that fits the most values does not fit."""
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowException, OverflowError):
            return np.asarray(pa.array(column).cast(kind))
    codes, words = distinct(column)
    found, doubtful = in_best_style(words)
    refuse_first(column, doubtful[codes], "whose comma may mark decimals or thousands.")
    return found[codes]


def in_best_style(words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The numbers in the style that fits the most words; and where a style that fits all reads a comma otherwise."""
    doubtful = np.zeros(len(words), bool)
    with suppress(pa.ArrowException):
        return pa.array(words, pa.string()).cast(pa.float64()).to_numpy(), doubtful
    numeric = list(filter(ANY_STYLE.fullmatch, words))
    fitting = (style for style in _STYLES if all(map(style.pattern.fullmatch, numeric)))
    best = next(fitting, None) or max(_STYLES, key=lambda style: sum(map(bool, map(style.pattern.fullmatch, numeric))))
    found = best.read(words)
    if len(numeric) == len(words) and any("," in word for word in words):
        rivals = (x for x in _STYLES if x.decimal != best.decimal and all(map(x.pattern.fullmatch, words)))
        doubtful = found != rival.read(words) if (rival := next(rivals, None)) else doubtful
    return found, doubtful


def distinct(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's place among the column's different values, and those as stripped text. A gap is the empty text."""
    codes, values = pd.factorize(column.astype(str).mask(column.isna()) if column.dtype.kind in "mM" else column.values)
    words = [str(x).strip() for x in np.asarray(values)]
    return (codes % (len(words) + 1), [*words, ""]) if (codes < 0).any() else (codes, words)


def missing_words(config: KeyValues) -> list[str]:
    return [word.strip() for word in config.get("data.missing", "").split(",") if word.strip()]


def marked_missing(words: Sequence[str], marks: Collection[str]) -> list[str]:
    """The words that are among the `marks` of `data.missing`. A mark such as -1 also stands for -1.0."""
    if not marks:
        return []
    return [x for x in words if (x or EMPTY) in marks or re.sub(r"(?<=\d)[.,]0+$", "", x) in marks]


def gap_advice(odd: Sequence[str], marks: Sequence[str]) -> str:
    """The setting that makes gaps of the `odd` words of a column of numbers, if there are few enough to be marks."""
    if len(odd) > _MOST_MARKS or any("," in word or not word.isprintable() or len(word) > 40 for word in odd):
        return ""
    value = ",".join([*marks, *(word or EMPTY for word in odd)])
    return f'data.missing="{value}"' if " " in value else f"data.missing={value}"


def times(column: pd.Series, order: str) -> tuple[np.ndarray, str | None, list[str]]:
    """The times as numbers; their unit since 1970 in UTC, if they were dates; and notes.

    `order` is that of day, month and year, or `auto`.
    """
    notes: list[str] = []
    if column.dtype.kind == "M":
        dates = pd.DatetimeIndex(column)
    elif np.isfinite(values := readings(column)).mean() > 0.5:
        refuse_first(column, ~np.isfinite(values), _ONE_KIND)
        if _SECONDS[0] < values.min() < _SECONDS[1] and 1000 * _SECONDS[0] < values.max() < 1000 * _SECONDS[1]:
            values = np.where(values < _SECONDS[1], values * 1000, values)
            notes.append("the times mix seconds and milliseconds, and were made alike")
        return values, None, notes
    else:
        dates = _dates(column, order, notes)
    refuse_first(column, dates.isna(), _ONE_KIND)
    return dates.asi8, dates.unit, notes


def _dates(column: pd.Series, order: str, notes: list[str]) -> pd.DatetimeIndex:
    """NaT where a value is no date. Three numbers that do not start with a full year are first put in order."""
    codes, words = distinct(column)
    text = pd.Series(words, dtype=str)
    fields = text.str.extract(_THREE_NUMBERS)
    if (short := fields[0].notna()).any():
        days = {x: _days(fields, x) for x in DATE_ORDERS if order in (x, "auto")}
        order, *others = (x for x in days if days[x].count() == max(map(pd.Series.count, days.values())))
        for other in others:
            if not days[order].rank().equals(days[other].rank()):
                settle = f"which may have the day or the month first. Set data.date_order to {order} or {other}."
                refuse_first(column, (short & (days[order] != days[other])).to_numpy()[codes], settle)
        text = text.mask(short, days[order].dt.strftime("%Y-%m-%d") + fields[3]).fillna("")
        notes.append(f"dates read as {order}")
    # The parser would fill in a missing day, and would read GMT+1 as an hour behind.
    text = text.where(text.str.contains(_WHOLE_DATE), "").str.replace(r"(GMT|UTC) ?([+-])", r" \2", regex=True)
    with warnings.catch_warnings(action="ignore"):
        return pd.DatetimeIndex(pd.to_datetime(text, format="mixed", utc=True, errors="coerce")).as_unit("us")[codes]


def _days(fields: pd.DataFrame, order: str) -> pd.Series:
    year, month, day = (fields[order.index(letter)].astype(float) for letter in "ymd")
    year += 1900 * (year < 100) + 100 * (year < 69)
    return pd.to_datetime({"year": year, "month": month, "day": day}, errors="coerce")


def refuse_first(column: pd.Series, bad: np.ndarray, reason: str) -> None:
    if bad.any():
        first = bad.argmax()
        value = str(column.to_numpy(object, na_value="")[first]).strip()[:80]
        raise InputError(f"{column.index.name} {column.index[first]}: the {column.name} is {value!r}, {reason}")
