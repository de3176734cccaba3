"""Clues to a column's role: its name, and whether its first values look like times, ratings, lists or ids."""

import re
from collections.abc import Callable, Collection, Sequence
from statistics import median

from fedjax_rec.key import KeyValues

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_LOOSE_DATE = re.compile(
    r"\d{1,4}[-/.] ?\d\d?[-/.] ?\d{1,4}|(\w+,? )?([A-Za-z]{3,9}\.? \d\d?|\d\d?[- ][A-Za-z]{3,9})[-, ]+\d\d"
)
# Stricter than the above, which an ISBN or a title may begin like.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"((19|20)\d\d[-/.][01]?\d[-/.][0-3]?\d|[0-3]?\d[-/.][0-3]?\d[-/.](19|20)\d\d|[0-3]?\d/[0-3]?\d/\d\d"
    rf"|(\w+,? )?({_MONTH} \d\d?|\d\d?[- ]{_MONTH})[-, ]+\d\d(\d\d)?)([T ,:].*)?"
)
_EIGHT_DIGIT_DATE = r"(19[89]|20[0-3])\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_UNIX_TIME = r"(9\d{8}|1\d{9}|2[01]\d{8})(\d{3})?(\.\d+)?"  # 1998 to 2039, in seconds or milliseconds
_GROUPED = re.compile(r"\d{1,3}([^\w:]\d{3}){2,}([.,]\d+)?")
_LIST = r"\[.*\]|[A-Za-z_]{0,4}\d[\w-]*(([,;|] ?| )[A-Za-z_]{0,4}\d[\w-]*){2,}"
FORMATTED = "\\d+[.,]0+|\\d{1,3}([., \xa0]\\d{3})+|\\d[.,]\\d+E\\+\\d+"  # as a spreadsheet may have rewritten an id
_EARLIEST_TIMESTAMP = 1e8  # 1973 in seconds; no rating or play count is so large
_PART_NAMES = "train(ing)?", "val(id(ation)?)?|dev|eval", "test(ing)?"
PARTS = [f"{names}|{number}(\\.0)?" for number, names in enumerate(_PART_NAMES)]
NO, YES = r"-1|0([.,]0+)?|false|no", r"1([.,]0+)?|true|yes"
Values = Sequence[str]  # of a column's first rows, without spaces round them
_MOST_LEVELS = 22  # of a rating: 0 to 10 in halves, and a blank
# Each role's usual names, as patterns of plain names. Those of an earlier one win over those of a later one.
USUAL_NAMES = {
    "user": ["(user|client|customer)(id)?|uid|reviewerid|useridx|visitorid", "username|users"],
    "item": ["(item|movie|product|artist)(id)?|iid|asin|itemidx|businessid|bookid|isbn|trackid", "parentasin|items"],
    "time": ["timestamp|ts|unixreviewtime|unixtime|datetime", "time|date|createdat|eventtime", "reviewtime"],
    "rating": ["rating|overall|score|stars|bookrating", "labels?"],
    "label": ["labels?", "(is)?click(ed)?|clk"],
    "split": ["xlabel"],
}
IDS = ("user", "item")
_HEADER_WITHIN = 10  # rows


def is_number(text: str) -> bool:
    return len(text) < 100 and _NUMBER.fullmatch(text) is not None


def is_time(text: str) -> bool:
    if _GROUPED.fullmatch(text):
        return len(re.sub(r"\D", "", text)) > 8
    return float(text.replace(",", ".")) >= _EARLIEST_TIMESTAMP if is_number(text) else bool(_LOOSE_DATE.match(text))


def _share(values: Values, pattern: str) -> float:
    """Of the values that are not blank."""
    matches = [bool(re.fullmatch(pattern, text, re.IGNORECASE)) for text in values if text]
    return sum(matches) / max(len(matches), 1)


def _all(pattern: str) -> Callable[[Values], bool]:
    return lambda values: _share(values, pattern) == 1


