"""Delimited text as a table, indexed by line number."""

import csv
import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from .columns import DATE_PARTS
from .header import Shape, find_shape
from .table import Table, by_role
from .text import BLOCK, Text

_MOST_COLUMNS = 1000
_NUMERIC_ROLES = ("time", "rating", *DATE_PARTS)  # pandas may type these; all others stay text


def read_delimited(text: Text, config: KeyValues) -> Table:
    shape = find_shape(text.sample, text.name, config)
    if shape.room > _MOST_COLUMNS:
        raise InputError(
            f"{text.name} has more than {_MOST_COLUMNS:,} columns. A row must be one interaction, or else set "
            "data.layout to matrix or lists."
        )
    sample = pd.DataFrame(shape.rows, columns=shape.names or range(shape.width), dtype=object)
    return Table(text.name, "line", sample, partial(_chunks, text, shape), shape.notes, shape.indexed)


def _chunks(text: Text, shape: Shape, columns: Mapping[str, int]) -> Iterator[pd.DataFrame]:
    ids = {i: str for role, i in columns.items() if role not in _NUMERIC_ROLES}
    held: tuple[int, str] | None = None  # a block that ends inside quotation marks
    for line, block in text.blocks():
        if line == 1:
            line = shape.start + 1
            block = "".join(block.split("\n", shape.start)[shape.start :])
        block = shape.dialect.prepared(block)
        line, block = (held[0], held[1] + block) if held else (line, block)
        try:
            frame = _parse(block, shape, ids)
            held = None
        except pd.errors.ParserError as error:
            if "EOF inside string" not in str(error):
                _row_lines(block, line, shape, text.name)
                raise InputError(f"{text.name} is not a table from line {line} on: {str(error).strip()}") from error
            held = line, block
            if len(block) > 2 * BLOCK:
                break
            continue
        # pandas pads a short row, and does not count a line break between quotation marks.
        regular = len(frame) == block.count("\n") + (not block.endswith("\n"))
        if regular and not _has_gaps(frame, shape):
            frame.index = pd.RangeIndex(line, line + len(frame))
        else:
            frame.index = pd.Index(np.resize(_row_lines(block, line, shape, text.name), len(frame)))
        yield by_role(frame, columns)
    if held:
        line = held[0] + next((i for i, row in enumerate(held[1].split("\n")) if row.count('"') % 2), 0)
        raise InputError(f"{text.name}, line {line}: a quotation mark is never closed.")


def _parse(block: str, shape: Shape, types: Mapping[int, type]) -> pd.DataFrame:
    separator = shape.dialect.character
    # A first row of the right width makes the parsers refuse longer rows, not take them for an index.
    raw = (separator.join("0" * shape.room) + "\n" + block).encode()
    if separator != " " and b'"' not in raw:
        with suppress(pa.ArrowInvalid):  # a row of another width
            return _parse_plain(raw, separator, shape.room).iloc[1:]
    return pd.read_csv(
        io.BytesIO(raw),
        sep=r"\s+" if separator == " " else separator,
        header=None,
        dtype=types,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        low_memory=False,
    ).iloc[1:]


def _parse_plain(raw: bytes, separator: str, width: int) -> pd.DataFrame:
    """Rows of one width with no quotation marks, all as text. It makes no Python object for each, as pandas does."""
    names = list(map(str, range(width)))
    table = arrow_csv.read_csv(
        pa.BufferReader(raw),
        arrow_csv.ReadOptions(column_names=names, use_threads=False),
        arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    return table.to_pandas(use_threads=False).set_axis(range(width), axis=1)


def _has_gaps(frame: pd.DataFrame, shape: Shape) -> bool:
    """Whether some row ends before its last field, or goes on after it."""
    last, *beyond = (frame[i] for i in range(shape.width - 1, shape.room))
    return (last.dtype.kind not in "iuf" and (last == "").any()) or any((column != "").any() for column in beyond)


def _row_lines(block: str, first: int, shape: Shape, name: str) -> list[int]:
    """The line on which each row begins, by a slow parser that also refuses a row of the wrong width."""
    lines = block.removesuffix("\n").split("\n")
    if shape.dialect.character == " ":
        lines = [line.replace("\t", " ").strip(" ") for line in lines]
    reader = csv.reader(lines, delimiter=shape.dialect.character, skipinitialspace=True)
    starts = [first]
    try:
        for row in reader:
            fits = shape.width <= len(row) <= shape.room and not any(row[shape.width :])
            if not fits and (len(row) > shape.room or any(map(str.strip, row))):
                raise InputError(
                    f"{name}, line {starts[-1]}: {len(row)} field{'s' * (len(row) > 1)}, "
                    f"where the first row has {shape.width}."
                )
            starts.append(first + reader.line_num)
    except csv.Error as error:
        raise InputError(f"{name}, line {starts[-1]}: {error}.") from error
    return starts
