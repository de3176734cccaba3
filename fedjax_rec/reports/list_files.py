"""Lists of items as files, whose ids join back to the input. The file's ending chooses the format."""

import json
import re
from pathlib import Path
from typing import BinaryIO

import pandas as pd

from fedjax_rec.errors import InputError

from .tables import needs_guard, to_csv

_EXACT = (".parquet", ".jsonl", ".xlsx")  # the formats that hold every id as it is
_SHEET_ROWS = 2**20
_CELL_LENGTH = 2**15 - 1
# XML has no place for the first, reads a carriage return as a line feed, and Excel reads the last as an escape.
_NOT_IN_A_CELL = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_x[0-9A-Fa-f]{4}_")


def write_lists(lists: pd.DataFrame, name: str, file: BinaryIO) -> None:
    match Path(name).suffix.lower():
        case ".parquet":
            lists.to_parquet(file, index=False)
        case ".jsonl":
            for row in lists.itertuples(index=False):
                file.write(json.dumps(row._asdict()).encode() + b"\n")
        case ".xlsx":
            _write_xlsx(lists, file)
        case _:
            file.write(to_csv(lists).encode(errors="backslashreplace"))


def guard_note(lists: pd.DataFrame, name: str) -> str | None:
    """What to tell the user if that file does not hold every id as it is."""
    if Path(name).suffix.lower() in _EXACT or not (count := sum(map(needs_guard, _ids(lists)))):
        return None
    return (
        f"{count:,} of the ids could run as formulas, and have one more apostrophe in front. "
        "For a spreadsheet, name an .xlsx file. That, .parquet and .jsonl hold every id exactly."
    )


def _ids(lists: pd.DataFrame) -> list[str]:
    return [text for role in ("user", "item") if role in lists for text in lists[role].unique()]


def _write_xlsx(lists: pd.DataFrame, file: BinaryIO) -> None:
    from openpyxl import Workbook  # slow to import
    from openpyxl.cell import WriteOnlyCell

    if len(lists) >= _SHEET_ROWS:
        raise InputError(
            f"A sheet holds {_SHEET_ROWS - 1:,} rows, and the lists have {len(lists):,}. Name a .parquet file."
        )
    if unfit := [text for text in _ids(lists) if len(text) > _CELL_LENGTH or _NOT_IN_A_CELL.search(text)]:
        raise InputError(f"A sheet cannot hold the id {unfit[0][:80]!r} exactly. Name a .parquet or .jsonl file.")
    book = Workbook(write_only=True)
    sheet = book.create_sheet("lists")

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, value)
        text.data_type = "s"  # or openpyxl would store =1+1 as a formula
        return text

    for row in (lists.columns, *lists.itertuples(index=False)):
        sheet.append([cell(value) for value in row])
    book.save(file)