unix_times = _all(_UNIX_TIME)
clocks = _all(r"[0-2]?\d:[0-5]\d(:\d\d(\.\d+)?)? ?([ap]\.?m\.?)?")
ratings = _all(r"([0-9]|10)([.,][05])?")
numbers = _all(f"{_NUMBER.pattern}|{NO}|{YES}")
_ratings_or_gaps = _all(f"{_NUMBER.pattern}|nan?")
flags = _all(f"{NO}|{YES}")
parts = _all("|".join(_PART_NAMES))


def mostly_numbers(values: Values) -> bool:
    """The rest may mark gaps."""
    return numbers(values) or _share(values, _NUMBER.pattern) > 0.5


def times(values: Values) -> bool:
    return dates(values) or sum(map(is_time, values)) > len(values) / 2


def dates(values: Values) -> bool:
    return _share(values, _DATE) > 0.5 or _share(values, _EIGHT_DIGIT_DATE) == 1


def days(values: Values) -> bool:
    """Dates with no time of day."""
    return dates(values) and _share(values, r"[^:]*|.*[ T]0?0:00(:00)?(\.0+)?Z?") == 1


def fractions(values: Values) -> bool:
    return _share(values, r"[-+]?\d*[.,]\d+") > 0.5 and _share(values, r"\d+([.,]0+)?|[1-9]\d{0,2}(,\d{3})+") < 1


def lists(values: Values) -> bool:
    return _share(values, _LIST) > 0.5 and _share(values, FORMATTED) < 1 and not dates(values)


def ids(values: Values) -> bool:
    """Whether nothing speaks against a column's being a user or an item."""
    return any(values) and not any(test(values) for test in (dates, clocks, fractions, lists, parts))


def matrix(rows: Sequence[Values]) -> bool:
    """Whether the rows are a rating for each item, perhaps under a header and after an id.

    Such rows have one width and few values. So has a small table, but its first two columns seldom repeat as a pair.
    A wide row may have many values, if they are fractions or one of them fills the gaps.
    """
    body = list(filter(any, rows))[1:]
    cells = [cell for row in body for cell in row[1:]]
    if len(body) < 3 or len(set(map(len, body))) > 1 or len(body[0]) < 5 or not _ratings_or_gaps(cells):
        return False
    distinct = median(len(set(row[1:])) / len(row) for row in body)
    if len(body[0]) > 10 and (distinct < 0.8 or fractions(cells)):
        return True
    if len(set(cells)) > _MOST_LEVELS:
        return False
    if len({row[0] for row in body}) == len(body):
        return distinct <= 0.5
    return len({tuple(row[:2]) for row in body}) <= len(body) / 2


def plain_name(label: object) -> str:
    """A column's name without case, punctuation, or a RecBole type such as `:token`."""
    return re.sub(r":(token|float).*|\(.*\)|\[.*\]|[^a-z0-9]", "", str(label)[:200].lower())


def has_usual_name(label: object, role: str) -> bool:
    return bool(re.fullmatch("|".join(USUAL_NAMES[role]), plain_name(label)))


def is_named_as_id(label: object) -> bool:
    return bool(re.fullmatch(r"(?!paid|valid)[a-z]{2,}id", plain_name(label)))


def counts_from_zero(labels: Collection[object]) -> bool:
    """Whether the labels are 0, 1, 2, ..., as pandas calls columns that have no names."""
    return all(str(label) == str(place) for place, label in enumerate(labels))


def untyped(label: str) -> str:
    return re.sub(r":(token|float)\w*$", "", label)


def is_header(row: Sequence[str], config: KeyValues) -> bool:
    """Whether a row names both a user column and an item column, or one of them and another id."""
    words = [x for x in row if x and not x.isdecimal()]
    named = [
        {x for x in words if has_usual_name(x, role) or config[f"data.{role}_column"] in (x, untyped(x))}
        for role in IDS
    ]
    return all(named) or (any(named) and any(map(is_named_as_id, set(words).difference(*named))))


def has_header(rows: Sequence[Sequence[str]], config: KeyValues) -> bool:
    return any(is_header(row, config) for row in list(filter(any, rows))[:_HEADER_WITHIN])


def reads_ratings(config: KeyValues) -> bool:
    return "data.min_rating" in config or config["data.feedback"] == "ratings"
