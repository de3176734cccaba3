"""What the readers give: a `Table`, or a `Grid` of cells in which `find_table` finds the header and the data.

A frame that a reader returns has an index with a name such as "ratings.csv, line", which error messages quote.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import KeyValues

from .looks import IDS, counts_from_zero, has_usual_name, is_header, is_named_as_id, is_number, is_time

Columns = Mapping[Any, int]  # the place of each column that is wanted, by the name that it is to have
_MOST_COLUMNS = 1000
Row = list[str]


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


def find_table(grid: Grid, config: KeyValues) -> Table:
    """Tell a grid's title, its header and its rows of data apart."""
    rows = grid.filled()
    header = next((i for i in rows if is_header(rows[i], config)), None)
    typical = _typical(list(rows.values()))
    if header is None:
        first = next((i for i in rows if not _is_title(rows[i], typical)), min(rows))
        header = first if _is_label_row(rows[first], [rows[i] for i in rows if i > first]) else None
    else:  # rows of data above it mean that files were joined, and it is then dropped as a repeat
        first = next(i for i in rows if i == header or (any(_kinds(typical)) and _kinds(rows[i]) == _kinds(typical)))
    return table_at(grid, first, header, typical, _MOST_COLUMNS)


def table_at(grid: Grid, first: int, header: int | None, typical: Row, most_columns: int) -> Table:
    """The table that begins in the row `first`, which may be its `header`. `typical` is a row of its data."""
    rows = grid.filled()
    start = first + (header == first)
    notes = [f"{grid.note}, " + ("no header" if header is None else f"header on line {header + 1}")]
    if first > min(rows):
        notes.append(f"skipped the text above line {first + 1}")

    top = rows[first if header is None else header]
    data = [rows[i] for i in rows if i >= start]
    width = next(i + 1 for i in reversed(range(len(top))) if any(any(row[i : i + 1]) for row in (top, *data)))
    if width > most_columns:
        raise InputError(
            f"{grid.name} has more than {most_columns:,} columns. In a log a row must be one interaction, or else set "
            "data.layout to matrix or lists."
        )
    cells = len(top) if len(typical) < width or any(typical[width:]) else len(typical)  # with any empty ones at the end
    numbered = header is not None and _counts_columns(top)
    names = range(width) if header is None or numbered else top[:width]
    sample = pd.DataFrame([(row + [""] * width)[:width] for row in data], columns=names, dtype=object)
    return Table(grid.name, sample, partial(grid.read, start, cells), notes, indexed=numbered and not top[0])


def _kinds(row: Row) -> tuple[bool | None, ...]:
    return tuple(is_number(field) if field else None for field in row)


def _typical(rows: list[Row]) -> Row:
    """Of the commonest kind. In a tie the later wins, since titles come first."""
    counts = Counter(map(_kinds, rows))
    return max(reversed(rows), key=lambda row: counts[_kinds(row)])


def _is_title(row: Row, typical: Row) -> bool:
    """Words that do not fill a row. A row that begins like the data is data, and if it is broken, an error."""
    filled = list(filter(None, row))
    if filled[0].startswith("#") and not typical[0].startswith("#") and len(row) != len(typical):
        return True
    full = (len(row), row.count("")) == (len(typical), typical.count(""))
    if full or is_number(filled[0]) or _counts_columns(row):
        return False
    return len(filled) == 1 or (bool(row[0]) and (is_number(typical[0]) or not any(map(is_number, row))))


def _counts_columns(row: Row) -> bool:
    """Whether a row is 0, 1, 2, ..., the header that pandas writes for unnamed columns."""
    numbers = list(filter(None, row))
    return len(numbers) > 1 and counts_from_zero(numbers)


def _is_value(field: str) -> bool:
    return is_number(field) or is_time(field)


def _is_label_row(first: Row, rest: list[Row]) -> bool:
    """Whether `first` has only words, which name ids or stand above numbers or times; or is pandas' numbers."""
    if _counts_columns(first):
        return not first[0] or any(map(is_time, rest[0] if rest else []))
    if any(map(_is_value, first)):
        return False
    columns = list(zip(*rest, strict=False))
    if any(all(map(_is_value, column)) for column in columns):
        return True
    # Above columns of text, only the names themselves show a header.
    names = {at: x for at, (x, column) in enumerate(zip(first, columns, strict=False)) if x not in column}
    moved = any(has_usual_name(names[at], role) for place, role in enumerate(IDS) for at in names if at != place)
    return moved or sum(map(is_named_as_id, names.values())) > 1
