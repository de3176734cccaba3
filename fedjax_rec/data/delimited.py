"""Delimited text as a table of strings, indexed by line number."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd

from fedjax_rec.data.columns import is_header, is_number
from fedjax_rec.errors import InputError

_SEPARATORS = ("::", "\t", ";", "|", ",", " ")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_ONE_CHARACTER = "\x1f"
_SAMPLE_LINES = 200


def read_table(text: str, name: str, config: Mapping[str, Any]) -> tuple[pd.DataFrame, list[str]]:
    """The table, whose columns are the header's names or else 0, 1, ..., and notes on how it was read."""
    lines = text[: 2**20].split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    given = config["data.separator"]
    separator = _SEPARATOR_NAMES.get(given, given) or _find_separator(lines, name)
    rows = [_fields(line, separator) for line in lines]
    header = next((i for i, row in enumerate(rows) if is_header(row, config)), None)
    filled = [i for i, row in enumerate(rows) if any(row)]
    if not filled:
        raise InputError(f"{name} has no values in its first {_SAMPLE_LINES} lines.")
    if header is None and _is_label_row(rows[filled[0]], [rows[i] for i in filled[1:]]):
        header = filled[0]
    notes = [f"separator {separator!r}, " + ("no header" if header is None else f"header on line {header + 1}")]
    if header is not None and header > filled[0]:
        notes.append(f"skipped the text above line {header + 1}")

    skip = filled[0] if header is None else header + 1
    width = len(rows[filled[0] if header is None else header])
    if len(separator) > 1:
        text, separator = text.replace(separator, _ONE_CHARACTER), _ONE_CHARACTER
    try:
        table = pd.read_csv(
            # A first row of the right width makes pandas refuse longer rows, not take them for an index.
            io.BytesIO((separator.join("x" * width) + "\n" + "".join(text.split("\n", skip)[skip:])).encode()),
            sep=r"\s+" if separator == " " else separator,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).iloc[1:]
    except pd.errors.ParserError as error:
        if found := re.search(r"in line (\d+), saw (\d+)", str(error)):
            raise InputError(
                f"{name}, line {int(found[1]) + skip - 1}: {found[2]} fields, where the first row has {width}."
            ) from error
        raise InputError(f"{name} has a quotation mark that is never closed.") from error
    table.index += skip
    if header is not None:
        table.columns = rows[header]
    return table, notes


def _fields(line: str, separator: str) -> list[str]:
    line = line[: csv.field_size_limit()].strip(" ")
    if len(separator) > 1:
        line, separator = line.replace(separator, _ONE_CHARACTER), _ONE_CHARACTER
    return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _find_separator(lines: list[str], name: str) -> str:
    """The first separator that cuts most lines into the same number of fields, two or more."""
    lines = [line for line in lines if line.strip()]
    for separator in _SEPARATORS:
        widths = Counter(len(_fields(line, separator)) for line in lines)
        if any(width > 1 and count > len(lines) / 2 for width, count in widths.items()):
            return separator
    raise InputError(
        f"{name} does not look like a table: no tab, comma, semicolon, bar, space or '::' cuts its lines "
        "into the same number of columns. Set data.separator, or data.layout=lists for a line a user."
    )


def _is_label_row(first: list[str], rest: list[list[str]]) -> bool:
    """Whether `first` has only words, one of them above a column of numbers."""
    return not any(map(is_number, first)) and any(all(map(is_number, column)) for column in zip(*rest, strict=False))
