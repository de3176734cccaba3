"""From a path to a log."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_rec.data.readers.columns import find_columns, has_no_names, is_header
from fedjax_rec.data.readers.delimited import read_delimited
from fedjax_rec.data.readers.folders import find_files
from fedjax_rec.data.readers.frames import joined, table_to_log
from fedjax_rec.data.readers.lists import looks_like_lists, read_lists
from fedjax_rec.data.readers.ncf import read_candidates, with_text_ids
from fedjax_rec.data.readers.records import read_json_lines, read_parquet
from fedjax_rec.data.readers.table import Table
from fedjax_rec.data.readers.text import File, Text
from fedjax_rec.data.split import TRAIN, Log
from fedjax_rec.errors import InputError

_COLUMN_KEYS = ("data.user_column", "data.item_column", "data.time_column", "data.rating_column")


def read_path(path: Path, config: Mapping[str, Any]) -> Log:
    found, reader = find_files(path, config["data.file"]), _Reader(config)
    logs = {part: reader.read(file) for part, file in found.parts.items()}
    train = logs[TRAIN]
    if len(logs) == 1:
        return replace(train, notes=(*found.notes, *train.notes))
    parts = np.repeat(np.array(list(logs), np.int8), [len(log.users) for log in logs.values()])
    # Times serve only to pick a validation item from the training part, which comes first.
    times = train.times
    if times is not None:
        times = np.pad(times, (0, len(parts) - len(times)), constant_values=times.max(initial=0))
    names = [file.name for file in (*found.parts.values(), *found.candidates.values())]
    notes = [f"kept the split in {', '.join(names)}", *train.notes]
    for part, log in logs.items():
        notes += [
            f"{found.parts[part].name}: {note}"
            for note in log.notes
            if part and note.startswith(("dropped", "skipped"))
        ]
    log = Log(
        joined([log.users for log in logs.values()]),
        joined([log.items for log in logs.values()]),
        times,
        tuple(notes),
        parts,
        {
            part: read_candidates(Text(file, config["data.encoding"]), logs.get(part))
            for part, file in found.candidates.items()
        },
    )
    return with_text_ids(log, found.ids) if found.ids else log


class _Reader:
    """The first file decides the layout and any index column for all: a test file may have one row a user."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config, self._layout = config, config["data.layout"]
        self._index: int | None = None

    def read(self, file: File) -> Log:
        config = self._config
        if file.name.lower().endswith((".parquet", ".pq")):
            return self._read_table(read_parquet(file))
        text = Text(file, config["data.encoding"])
        if ".rating" in Path(file.name).suffixes:  # NCF's columns are fixed
            self._layout, self._index = "table", 0
        starts = [line.lstrip()[:2] for line in text.sample if line.strip()]
        if self._layout == "auto" and not config["data.separator"]:
            if (
                starts[:1] in (["["], ["[{"])
                or sum(start in ('{"', "{ ", "{'", "{") for start in starts[:9]) > min(len(starts), 9) / 3
            ):
                return self._read_table(read_json_lines(text))
            named = any(config[key] for key in _COLUMN_KEYS) or any(
                is_header(x.split(), config) for x in text.sample[:9]
            )
            self._layout = "lists" if not named and looks_like_lists(text) else "table"
        if self._layout != "lists":
            return self._read_table(read_delimited(text, config))
        for key in (key for key in (*_COLUMN_KEYS, "data.min_rating", "data.separator") if config.get(key, "") != ""):
            raise InputError(f"{key} does not apply to {file}, which has a line a user.")
        return read_lists(text)

    def _read_table(self, table: Table) -> Log:
        config = self._config
        if self._index is None:
            self._index = int(has_no_names(table.sample) and not config["data.user_column"] and _has_index(table))
        log = table_to_log(table, find_columns(table.sample, table.name, config, self._index), config)
        return replace(log, notes=(*log.notes, *["left out column 1, which numbers the rows"] * self._index))


def _has_index(table: Table) -> bool:
    """Whether the first of three or more columns has whole numbers that never repeat, so that it cannot be the user."""
    first = table.sample.iloc[:, 0].astype(str) if table.sample.shape[1] > 2 else None
    if first is None or len(first) < 3 or not (first.str.isdecimal().all() and first.is_unique):
        return False
    seen = np.zeros(0, object)
    for chunk in table.chunks({"user": 0, "item": 1}):
        if not chunk["user"].is_unique or chunk["user"].isin(seen).any():
            return False
        seen = seen if len(seen) else chunk["user"].to_numpy()
    return True
