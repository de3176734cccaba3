"""What every table reader gives: a sample to find the columns in, and then the rows in chunks."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class Table:
    """`chunks(columns)` takes each role's column position, and gives frames with those roles as their columns."""

    name: str
    unit: str  # what messages call an entry of a chunk's index: a line or a row
    sample: pd.DataFrame  # its columns are the header's names, or else 0, 1, ...
    chunks: Callable[[Mapping[str, int]], Iterable[pd.DataFrame]]
    notes: Collection[str] = ()
    indexed: bool = False  # whether its header marks the first column as an index


def is_blank(column: pd.Series) -> pd.Series:
    return column.isna() | (column.astype(str).str.strip() == "")


def by_role(frame: pd.DataFrame, columns: Mapping[str, int]) -> pd.DataFrame:
    """The columns that have a role, less the rows in which every column is empty."""
    first = frame.iloc[:, next(iter(columns.values()))]
    if first.dtype == "str":
        empty = is_blank(first).to_numpy(bool, copy=True)
    else:  # only its distinct values are turned into text
        values = pd.Series(first.unique())
        empty = first.isin(values[is_blank(values)]).to_numpy(bool, copy=True)
    for i in range(frame.shape[1] if empty.any() else 0):
        empty[empty] = is_blank(frame.iloc[empty, i]).to_numpy(bool)
    return frame.iloc[~empty if empty.any() else slice(None), list(columns.values())].set_axis(list(columns), axis=1)
