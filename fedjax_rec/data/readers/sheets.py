"""An Excel sheet as delimited text, so that its title, header and dates are read as those of a CSV file are."""

import zipfile

import pandas as pd

from fedjax_rec.errors import InputError, nearest

from .limits import check_archive, check_limit
from .matrices import parsing
from .text import File, InMemory, Text, reading


def read_sheet(file: File, name: str) -> Text:
    """`name` may be empty if only one sheet has cells."""
    with reading(file), file.open("rb") as stream, parsing(file, "an Excel workbook"):
        with zipfile.ZipFile(stream) as archive:
            check_archive(file, archive)
        with pd.ExcelFile(stream, "openpyxl") as book:
            sheets = {sheet.title: sheet for sheet in book.book.worksheets}
            for sheet in sheets.values():
                sheet.reset_dimensions()  # a file may misstate them
            filled = [title for title, sheet in sheets.items() if any(map(any, sheet.values))]
            if name and name not in sheets:
                raise InputError(f"{file} has no sheet {name!r}. {nearest(name, sheets)}")
            if not name and len(filled) != 1:
                advice = f"has the sheets {', '.join(filled)}. Name one with data.file" if filled else "is empty"
                raise InputError(f"{file} {advice}.")
            name = name or filled[0]
            width = 0
            for number, row in enumerate(sheets[name].rows, 1):  # pandas pads every row to the widest
                check_limit(file, "cells", number * (width := max(width, len(row))))
            frame = pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
    frame = frame.loc[:, (frame != "").any()]
    content = frame.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
    return Text(InMemory(f"{file}, sheet {name!r}", content.encode(errors="replace")), "utf-8")
