"""An Excel sheet as a grid, so that its title, header and dates are read as those of a CSV file are."""

import zipfile
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import pandas as pd

from .limits import check_limit, small_archive
from .table import Columns, Grid, chosen
from .text import BLOCK, SAMPLE, File, opened


def read_sheet(file: File, name: str) -> Grid:
    """`name` may be empty if only one sheet has cells."""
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
