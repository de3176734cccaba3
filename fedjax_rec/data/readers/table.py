"""What the readers give. A frame that they read has an index with a name such as "ratings.csv, line"."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from fedjax_rec.errors import InputError, nearest

Columns = Mapping[Any, int]  # the place of each column that is wanted, by the name that it is to have


class Grid(NamedTuple):
    """Cells of text, whose header is yet to be found."""

    name: str
    note: str
    rows: list[list[str]]  # the first ones
    read: Callable[[int, int, Columns], pd.DataFrame]  # below so many rows, of rows that have so many cells
    words: Callable[[], Iterable[list[str]]]  # of each row
    decimal_comma: bool = False  # whether its separator is that of countries which write one

    def filled(self) -> dict[int, list[str]]:
        """Of the first rows, those that have a value, by their places."""
        if rows := {i: row for i, row in enumerate(self.rows) if any(row)}:
            return rows
        raise InputError(f"{self.name} is empty, or has no values in its first rows.")


class Table(NamedTuple):
    name: str
    sample: pd.DataFrame  # the first rows. Its columns are the header's names, or else 0, 1, ...
    read: Callable[[Columns], pd.DataFrame]
    notes: Collection[str] = ()
    indexed: bool = False  # whether its header marks the first column as an index
    one_clock: bool = True  # whether the times of different users can be compared
    has_gaps: bool = False  # whether `data.missing` names values of a matrix, and so no ids


def chosen(file: object, kind: str, name: str, names: Collection[str]) -> str:
    """Of a file's sheets or matrices, the one that `data.file` names, or else the only one."""
    if name and name not in names:
        raise InputError(f"{file} has no {kind} {name!r}. {nearest(name, names)}")
    if not names:
        raise InputError(f"{file} is empty: it has no {kind} with values.")
    if not name and len(names) > 1:
        raise InputError(f"{file} has more than one {kind}: {', '.join(names)}. Name one with data.file.")
    return name or next(iter(names))
