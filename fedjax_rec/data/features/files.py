"""A file of features as a DataFrame or a matrix. A frame's index counts the file's lines or rows."""

import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError

from ..readers.delimited import delimited
from ..readers.header import find_table
from ..readers.limits import check_limit
from ..readers.looks import is_number
from ..readers.matrices import sparse_matrix
from ..readers.names import has_usual_name, plain_name
from ..readers.records import parquet_file
from ..readers.sheets import read_sheet
from ..readers.table import Grid
from ..readers.text import File, Text, opened, reading

MOST_COLUMNS = 10_000
_SEPARATOR = r"::|[\t;,|]"
_HEADER_WITHIN = 10  # rows


def is_id_name(label: object, role: str) -> bool:
    return has_usual_name(label, role) or plain_name(label) == "id"


def read_file(file: File, role: str, known: Collection[str], encoding: str, id_name: str | None) -> Any:
    """`known` are the data's ids, and `id_name` is the id's column if the user has named it."""
    match file.suffix.lower():
        case ".npy":
            with opened(file, " as a NumPy array") as stream:
                return np.load(stream)
        case ".npz":
            return sparse_matrix(file)
        case ".parquet" | ".pq":
            return _parquet(file)
        case ".xlsx":
            grid = read_sheet(file, "")
            return _table(grid, _header_word(list(grid.filled().values()), role, known, id_name))
    text = Text(file, encoding)
    lines = [line for line in text.sample if line.strip()]
    if not lines:
        raise InputError(f"{file} is empty.")
    if re.match(r"\s*(\[\s*)?\{", "".join(lines[:3])):
        return _json(text)
    rows = [[x.strip().strip("\"'") for x in re.split(_SEPARATOR, line)] for line in lines]
    word = _header_word(rows, role, known, id_name)
    # With no header to show it, the separator is what follows the id, since a list has separators of its own.
    follows = None if word else re.search(_SEPARATOR, lines[-1])
    return _table(delimited(text, _keys(word, follows[0] if follows else "")), word)


def _keys(word: str, separator: str = "") -> dict[str, str]:
    """The readers take a row for the header if it has the `word`."""
    return {"data.separator": separator, "data.user_column": word, "data.item_column": word}


def _header_word(rows: list[list[str]], role: str, known: Collection[str], id_name: str | None) -> str:
    """The name of the ids' column. Failing a usual one, it is the first row's first word, unless that is an id."""
    top = [row for row in rows[:_HEADER_WITHIN] if sum(map(bool, row)) > 1]
    named = [word for row in top for word in row if word == id_name or is_id_name(word, role)]
    if named or not top:
        return next(iter(named), "")
    return "" if top[0][0] in known or is_number(top[0][0]) else top[0][0]


def _table(grid: Grid, word: str) -> pd.DataFrame:
    table = find_table(grid, _keys(word), MOST_COLUMNS)
    names = [x if isinstance(x, str) else f"column {x + 1}" for x in table.sample.columns]
    check_limit(grid.name, "feature values", len(names) * sum(1 for _ in grid.words()))
    frame = table.read({i: i for i in range(len(names))}).set_axis(names, axis=1)
    return frame[frame.apply(lambda column: column.str.strip().ne("")).any(axis=1)]


def _parquet(file: File) -> pd.DataFrame:
    with opened(file, " as Parquet") as stream:
        source = parquet_file(file, stream)
        facts = source.metadata
        chunks = (facts.row_group(i).column(j) for i in range(facts.num_row_groups) for j in range(facts.num_columns))
        check_limit(file, "feature values", sum(chunk.num_values for chunk in chunks))
        return source.read().to_pandas(integer_object_nulls=True)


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
