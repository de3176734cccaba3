"""A file of features as a DataFrame or a matrix. A frame's index counts the file's lines or rows."""

import json
import re
from collections.abc import Mapping
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_rec.errors import InputError

from ..readers.grids import Rows, delimited, read_sheet
from ..readers.matrices import sparse_matrix
from ..readers.records import parquet_file
from ..readers.table import Grid, table_at
from ..readers.text import File, Text, check_limit, opened, reading
from .ids import Evidence

MOST_COLUMNS = 10_000
_TEXT = (pa.string(), pa.large_string())
GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary", "Drama"),
    *("Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller", "War", "Western"),
)
# MovieLens's files have no header, and are known by their names. These are each file's separator and columns.
_MOVIELENS = {
    "u.data": ("\t", ("user_id", "item_id", "stars", "when")),
    "u.item": ("|", ("item_id", "title", "released", "video", "address", *GENRES)),
    "u.user": ("|", ("user_id", "age", "gender", "occupation", "zip")),
    "movies.dat": ("::", ("item_id", "title", "genres")),
    "users.dat": ("::", ("user_id", "gender", "age", "occupation", "zip")),
}


class Source(NamedTuple):
    """What a file holds, and what its format says of that."""

    contents: Any
    kinds: Mapping[str, str | None] = {}  # of some columns, by their names
    decimal_comma: bool = False


def read_file(file: File, evidence: Evidence, encoding: str) -> Source:
    """Choose a reader by the file's name, its ending, or its first lines."""
    if is_movielens(file):
        return Source(_movielens_features(file))
    match file.suffix.lower():
        case ".npy":
            with opened(file, " as a NumPy array") as stream:
                return Source(np.load(stream))
        case ".npz":
            return Source(sparse_matrix(file))
        case ".parquet" | ".pq":
            return _parquet(file)
        case ".xlsx":
            return _table(read_sheet(file, ""), evidence)
    text = Text(file, encoding)
    lines = [line for line in text.sample if line.strip()]
    if not lines:
        raise InputError(f"{file} is empty.")
    if re.match(r"\s*(\[\s*)?\{", "".join(lines[:3])):
        return Source(_json(text))

    def merit(rows: Rows) -> Any:
        """Failing any of the log's ids, a name for them shows the separator."""
        return evidence.of_rows(rows) or ((0, 0) if any(map(evidence.is_id_name, chain(*rows[:1]))) else ())

    return _table(delimited(text, merit), evidence)


def _table(grid: Grid, evidence: Evidence) -> Source:
    rows = grid.filled()
    header, first = evidence.header(rows)
    if first not in rows:
        raise InputError(f"{grid.name} does not look like a table, with a column of ids and others of features.")
    table = table_at(grid, first, header, rows[max(rows)], MOST_COLUMNS)
    names = [x if isinstance(x, str) else f"column {x + 1}" for x in table.sample.columns]
    check_limit(grid.name, "feature values", len(names) * sum(1 for _ in grid.words()))
    frame = table.read({i: i for i in range(len(names))}).set_axis(names, axis=1)
    return Source(frame, decimal_comma=grid.decimal_comma)


def _parquet(file: File) -> Source:
    with opened(file, " as Parquet") as stream:
        source = parquet_file(file, stream)
        facts = source.metadata
        chunks = (facts.row_group(i).column(j) for i in range(facts.num_row_groups) for j in range(facts.num_columns))
        check_limit(file, "feature values", sum(chunk.num_values for chunk in chunks))
        table = source.read()
        kinds = {name: _kind_of(table[name]) for name in table.column_names}
        return Source(table.to_pandas(integer_object_nulls=True), kinds)


def _kind_of(column: pa.ChunkedArray) -> str | None:
    """What a column's type says against the look of its values: 7 stored as text is no number."""
    if entries := getattr(column.type, "value_field", None):
        return "vector" if pa.types.is_floating(entries.type) else "list" if entries.type in _TEXT else None
    return "category" if column.type in _TEXT and pc.all(pc.utf8_is_decimal(column)).as_py() else None


def _json(text: Text) -> Any:
    """An object from ids to lists, values or records; an array of records; or a record on each line."""
    check_limit(text.name, "characters in a JSON array", text.characters)

    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            names = pd.Index([name for name, _ in pairs])
            raise InputError(f"{text.name} has {names[names.duplicated()][0]!r} twice. Give each id once.")
        return found

    decoder = json.JSONDecoder(parse_int=str, object_pairs_hook=distinct)  # an id that is a number keeps its digits
    with reading(text.name, " as JSON"):
        content = "".join(text.blocks()).strip()
        first, end = decoder.raw_decode(content)
        if end == len(content) and isinstance(first, dict):
            return first
        records = first if end == len(content) else [decoder.decode(x) for x in content.split("\n") if x.strip()]
        return pd.DataFrame(list(map(dict, records)), dtype=object)


def is_movielens(file: File) -> bool:
    """Whether a file has the name of a MovieLens file, and begins as that file does."""
    if file.name not in _MOVIELENS:
        return False
    separator, names = _MOVIELENS[file.name]
    first = next(filter(str.strip, Text(file, "latin-1").sample), "").split(separator)
    return len(first) == len(names) and first[0].strip().isdecimal()


def movielens_columns(file: File) -> pd.DataFrame:
    """All the columns of a MovieLens file, as text."""
    separator, names = _MOVIELENS[file.name]
    rows = {}
    for number, line in enumerate(Text(file, "latin-1").lines(), 1):
        if line.strip():
            rows[number] = row = [x.strip() for x in line.split(separator)]
            if len(row) != len(names):
                raise InputError(f"{file}, line {number}: {len(row)} columns, where MovieLens's has {len(names)}.")
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name=f"{file}, line"), names, dtype=str)


def _movielens_features(file: File) -> pd.DataFrame:
    """A film's year and genres, or a user's age, gender and occupation."""
    frame = movielens_columns(file)
    if "user_id" in frame:
        return frame[["user_id", "age", "gender", "occupation"]].astype({"occupation": "category"})
    if "released" in frame:
        genres = [list(compress(GENRES, row)) for row in frame[list(GENRES)].eq("1").to_numpy()]
        return frame[["item_id"]].assign(year=frame["released"].str[-4:], genres=genres)
    year = frame["title"].str.extract(r"\((\d{4})\)$")[0]
    return frame[["item_id"]].assign(year=year, genres=frame["genres"].str.split("|"))
