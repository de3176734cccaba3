"""From a path to a log: one file, or the files of an existing split."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pandas.api.types import union_categoricals

from fedjax_rec.data.delimited import read_table
from fedjax_rec.data.frames import table_to_log
from fedjax_rec.data.lists import looks_like_lists, read_lists
from fedjax_rec.data.split import TEST, TRAIN, VALIDATION, Log
from fedjax_rec.data.text import read_text
from fedjax_rec.errors import InputError

_PART_NAMES = {"train": TRAIN, "val": VALIDATION, "valid": VALIDATION, "validation": VALIDATION, "test": TEST}


def read_path(path: Path, config: Mapping[str, Any]) -> Log:
    files = _split_files(path) or {TRAIN: path}
    logs, layout = {}, config["data.layout"]
    for part, file in files.items():
        text = read_text(file, config["data.encoding"])
        if layout == "auto":  # the training file decides for all: a test file may have one row a user
            layout = "lists" if not config["data.separator"] and looks_like_lists(text) else "table"
        logs[part] = read_lists(text, str(file)) if layout == "lists" else _read_rows(text, str(file), config)
    train = logs[TRAIN]
    if len(logs) == 1:
        return train
    parts = np.repeat(list(logs), [len(log.users) for log in logs.values()])
    # Times serve only to pick a validation item from the training part, which comes first.
    times = None if train.times is None else np.pad(train.times, (0, len(parts) - len(train.times)), "maximum")
    return Log(
        union_categoricals([log.users for log in logs.values()]),
        union_categoricals([log.items for log in logs.values()]),
        times,
        (f"kept the split in {', '.join(file.name for file in files.values())}", *train.notes),
        parts,
    )


def _split_files(path: Path) -> dict[int, Path]:
    """The files of each part, if `path` is a folder with train.* and test.* or is one of those files."""

    def part(file: Path) -> int | None:
        return _PART_NAMES.get(file.name.lower().partition(".")[0])

    is_folder = os.path.isdir(path)
    if not is_folder and part(path) is None:
        return {}
    folder = path if is_folder else path.parent
    found = sorted(file for file in folder.glob("*") if part(file) is not None)
    found = [file for file in found if is_folder or file.suffixes == path.suffixes]
    files = {number: file for number in (TRAIN, VALIDATION, TEST) for file in found if part(file) == number}
    if len(files) < len(found):
        raise InputError(
            f"{folder} has two files for one part: {[file.name for file in found]}. Name the training file."
        )
    if TRAIN in files and TEST in files:
        return files
    if is_folder:
        raise InputError(f"{path} is a folder without train.* and test.* files. Name the file with the interactions.")
    return {}


def _read_rows(text: str, name: str, config: Mapping[str, Any]) -> Log:
    table, notes = read_table(text, name, config)
    log = table_to_log(table, name, "line", config)
    return replace(log, notes=(*notes, *log.notes))
