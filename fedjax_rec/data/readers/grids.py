"""Delimited text and Excel sheets as grids of text, so that titles, headers and dates are read alike in both."""

import csv
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow

from fedjax_rec.errors import InputError

from .table import Columns, Grid, chosen
from .text import BLOCK, LONGEST_LINE, SAMPLE, File, Text, check_limit, opened, small_archive

Rows = list[list[str]]
_SEPARATORS = ("::", "\t", ";", "|", ",")  # and failing these, spaces
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_SPARE_SPACES = r'("[^"\r\n]*")|(?<![^ \r\n]) +| +(?![^\r\n])'  # outside quotation marks: at a line's ends, or repeated


def delimited(text: Text, evidence: Callable[[Rows], Any], given: str = "") -> Grid:
    """Unless it is `given`, the separator is the one whose first rows have the most `evidence`, such as a header.

    In a tie it is the first that cuts most lines into one number of fields.
    """
    if set(given) & set('"\r\n\0'):
        raise InputError(f"data.separator cannot be {given!r}.")
    rows = {x: _first_rows(text, x) for x in _SEPARATORS}
    merits = {x: (evidence(rows[x]), _is_regular(rows[x])) for x in rows}
    best = max(merits, key=merits.__getitem__)
    separator = _SEPARATOR_NAMES.get(given, given) or (best if any(merits[best]) else " ")
    return Grid(
        text.name,
        f"separator {separator!r}",
        rows.get(separator) or _first_rows(text, separator),
        partial(_parse, text, separator),
        lambda: map(str.split, text.lines()),
        decimal_comma=separator == ";",
    )


def _is_regular(rows: Rows) -> bool:
    widths = Counter(len(row) for row in rows if any(row))
    return any(width > 1 and count >= widths.total() / 2 for width, count in widths.items())


def _mark(separator: str) -> str:
    """The parser takes one ASCII character."""
    return separator if len(separator.encode()) == 1 else "\x1f"


def _plain(block: str, separator: str) -> str:
    """With one mark between fields, and no space between a mark and an opening quotation mark."""
    if separator == " ":
        return re.sub(_SPARE_SPACES, r"\1", block.replace("\t", " "))
    if '"' in block:
        block = re.sub(f'(?<={re.escape(separator)}) +(?="[^"])', "", block)
    return block.replace(separator, _mark(separator))


def _first_rows(text: Text, separator: str) -> Rows:
    rows = []
    with suppress(csv.Error):  # a huge field ends the sample
        for row in csv.reader((_plain(f"{x}\n", separator) for x in text.sample), delimiter=_mark(separator)):
            rows.append(list(map(str.strip, row)))
    return rows


def _parse(text: Text, separator: str, start: int, width: int, columns: Columns) -> pd.DataFrame:
    content = b"".join(_plain(block, separator).encode() for block in text.blocks(newline=""))
    quoted = b'"' in content
    skipped = []
    wrong = []

    def of_another_width(row: arrow.InvalidRow) -> str:
        if row.number > start and row.text.strip(f" \t{_mark(separator)}"):
            unit = "row" if quoted else "line"
            wrong.append(f"{unit} {row.number}: {row.actual_columns} fields, where the first row has {width}")
            return "error"
        skipped.append(row.number - 1)
        return "skip"

    types = {str(place): pa.large_string() for place in columns.values()}
    try:
        frame = arrow.read_csv(
            pa.py_buffer(content),
            arrow.ReadOptions(column_names=list(map(str, range(width))), block_size=LONGEST_LINE, use_threads=False),
            arrow.ParseOptions(
                delimiter=_mark(separator),
                newlines_in_values=quoted,
                ignore_empty_lines=False,
                invalid_row_handler=of_another_width,
            ),
            arrow.ConvertOptions(column_types=types, include_columns=list(types)),
        ).to_pandas()
    except pa.ArrowInvalid as error:
        raise InputError(f"{text.name}, {wrong[0] if wrong else error}.") from error

    rows = len(frame) + len(skipped)
    unit = "line" if rows == text.length else "row"  # a field may hold line breaks
    if unit == "row" and content.count(b'"') % 2:
        raise InputError(f"{text.name}, row {rows} or before: a quotation mark is never closed.")
    frame.index = pd.Index(np.delete(np.arange(1, rows + 1), skipped), name=f"{text.name}, {unit}")
    return frame.set_axis(list(columns), axis=1).loc[start + 1 :]


def read_sheet(file: File, name: str) -> Grid:
    """Read a sheet of an Excel workbook. `name` may be empty if only one sheet has cells."""
    import openpyxl  # slow to import

    with opened(file, " as an Excel workbook") as stream:
        _check_size(file, small_archive(file, stream))
        sheets = {x.title: x for x in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets}
        name = chosen(file, "sheet", name, [x for x in sheets if name or any(map(any, _rows(file, sheets[x])))])
        frame = pd.DataFrame(zip_longest(*_rows(file, sheets[name])), dtype=object).T.map(_text)
    name = f"{file}, sheet {name!r}"
    frame = frame.loc[:, frame.any()].set_axis(pd.RangeIndex(1, len(frame) + 1, name=f"{name}, row"))

    def read(start: int, width: int, columns: Columns) -> pd.DataFrame:
        return frame.iloc[start:, list(columns.values())].set_axis(list(columns), axis=1)

    rows = frame.head(SAMPLE).to_numpy().tolist()
    return Grid(name, "a sheet", rows, read, lambda: (list(filter(None, x)) for x in frame.values))


def _check_size(file: File, archive: zipfile.ZipFile) -> None:
    """Counting the cells takes a hundredth of the time of reading them."""
    cells = 0
    for member in map(archive.open, archive.infolist()):
        while block := member.read(BLOCK):
            cells += block.count(b"</c>")
            check_limit(file, "cells", cells)


def _rows(file: File, sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # a file may misstate them
    width = 0
    for number, row in enumerate(sheet.values, 1):
        width = max(width, len(row))
        check_limit(file, "rows in a sheet", number)
        check_limit(file, "cells", number * width)
        yield row


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).removesuffix(".0" if isinstance(cell, float) else "").strip(" \t")
