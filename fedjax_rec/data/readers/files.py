"""From a path to a log: pick each file's reader, and join the files of a split, with NCF's candidates and ids."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from ..notes import Dropped
from ..split import TRAIN, Log
from . import looks, matrices
from .folders import find_files
from .frames import read_table
from .grids import delimited, read_sheet
from .lists import looks_like_lists, read_lists
from .records import read_json, read_parquet
from .table import Grid, Table, find_table
from .text import File, Text, reading

_LAYOUTS = {"table": find_table, "lists": read_lists, "matrix": matrices.read_dense}
_PAIR = re.compile(r"""\s*"?\(\s*([^,()\s]+)\s*,\s*([^,()\s]+)\s*\)"?(.*)""")


def read_path(path: Path, config: KeyValues) -> Log:
    """The log in a file, a folder or a zip. The files of an existing split become one log, with each row's part."""
    found = find_files(path, config["data.file"])
    logs = _logs(found.subsets, config)
    train = logs[TRAIN]
    notes = [*found.notes, *train.notes]
    if len(logs) == 1:
        return replace(train, notes=tuple(notes))
    users, items = (union_categoricals([getattr(log, role) for log in logs.values()]) for role in ("users", "items"))
    # Times serve only to pick a validation item from the training part, which comes first.
    times = None if train.times is None else np.pad(train.times, (0, len(users) - len(train.times)), "maximum")
    subsets = np.repeat(list(logs), [len(log.users) for log in logs.values()])
    for part in list(logs)[1:]:
        dropped = (note for note in logs[part].notes if isinstance(note, Dropped))
        notes += [Dropped(f"{note.text} ({found.subsets[part].name})", note.kind) for note in dropped]
    candidates = {
        part: read_candidates(Text(x, config["data.encoding"]), logs.get(part)) for part, x in found.candidates.items()
    }
    rated = [log.ratings for log in logs.values() if log.ratings is not None]
    ratings = np.hstack(rated) if rated else None
    silos = None if train.silos is None else pd.concat([log.silos for log in logs.values()])
    log = Log(users, items, times, tuple(notes), subsets, candidates, ratings=ratings, labels=train.labels, silos=silos)
    return with_text_ids(log, found.ids) if found.ids else log


def _logs(subsets: dict[int, File], config: KeyValues) -> dict[int, Log]:
    """The training file decides the layout and any index column for all, since a test file may have one row a user."""
    layout = config["data.layout"]
    index = None
    logs = {}
    for part, file in subsets.items():
        source = _open(file, config)
        keys = config
        if isinstance(source, Grid):
            if ".rating" in file.suffixes:
                # NCF's columns are fixed, and its own reader drops the training rows that are rated 0.
                layout = "table"
                index = 0
                rated = part == TRAIN and any(row[2:] for row in source.rows) and not looks.reads_ratings(config)
                keys = {"data.label_column": "3" if rated else "none", **config}
            elif layout == "auto":
                layout = _layout_of(source, config)
            source = _LAYOUTS[layout](source, config)
        if index is None:
            index = int(not config["data.user_column"] and _has_index(source))
        logs[part] = read_table(source, keys, index)
    return logs


def _open(file: File, config: KeyValues) -> Grid | Table:
    inner = "" if config["data.file"].endswith(file.suffix) else config["data.file"]  # a sheet or a variable
    match file.suffix.lower():
        case ".parquet" | ".pq":
            return read_parquet(file)
        case ".npz":
            return matrices.read_matrix(matrices.sparse_matrix(file), config, str(file))
        case ".mat":
            return matrices.read_matlab(file, inner, config)
        case ".xlsx":
            return read_sheet(file, inner)
    text = Text(file, config["data.encoding"])
    start = "\n".join(text.sample).lstrip()
    if re.match("(?i)%%MatrixMarket", start):
        return matrices.read_market(text, config)
    if re.match(r"""\[\s*\{|(.*\n){0,2}\s*\{\s*["']""", start) and not config["data.separator"]:
        return read_json(text, is_array=start[0] == "[")
    return delimited(text, partial(looks.has_header, config=config), config["data.separator"])


def _layout_of(grid: Grid, config: KeyValues) -> str:
    if config["data.user_column"] or config["data.item_column"] or looks.has_header(grid.rows, config):
        return "table"
    if looks.matrix(grid.rows):
        raise InputError(
            f"{grid.name} looks like a dense matrix, with a row a user and a column an item. If it is one, set "
            "data.layout=matrix, and data.missing to any number but 0 that means not rated. If a row is one "
            "interaction, set data.layout=table."
        )
    keyed = config["data.separator"] or any(config[key] for key in config if key.endswith("_column"))
    return "lists" if not keyed and looks_like_lists(grid) else "table"


def _has_index(table: Table) -> bool:
    """Whether the first of three or more unnamed columns has whole numbers that never repeat, and so is no user."""
    sample = table.sample
    if min(sample.shape) < 3 or isinstance(sample.columns[0], str) or not sample[0].astype(str).str.isdecimal().all():
        return False
    if table.indexed and (sample[0] != sample[0].shift()).mean() > 0.5:  # it restarts where tables were joined
        return True
    return sample[0].is_unique and table.read({0: 0})[0].replace("", None).dropna().is_unique


def read_candidates(text: Text, held_out: Log | None) -> Log:
    """Lines such as `(user,item) 12 7 90`, as a log of (user, candidate) pairs. They must fit the held-out pairs."""
    pairs = set(zip(held_out.users, held_out.items, strict=True) if held_out else ())
    lists: dict[str, list[str]] = {}
    for number, line in enumerate(text.lines(), 1):
        if not line.strip():
            continue
        where = f"{text.name}, line {number}"
        if not (found := _PAIR.fullmatch(line)):
            raise InputError(f"{where}: candidates must follow a pair, as in (0,25) 1064 174.")
        user, item, others = found.groups()
        if (user, item) not in pairs:
            raise InputError(f"{where}: ({user},{item}) is not held out in the .rating file beside it.")
        if lists.setdefault(user, others.split()) != others.split():
            raise InputError(f"{where}: user {user!r} has a second, different list of candidates.")
    if missing := {user for user, _ in pairs} - lists.keys():
        raise InputError(f"{text.name} has no line for user {min(missing)!r}, who has a held-out item.")
    candidates = pd.Series(lists, dtype=object).explode().dropna()
    return Log(pd.Categorical(candidates.index), pd.Categorical(candidates))


def with_text_ids(log: Log, file: File) -> Log:
    """An exported log with the ids that its numbers stand for."""

    def renamed(log: Log) -> Log:
        return replace(
            log,
            users=log.users.rename_categories(lambda number: str(ids["users"][int(number)])),
            items=log.items.rename_categories(lambda number: str(ids["items"][int(number)])),
            candidates={part: renamed(x) for part, x in log.candidates.items()},
        )

    with reading(file, " as one id for each number in the files beside it"):
        ids = json.loads(file.read_bytes())
        return replace(renamed(log), notes=(*log.notes, f"ids from {file.name}"))
