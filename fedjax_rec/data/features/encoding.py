"""From a column to numbers or to categories. Scales and categories come from the training rows alone."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedjax_rec.errors import InputError

from ..readers import values

_FARTHEST = 10  # deviations. An outlier further from the training rows would make a step overflow
_GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?")
_ID = re.compile(r"(^|[^A-Za-z])(id|Id|ID)$|[a-z](Id|ID)$")


class Cells:
    """A column, whose different values are each looked at once. `marks` are those of `data.missing`."""

    def __init__(self, column: pd.Series, marks: Sequence[str] = ()) -> None:
        self.column = column
        self.name = str(column.name)
        self.marks = marks

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, list[str]]:
        codes, words = values.distinct(self.column)
        if self.column.dtype.kind == "f":  # beside a gap, pandas turns whole numbers into floats
            words = [x.removesuffix(".0") for x in words]
        gaps = values.marked_missing(words, self.marks) if self.marks else [False] * len(words)
        return codes, ["" if gap or x == "\\N" else x for x, gap in zip(words, gaps, strict=True)]

    @property
    def codes(self) -> np.ndarray:
        """`[rows]`, places in `words` and `text`."""
        return self._distinct[0]

    @property
    def words(self) -> list[str]:
        """A gap is the empty text. A word such as none stays, since it may be a category."""
        return self._distinct[1]

    @cached_property
    def text(self) -> list[str]:
        """As `words`, with the usual words for a gap as gaps too."""
        return ["" if x.lower() in _GAPS else x for x in self.words]

    @cached_property
    def filled(self) -> list[str]:
        return list(filter(None, self.text))

    @cached_property
    def letters(self) -> set[str]:
        """All that its values have. One look here saves a search of each value for what none has."""
        return set("".join(self.filled))

    def share(self, marked: ArrayLike) -> float:
        """Of the rows that are no gap, those whose value is `marked`."""
        counts = np.bincount(self.codes, minlength=len(self.text)) * np.array(list(map(bool, self.text)), int)
        return counts[np.asarray(marked, bool)].sum() / max(counts.sum(), 1)

    def refuse(self, marked: ArrayLike, reason: str) -> None:
        """Raise `InputError` at the first row whose value is `marked`."""
        if np.any(marked):
            values.refuse_first(self.column.rename(f"column {self.name!r}"), np.asarray(marked)[self.codes], reason)


def names_an_id(name: str) -> bool:
    """Such a column holds categories, even if they are written as numbers."""
    return _ID.search(name) is not None


def as_numbers(
    cells: Cells, text: Sequence[str], cure: Callable[[list[str]], str], of_a_comma: str = ""
) -> np.ndarray | None:
    """The number of each of the column's different values, written as in `text`, with NaN for a gap.

    It is None if most are no numbers. `cure` advises on a few words that are none, and `of_a_comma` on a 1,234.
    """
    if not any(map(values.ANY_STYLE.fullmatch, text)):
        return None
    filled = np.array(list(map(bool, text)), bool)
    found = np.full(len(text), np.nan)
    doubtful = np.zeros(len(text), bool)
    found[filled], doubtful[filled] = values.in_best_style(list(filter(None, text)))
    odd = filled & ~np.isfinite(found)
    if odd.any() and cells.share(odd) > 0.5:
        return None
    cells.refuse(doubtful, f"whose comma may mark decimals or thousands. {of_a_comma}".strip())
    if odd.any():
        row = odd[cells.codes].argmax()
        raise InputError(
            f"{cells.column.index.name} {cells.column.index[row]}: {cells.name!r} is "
            f"{cells.text[cells.codes[row]][:80]!r}, in a column of numbers. "
            f"Mend it, or {cure(list(compress(cells.text, odd)))}."
        )
    return found


def standardised(numbers: np.ndarray, training: np.ndarray) -> np.ndarray:
    """`[rows]` or `[rows, length]`, centred, and over one deviation. A gap becomes 0."""
    rows = numbers.reshape(len(numbers), -1).astype(float)
    seen = rows[training & ~np.isnan(rows).any(axis=1)]
    if not len(seen):
        return np.zeros(numbers.shape)
    # Measured from a training row, a constant is exactly 0. In units of the widest spread, no square overflows.
    unit = np.abs(seen - seen[0]).max() or 1
    rows, seen = (rows - seen[0]) / unit, (seen - seen[0]) / unit
    scaled = (rows - seen.mean(axis=0)) / (np.sqrt(seen.var(axis=0).mean()) or 1)
    return np.nan_to_num(scaled).clip(-_FARTHEST, _FARTHEST).reshape(numbers.shape)
