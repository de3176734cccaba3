"""From a path to a log."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from ..split import CHECK, TRAIN, Log
from . import looks, matrices
from .columns import has_no_names, is_header
from .delimited import read_delimited
from .folders import find_files
from .frames import joined, missing_ids, read_table
from .lists import looks_like_lists, read_lists
from .ncf import read_candidates, with_text_ids
from .records import read_json_lines, read_parquet
from .sheets import read_sheet
from .table import Table
from .text import File, Text

_COLUMN_KEYS = ("data.user_column", "data.item_column", "data.time_column", "data.rating_column")


def read_path(path: Path, config: KeyValues) -> Log:
    found = find_files(path, config["data.file"])
    reader = _Reader(config)
    logs = {part: reader.read(file, found.inner, part == TRAIN) for part, file in found.subsets.items()}
    train = logs[TRAIN]
    if len(logs) == 1:
        return replace(train, notes=(*found.notes, *train.notes))
    subsets = np.repeat(np.array(list(logs), np.int8), [len(log.users) for log in logs.values()])
    # Times serve only to pick a validation item from the training part, which comes first.
    times = train.times
    if times is not None:
        times = np.pad(times, (0, len(subsets) - len(times)), constant_values=times.max(initial=0))
    names = [file.name for file in (*found.subsets.values(), *found.candidates.values())]
    notes = [f"kept the split in {', '.join(names)}", *found.notes, *train.notes]
    for part, log in list(logs.items())[1:]:
        losses = (note for note in log.notes if note.removeprefix(CHECK).startswith(("dropped", "skipped")))
        notes += [f"{note} ({found.subsets[part].name})" for note in losses]
    log = Log(
        joined([log.users for log in logs.values()]),
        joined([log.items for log in logs.values()]),
        times,
        tuple(notes),
        subsets,
        {
            part: read_candidates(Text(file, config["data.encoding"]), logs.get(part))
            for part, file in found.candidates.items()
        },
    )
    return with_text_ids(log, found.ids) if found.ids else log


class _Reader:
    """The first file decides the layout and any index column for all: a test file may have one row a user."""

    def __init__(self, config: KeyValues) -> None:
        self._config = config
        self._layout = config["data.layout"]
        self._index: int | None = None

    def read(self, file: File, inner: str, training: bool) -> Log:
        """`inner` is a sheet or a variable."""
        config = self._config
        suffixes = Path(file.name.lower()).suffixes
        if ".rating" in suffixes:  # NCF's columns are fixed
            self._layout = "table"
            self._index = 0
        match suffixes[-1:]:
            case [".parquet" | ".pq"]:
                table = read_parquet(file)
            case [".npz"]:
                table = matrices.read_npz(file, config)
            case [".mat"]:
                table = matrices.read_matlab(file, inner, config)
            case [".xlsx"]:
                return self._read_text(read_sheet(file, inner), training, "\t")
            case _:
                return self._read_text(Text(file, config["data.encoding"]), training, ncf=".rating" in suffixes)
        return self._read_table(table, training)

    def _read_text(self, text: Text, training: bool, separator: str = "", ncf: bool = False) -> Log:
        config = self._config
        lines = [line for line in text.sample if line.strip()]
        if lines and lines[0].lower().startswith("%%matrixmarket"):
            return self._read_table(matrices.read_market(text, config), training)
        if self._layout == "auto":
            if not config["data.separator"] and _looks_like_json(lines):
                return self._read_table(read_json_lines(text), training)
            self._layout = self._find_layout(text, lines)
        if self._layout == "table":
            table = read_delimited(text, {**config, "data.separator": separator or config["data.separator"]})
            # NCF's own reader drops the training rows that are rated 0.
            rated = ncf and training and table.sample.shape[1] > 2 and "data.min_rating" not in config
            return self._read_table(table, training, drop_zeros=rated)
        what = "a line a user" if self._layout == "lists" else "a column an item"
        refused = [*_COLUMN_KEYS, "data.separator", *(["data.min_rating"] if self._layout == "lists" else [])]
        for key in (key for key in refused if config.get(key, "") != ""):
            raise InputError(f"{key} does not apply to {text.name}, which has {what}.")
        if self._layout == "matrix":
            return self._read_table(matrices.read_dense(text, config), training)
        log = read_lists(text)
        missing = missing_ids(config)
        keep = ~(log.users.isin(missing) | log.items.isin(missing))
        dropped = [] if keep.all() else [f"dropped {(~keep).sum():,} pairs with no user or no item"]
        return replace(log.only(keep), notes=(*log.notes, *dropped))

    def _find_layout(self, text: Text, lines: list[str]) -> str:
        config = self._config
        if any(config[key] for key in _COLUMN_KEYS[:2]) or any(is_header(matrices.cells(x), config) for x in lines[:9]):
            return "table"
        if looks.matrix(list(map(matrices.cells, lines))):
            raise InputError(
                f"{text.name} looks like a dense matrix, with a row a user and a column an item. If it is one, set "
                "data.layout=matrix, which reads every entry but 0. If a row is one interaction, set data.layout=table."
            )
        keyed = any(config[key] for key in (*_COLUMN_KEYS, "data.separator"))
        named = keyed or any(is_header(line.split(), config) for line in lines[:9])
        return "lists" if not named and looks_like_lists(text) else "table"

    def _read_table(self, table: Table, training: bool, drop_zeros: bool = False) -> Log:
        config = self._config
        if self._index is None:
            self._index = int(has_no_names(table.sample) and not config["data.user_column"] and _has_index(table))
        return read_table(table, config, self._index, training, drop_zeros)


def _looks_like_json(lines: list[str]) -> bool:
    starts = [line.lstrip()[:2] for line in lines[:9]]
    return starts[:1] in (["["], ["[{"]) or sum(x in ('{"', "{ ", "{'", "{") for x in starts) > len(starts) / 3


def _has_index(table: Table) -> bool:
    """Whether the first of three or more columns has whole numbers that never repeat, so that it cannot be the user."""
    first = table.sample.iloc[:, 0].astype(str) if table.sample.shape[1] > 2 else None
    if first is None or len(first) < 3 or not first.str.isdecimal().all():
        return False
    if table.indexed and (first != first.shift()).mean() > 0.5:  # it restarts where tables were joined
        return True
    if not first.is_unique:
        return False
    seen = np.zeros(0, object)
    for chunk in table.chunks({"user": 0, "item": 1}):
        if not chunk["user"].is_unique or chunk["user"].isin(seen).any():
            return False
        seen = seen if len(seen) else chunk["user"].to_numpy()
    return True
