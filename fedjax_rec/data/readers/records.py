"""Tables whose fields have names and types: JSON Lines, Parquet and DataFrames."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedjax_rec.errors import InputError

from .limits import check_limit
from .table import Table, by_role
from .text import File, Text, reading

_SAMPLE = 200
_ROWS_AT_ONCE = 2**20
_DECODE = json.JSONDecoder(parse_int=str, parse_float=str).decode  # an id that is a number keeps its digits


def read_json_lines(text: Text) -> Table:
    def records(first: int, lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(lines, first):
            if line.strip():
                try:
                    record = _DECODE(line)
                except (ValueError, RecursionError):
                    record = None
                if not isinstance(record, dict):
                    raise InputError(f"{text.name}, line {number}: not a JSON object. JSON Lines has one on each line.")
                yield number, record

    def cell(record: dict[str, Any], key: str, number: int) -> str:
        value = record.get(key)
        value = str(value) if isinstance(value, bool) else value
        if value is not None and not (isinstance(value, str) and value == value.encode(errors="replace").decode()):
            raise InputError(f"{text.name}, line {number}: {key!r} is neither text nor a number.")
        return value or ""

    def chunks(columns: Mapping[str, int]) -> Iterator[pd.DataFrame]:
        keys = [names[i] for i in columns.values()]
        for first, block in text.blocks():
            rows = {n: [cell(record, key, n) for key in keys] for n, record in records(first, block.split("\n"))}
            yield pd.DataFrame(list(rows.values()), list(rows), list(columns), dtype=object)

    first = [record for _, record in records(1, text.sample)]
    names = list(dict.fromkeys(itertools.chain.from_iterable(first)))
    rows = [[x if isinstance(x, str) else None for x in map(record.get, names)] for record in first]
    sample = pd.DataFrame(rows, columns=pd.Index(names, object), dtype=object)
    return Table(text.name, "line", sample, chunks, ["JSON Lines"])


def read_parquet(file: File) -> Table:
    def batches(names: list[str] | None) -> Iterator[pd.DataFrame]:
        try:
            with reading(file), file.open("rb") as stream:
                source = pq.ParquetFile(stream)
                check_limit(file, "rows", source.metadata.num_rows)
                if names is None:
                    yield _first_rows(source, file)
                    return
                groups = map(source.metadata.row_group, range(source.num_row_groups))
                stored = [group.column(i) for group in groups for i in range(group.num_columns)]
                unpacked = sum(part.total_uncompressed_size for part in stored if part.path_in_schema in names)
                check_limit(file, "bytes when unpacked", unpacked)
                # As dictionaries, a long id that is stored once is also held once.
                for batch in pq.ParquetFile(stream, read_dictionary=names).iter_batches(_ROWS_AT_ONCE, columns=names):
                    yield batch.to_pandas(ignore_metadata=True, integer_object_nulls=True)[names]
        except (pa.ArrowException, UnicodeError) as error:
            raise InputError(f"Cannot read {file} as Parquet: {error}") from error

    def chunks(columns: Mapping[str, int]) -> Iterator[pd.DataFrame]:
        first = 1
        for frame in batches([sample.columns[i] for i in columns.values()]):
            frame.index = pd.RangeIndex(first, first := first + len(frame))
            yield _by_role(frame, dict(zip(columns, itertools.count())), str(file))

    [sample] = batches(None)
    return Table(str(file), "row", sample, chunks, ["Parquet"])


def _first_rows(source: pq.ParquetFile, file: File) -> pd.DataFrame:
    """With a column of lists or records left empty."""
    schema = source.schema_arrow
    if source.num_row_groups:
        check_limit(file, "bytes when unpacked", source.metadata.row_group(0).total_byte_size)
    flat = [x.name for x in schema if not pa.types.is_nested(x.type) and schema.names.count(x.name) == 1]
    batch = next(source.iter_batches(_SAMPLE, columns=flat), None)
    rows = pd.DataFrame() if batch is None else batch.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    return rows.reindex(columns=schema.names)


def read_frame(frame: pd.DataFrame, name: str = "the DataFrame") -> Table:
    check_limit(name, "rows", len(frame))
    if any(label is not None and label not in frame for label in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    return Table(name, "row", frame.head(_SAMPLE), lambda columns: [_by_role(frame, columns, name)])


def _by_role(frame: pd.DataFrame, columns: Mapping[str, int], name: str) -> pd.DataFrame:
    for role, i in columns.items():
        column = frame.iloc[:, i]
        if column.dtype == object and not column.map(pd.api.types.is_scalar).all():
            raise InputError(f"The {role} column of {name} holds lists or records. A row must be one interaction.")
    return by_role(frame, columns)
