"""Tables whose fields have names and types: JSON, Parquet and DataFrames."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from fedjax_rec.errors import InputError

from .table import Columns, Table
from .text import SAMPLE, File, Text, check_limit, opened, reading
from .values import refuse_first

_DECODE = json.JSONDecoder(parse_int=str, parse_float=str).decode  # an id that is a number keeps its digits
_AS_STORED = {"ignore_metadata": True, "integer_object_nulls": True}


def read_json(text: Text, is_array: bool) -> Table:
    """An array of records, or a record on each line."""
    unit = "record" if is_array else "line"
    if is_array:
        check_limit(text.name, "characters in a JSON array", text.characters)
        with reading(text.name, " as a JSON array"):
            array = _DECODE("".join(text.blocks()))

    def records() -> Iterator[dict[str, Any]]:
        for number, record in enumerate(array if is_array else map(_line, text.lines()), 1):
            if not isinstance(record, dict):
                raise InputError(f"{text.name}, {unit} {number}: not a JSON object, as each {unit} must be.")
            yield record

    def read(columns: Columns) -> pd.DataFrame:
        keys = sample.columns[list(columns.values())].tolist()
        frame = pd.DataFrame((list(map(x.get, keys)) for x in records()), columns=keys, dtype=object)
        return _numbered(frame, columns, f"{text.name}, {unit}")

    sample = pd.DataFrame(list(islice(filter(None, records()), SAMPLE)), dtype=object)
    return Table(text.name, sample, read, ["JSON"])


def _line(line: str) -> Any:
    with suppress(ValueError, RecursionError):
        return _DECODE(line.strip() or "{}")


def read_parquet(file: File) -> Table:
    def read(columns: Columns) -> pd.DataFrame:
        names = sample.columns[list(columns.values())].tolist()
        with opened(file, " as Parquet") as stream:
            # As dictionaries, a long id that is stored once is also held once.
            frame = pq.ParquetFile(stream, read_dictionary=names).read(names).to_pandas(**_AS_STORED)[names]
        return _numbered(frame, columns, f"{file}, row")

    with opened(file, " as Parquet") as stream:
        source = parquet_file(file, stream)
        flat = [x.name for x in source.schema_arrow if not x.type.num_fields]
        rows = next(source.iter_batches(SAMPLE, columns=flat), source.schema_arrow.empty_table())
        sample = rows.to_pandas(**_AS_STORED).reindex(columns=source.schema_arrow.names)
    return Table(str(file), sample, read, ["Parquet"])


def parquet_file(file: File, stream: Any) -> pq.ParquetFile:
    """Once it is known to be within the limits."""
    source = pq.ParquetFile(stream)
    groups = map(source.metadata.row_group, range(source.num_row_groups))
    check_limit(file, "bytes when unpacked", sum(group.total_byte_size for group in groups))
    check_limit(file, "rows", source.metadata.num_rows)
    return source


def read_frame(frame: pd.DataFrame, name: str = "the DataFrame") -> Table:
    check_limit(name, "rows", len(frame))
    if any(label is not None and label not in frame for label in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    return Table(name, frame.head(SAMPLE), lambda x: _numbered(frame.iloc[:, list(x.values())], x, f"{name}, row"))


def _numbered(frame: pd.DataFrame, columns: Columns, where: str) -> pd.DataFrame:
    """The wanted `columns` under their names, with rows from 1. Each cell must be a single value."""
    frame = frame.set_axis(list(columns), axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1, name=where))
    for _, column in frame.items():
        if column.dtype == object:
            refuse_first(column, ~column.map(_is_single).to_numpy(bool), "which is neither text nor a number.")
    return frame


def _is_single(cell: object) -> bool:
    """Half of a surrogate pair, which JSON can write, is no text."""
    return cell == cell.encode(errors="replace").decode() if isinstance(cell, str) else pd.api.types.is_scalar(cell)
