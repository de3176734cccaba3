"""What a column's first values look like: times, ratings, lists or ids."""

import re
from collections.abc import Sequence

import pandas as pd

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_LOOSE_DATE = re.compile(
    r"\d{1,4}[-/.] ?\d\d?[-/.] ?\d{1,4}|(\w+,? )?([A-Za-z]{3,9}\.? \d\d?|\d\d?[- ][A-Za-z]{3,9})[-, ]+\d\d"
)
# Stricter than the above, which an ISBN or a title may begin like.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"(?i)((19|20)\d\d[-/.][01]?\d[-/.][0-3]?\d|[0-3]?\d[-/.][0-3]?\d[-/.](19|20)\d\d|[0-3]?\d/[0-3]?\d/\d\d"
    rf"|(\w+,? )?({_MONTH} \d\d?|\d\d?[- ]{_MONTH})[-, ]+\d\d(\d\d)?)([T ,:].*)?"
)
_EIGHT_DIGIT_DATE = r"(19[89]|20[0-3])\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_UNIX_TIME = r"(9\d{8}|1\d{9}|2[01]\d{8})(\d{3})?(\.\d+)?"  # 1998 to 2039, in seconds or milliseconds
_GROUPED = re.compile(r"\d{1,3}([^\w:]\d{3}){2,}([.,]\d+)?")
_LIST = r"\[.*\]|[A-Za-z_]{0,4}\d[\w-]*(([,;|] ?| )[A-Za-z_]{0,4}\d[\w-]*){2,}"
FORMATTED = "\\d+[.,]0+|\\d{1,3}([., \xa0]\\d{3})+|\\d[.,]\\d+E\\+\\d+"  # as a spreadsheet may have rewritten an id
_EARLIEST_TIMESTAMP = 1e8  # 1973 in seconds; no rating or play count is so large
_MOST_LEVELS = 22  # of a rating: 0 to 10 in halves, and a blank


def is_number(text: str) -> bool:
    return len(text) < 100 and _NUMBER.fullmatch(text) is not None


def is_time(value: object) -> bool:
    text = str(value).strip()[:100]
    if _GROUPED.fullmatch(text):
        return len(re.sub(r"\D", "", text)) > 8
    return float(text.replace(",", ".")) >= _EARLIEST_TIMESTAMP if is_number(text) else bool(_LOOSE_DATE.match(text))


def _text(column: pd.Series) -> list[str]:
    return [text for value in column.dropna() if (text := str(value).strip()[:200])]


def _share(column: pd.Series, pattern: str) -> float:
    """Of the values that are not blank."""
    texts = _text(column)
    return sum(re.fullmatch(pattern, text) is not None for text in texts) / max(len(texts), 1)


def times(column: pd.Series) -> bool:
    return sum(map(is_time, column)) > len(column) / 2


def dates(column: pd.Series) -> bool:
    return _share(column, _DATE) > 0.5 or _share(column, _EIGHT_DIGIT_DATE) == 1


def unix_times(column: pd.Series) -> bool:
    return _share(column, _UNIX_TIME) == 1


def ratings(column: pd.Series) -> bool:
    return _share(column, r"([0-9]|10)([.,][05])?") == 1


def zeros_and_ones(column: pd.Series) -> bool:
    return _share(column, r"[01]([.,]0+)?") == 1 and _share(column, r"0.*") > 0 and _share(column, r"1.*") > 0


def fractions(column: pd.Series) -> bool:
    return _share(column, r"[-+]?\d*[.,]\d+") > 0.5 and _share(column, r"\d+([.,]0+)?|[1-9]\d{0,2}(,\d{3})+") < 1


def lists(column: pd.Series) -> bool:
    return _share(column, _LIST) > 0.5 and _share(column, FORMATTED) < 1 and not dates(column)


def ids(column: pd.Series) -> bool:
    """Whether nothing speaks against a column's being a user or an item."""
    return len(set(_text(column))) > 0 and not any(test(column) for test in (dates, fractions, lists))


def matrix(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the rows are a rating for each item, perhaps under a header and after an id.

    Such rows have one width and few values. So has a small table, but its first two columns seldom repeat as a pair.
    """
    body = rows[1:]
    if len(body) < 3 or len({len(row) for row in body}) > 1 or len(body[0]) < 5:
        return False
    cells = [cell.strip() for row in body for cell in row[1:]]
    levels = set(cells)
    if len(levels) > _MOST_LEVELS or not all(is_number(x) or x.lower() in ("", "nan", "na") for x in levels):
        return False
    repeats_in_rows = sum(len(set(row[1:])) <= len(row) / 2 for row in body) > len(body) / 2
    if len({row[0] for row in body}) == len(body):
        return repeats_in_rows
    return len({tuple(row[:2]) for row in body}) <= len(body) / 2 or (repeats_in_rows and len(body[0]) > 10)
