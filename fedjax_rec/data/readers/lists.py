"""Text with a line a user: the user's id or the number of their items, and then the items, between spaces."""

import re

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError

from ..split import CHECK, Log
from .frames import Ids, joined
from .limits import check_limit
from .text import Text

_WIDEST_TABLE = 5  # an index, the user, the item, the rating and the time


def _title_lines(sample: list[str]) -> int:
    """The number of lines of words above lines of numbers."""
    numeric = [re.fullmatch(r"[\d\s]*", line) is not None for line in sample]
    above = max((i + 1 for i, is_numeric in enumerate(numeric) if not is_numeric), default=0)
    words_only = not any(line.lstrip()[:1].isdigit() for line in sample[:above])
    return above if words_only and above < len(sample) / 4 else 0


def looks_like_lists(text: Text) -> bool:
    """Whether most lines have three words or more, and the first word counts the others or else never repeats."""
    lines = [line for line in text.sample[_title_lines(text.sample) :] if line.strip()]
    widths = [len(line.split()) for line in lines]
    if not lines or any(re.search(r"[,;|]|::", line) for line in lines) or np.median(widths) < 3:
        return False
    if len(set(widths)) == 1 and widths[-1] <= _WIDEST_TABLE:
        return False
    if all(_counts_its_items(line.split()) for line in lines) and len(set(widths)) > 1:
        return True
    fields = [line.strip().split("\t") for line in lines]
    if min(map(len, fields)) > 2 and any(" " in field.strip() for row in fields for field in row):
        return False  # a table with spaces in its fields
    seen: set[str] = set()
    for _, block in text.blocks():
        for found in re.finditer(r"^[ \t]*(\S+)", block, re.MULTILINE):
            if found[1] in seen:
                return False
            seen.add(found[1])
    return True


def _counts_its_items(words: list[str]) -> bool:
    return words[:1] == [str(len(words) - 1)]


def read_lists(text: Text) -> Log:
    check_limit(text.name, "rows", sum(block.count(" ") + block.count("\t") for _, block in text.blocks()))
    skip = _title_lines(text.sample)
    users = []
    items = []
    counts = []
    counted = True
    first = [words for words in map(str.split, text.sample[skip:]) if words]
    after_id = len(first) > 4 and all(_counts_its_items(words[1:]) for words in first)
    for line, block in text.blocks():
        lines = [words for words in map(str.split, block.split("\n")[skip if line == 1 else 0 :]) if words]
        counted = counted and all(map(_counts_its_items, lines))
        if after_id:
            if not all(_counts_its_items(words[1:]) for words in lines):
                raise InputError(f"In {text.name}, only some lines give the number of their items after the user.")
            lines = [[words[0], *words[2:]] for words in lines]
        counts += [len(words) - 1 for words in lines]
        users.append(pd.Categorical(np.array([words[0] for words in lines], object)))
        items.append(pd.Categorical(np.array([item for words in lines for item in words[1:]], object)))
    if not any(counts):
        raise InputError(f"{text.name} has users but no items.")
    line_of = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    item = joined(items)
    owners = joined(users)
    notes = [f"skipped the text above line {skip + 1}"] if skip else []
    repeats = len(owners) - len(owners.categories)
    if counted and repeats:
        owners = pd.Categorical(np.arange(len(owners)).astype(str))
        notes.append("each line starts with its number of items, and the users are the lines, counted from 0")
    elif repeats:
        notes.append(f"{CHECK}{repeats:,} lines start with the id of an earlier line, and are joined to it")
    if after_id:
        notes.append("left out each line's second word, which is its number of items")
    if item.categories.str.fullmatch(r"\d+:\d+(\.\d+)?").all():
        pairs = item.categories.str.partition(":")
        nonzero = (pairs.get_level_values(2).astype(float) > 0)[item.codes]
        line_of = line_of[nonzero]
        item = joined([Ids(item.codes[nonzero], pairs.get_level_values(0))]).remove_unused_categories()
        notes.append("each word is item:value, and every value but 0 is an interaction")
    user = owners[line_of]

    # Lines sorted by id, as numbers or as text, say nothing about time.
    within = np.diff(line_of) == 0
    as_numbers = pd.to_numeric(item.categories, errors="coerce").to_numpy(float)
    for key in (as_numbers, item.categories.argsort().argsort()):
        if (np.diff(key[item.codes])[within] >= 0).all():
            return Log(user, item, notes=("a line a user, sorted by item: no order in time", *notes))
    return Log(
        user, item, np.arange(len(line_of)), ("a line a user, with the items in time order", *notes), one_clock=False
    )
