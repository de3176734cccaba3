"""A line a user: the user's id or the number of their items, and then the items."""

import re
import sys
from collections.abc import Iterator
from itertools import accumulate, islice
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from ..notes import CHECK, Note
from .records import read_frame
from .table import Grid, Table
from .text import SAMPLE, check_limit
from .values import readings

_WIDEST_TABLE = 5  # an index, the user, the item, the rating and the time


def _lines(grid: Grid) -> Iterator[list[str]]:
    """The words of each line that has any, below a title of words above lines of numbers."""
    first = list(islice(grid.words(), SAMPLE))
    above = max((i + 1 for i, words in enumerate(first) if not all(map(str.isdecimal, words))), default=0)
    is_title = above < len(first) / 4 and not any(words[0][0].isdigit() for words in first[:above] if words)
    return filter(None, islice(grid.words(), above if is_title else 0, None))


def _counts_its_items(words: list[str]) -> bool:
    return words[:1] == [str(len(words) - 1)]


def looks_like_lists(grid: Grid) -> bool:
    """Whether most lines have three words or more, and the first word counts the others or else never repeats."""
    rows = grid.filled().values()
    first = list(islice(_lines(grid), SAMPLE))
    widths = list(map(len, first))
    ragged = len(set(widths)) > 1
    separated = re.search(r"[,;|]|::", " ".join(map(" ".join, first)))
    if separated or np.median(widths) < 3 or not (ragged or widths[0] > _WIDEST_TABLE):
        return False
    if ragged and all(map(_counts_its_items, first)):
        return True
    if min(map(len, rows)) > 2 and any(" " in field for row in rows for field in row):
        return False  # a table with spaces in its fields
    seen: dict[str, int] = {}
    return all(seen.setdefault(words[0], line) == line for line, words in enumerate(_lines(grid)))


def read_lists(grid: Grid, config: KeyValues) -> Table:
    if config["data.feedback"] == "ratings":
        raise InputError(f"data.feedback=ratings needs a column of ratings, and {grid.name} has a line a user.")
    if config["data.separator"]:
        raise InputError(f"data.separator does not apply to {grid.name}, which has a line a user.")
    for total in accumulate(map(len, grid.words())):
        check_limit(grid.name, "rows", total)
    lines = [list(map(sys.intern, words)) for words in _lines(grid)]
    users: list[Any] = [words[0] for words in lines]
    notes = []
    if repeats := len(users) - len(set(users)):
        if all(map(_counts_its_items, lines)):
            users = list(range(len(users)))
            notes.append("each line starts with its number of items, and the users are the lines, counted from 0")
        else:
            notes.append(Note(f"{repeats:,} lines start with the id of an earlier line, and are joined to it", CHECK))
    counted = [_counts_its_items(words[1:]) for words in lines]
    first = 1
    if len(lines) > 4 and all(counted[:SAMPLE]):
        if not all(counted):
            raise InputError(f"In {grid.name}, only some lines give the number of their items after the user.")
        first = 2
        notes.append("left out each line's second word, which is its number of items")

    items = pd.Series([words[first:] for words in lines], dtype=object).explode().dropna().astype(str)
    if len(items) and items.str.fullmatch(r"\d+:\d+(\.\d+)?").all():
        pairs = items.str.partition(":")
        items = pairs[0][pairs[2].astype(float) > 0]
        notes.append("each word is item:value, and every value but 0 is an interaction")
    frame = pd.DataFrame({"user": pd.Categorical(users)[items.index], "item": items.array})

    # Lines sorted by id, as numbers or as text, say nothing about time.
    within = np.diff(items.index) == 0
    if any((np.diff(key)[within] >= 0).all() for key in (readings(items), items.factorize(sort=True)[0])):
        notes.insert(0, "a line a user, sorted by item: no order in time")
    else:
        notes.insert(0, "a line a user, with the items in time order")
        frame["time"] = frame.index
    return read_frame(frame, grid.name)._replace(notes=notes, one_clock=False)
