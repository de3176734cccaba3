"""What a column's name says of its role."""

import re
from collections.abc import Sequence

from fedjax_rec.key import KeyValues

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


def plain_name(label: object) -> str:
    """A column's name without case, punctuation, or a RecBole type such as `:token`."""
    return re.sub(r":(token|float).*|\(.*\)|\[.*\]|[^a-z0-9]", "", str(label)[:200].lower())


def has_usual_name(label: object, role: str) -> bool:
    return bool(re.fullmatch("|".join(USUAL_NAMES[role]), plain_name(label)))


def is_named_as_id(label: object) -> bool:
    return bool(re.fullmatch(r"(?!paid|valid)[a-z]{2,}id", plain_name(label)))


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
