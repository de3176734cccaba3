"""From a column to numbers or to categories. Scales and categories come from the training rows alone."""

import re

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError

from ..readers import values

_FARTHEST = 10  # deviations. An outlier further from the training rows would make a step overflow
_GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?")
_ID = re.compile(r"(^|[^A-Za-z])(id|Id|ID)$|[a-z](Id|ID)$")


def as_text(column: pd.Series) -> pd.Series:
    """Stripped text, with every gap as the empty string."""
    text = column.astype(str).fillna("").str.strip()
    return text.mask(text.str.lower().isin(_GAPS), "")


def names_an_id(name: str) -> bool:
    """Such a column holds categories, even if they are written as numbers."""
    return _ID.search(name) is not None


def as_numbers(column: pd.Series, where: str, cure: str) -> np.ndarray | None:
    """The column's numbers with NaN for gaps, or None if it holds categories. `cure` says how to declare those."""
    text = as_text(column)
    filled = (text != "").to_numpy()
    if isinstance(column.dtype, pd.CategoricalDtype) or not filled.any():
        return None
    found = np.full(len(text), np.nan)
    found[filled] = values.readings(text[filled].rename(repr(column.name)).rename_axis(where))
    odd = filled & ~np.isfinite(found)
    if odd.sum() > filled.sum() / 2:
        return None
    if odd.any():
        raise InputError(
            f"{where} {text.index[odd.argmax()]}: {column.name!r} is {text.iloc[odd.argmax()][:80]!r}, in a column of "
            f"numbers. Mend it, or {cure}."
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
