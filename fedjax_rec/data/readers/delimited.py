"""Delimited text as a grid."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow

from fedjax_rec.errors import InputError

from .limits import LONGEST_LINE
from .table import Columns, Grid
from .text import Text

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
