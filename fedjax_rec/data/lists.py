"""Text with a line a user: the user's id, and then their items, between spaces."""

import re

import numpy as np
import pandas as pd

from fedjax_rec.data.split import Log
from fedjax_rec.errors import InputError

_SAMPLE = 2**16


def looks_like_lists(text: str) -> bool:
    """Whether no first word repeats, as it must in a table, and most lines have three words or more."""

    def distinct_first_words(text: str) -> bool:
        words = re.findall(r"^[ \t]*(\S+)", text, re.MULTILINE)
        return len(set(words)) == len(words)

    sample = text[:_SAMPLE]
    widths = [len(words) for words in map(str.split, sample.split("\n")) if words]
    if re.search(r"[,;|]|::", sample) or not widths or np.median(widths) < 3:
        return False
    return distinct_first_words(sample.rpartition("\n")[0]) and distinct_first_words(text)


def read_lists(text: str, name: str) -> Log:
    lines = [words for words in map(str.split, text.split("\n")) if words]
    sizes = np.array([len(words) - 1 for words in lines])
    if not sizes.any():
        raise InputError(f"{name} has users but no items.")
    users = pd.Categorical(np.array([words[0] for words in lines], object))
    items = pd.Categorical(np.array([item for words in lines for item in words[1:]], object))
    line = np.repeat(np.arange(len(lines)), sizes)

    # Lines sorted by id, as numbers or as text, say nothing about time.
    as_numbers = pd.to_numeric(items.categories, errors="coerce").to_numpy(float)[items.codes]
    within = np.diff(line) == 0
    if any((np.diff(key)[within] >= 0).all() for key in (as_numbers, items.codes.astype(np.int64))):
        return Log(users[line], items, notes=("a line a user, sorted by item: no order in time",))
    return Log(users[line], items, np.arange(len(line)), ("a line a user, with the items in time order",))
