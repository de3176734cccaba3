"""The files of a run's folder, and how a result is written to them and read."""

import json
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from fedjax_rec.config import CONFIG
from fedjax_rec.evaluation.groups import Trait
from fedjax_rec.evaluation.metrics import Ranks
from fedjax_rec.storage import RUN, Output, newest, opened_archive, rank_numbers

from .by_client import CLIENTS
from .result import NO_RANKS, Result

SUMMARY, RANKS, CURVE = RESULT_FILES = "summary.json", "ranks.npz", "curve.png"
ROUNDS = "history.csv"
DATA = "data.npz"
START = "start.npz"
SKEW_FILES = "skew.csv", "skew.png", "clients.png", "contraction.json"
FILES = RUN.record, DATA, START, CONFIG, ROUNDS, CLIENTS, *RESULT_FILES, *SKEW_FILES  # beside a run's checkpoints
_TEXT_AT_ONCE = 2**22  # bytes
_MOST_TEXT = 2**31


def save_result(result: Result, output: Output, summary: dict[str, Any]) -> None:
    output.plot(CURVE, result.plot)
    save_tables(output, result.history, rank_columns(result), summary)


def save_tables(
    output: Output, history: pd.DataFrame, ranks: Mapping[str, np.ndarray], summary: dict[str, Any]
) -> None:
    """The summary comes last, so a folder that has it is complete."""
    output.write(ROUNDS, history.to_csv(index=False))
    output.write(RANKS, partial(_write_ranks, ranks))
    output.write(SUMMARY, summary)


def _write_ranks(columns: Mapping[str, np.ndarray], file: BinaryIO) -> None:
    """NumPy pads every id to the longest, so the ids are written a few at a time, and left out if they are too many."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, column in columns.items():
            text = column.dtype == object
            dtype = np.dtype((str, max(map(len, column), default=0) or 1)) if text else column.dtype
            if dtype.itemsize * len(column) <= _MOST_TEXT:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    header = {"descr": dtype.str, "fortran_order": False, "shape": column.shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    for part in np.array_split(column, 1 + dtype.itemsize * len(column) // _TEXT_AT_ONCE):
                        member.write(part.astype(dtype).tobytes())


def rank_columns(result: Result) -> dict[str, np.ndarray]:
    ranks = result.test_ranks or NO_RANKS
    columns = {name: x.to_numpy(object if name in ("user", "item") else None) for name, x in result.ranks.items()}
    columns |= {"user_number": ranks.users.astype(np.int32), "item_number": ranks.items.astype(np.int32)}
    if result.test_ranks and (floor := result.popularity_ranks):
        places = pd.Index(floor.pairs()).get_indexer(ranks.pairs())
        columns["popularity_rank"] = floor.sampled[places].astype(np.int32)
        columns["popularity_full_rank"] = floor.full[places].astype(np.int32)
        if floor.predictions is not None:
            columns["biases_prediction"] = floor.predictions[places]
    if traits := result.traits:
        labels = json.dumps({name: trait.labels for name, trait in traits.items()})
        columns["trait_labels"] = np.frombuffer(labels.encode(), np.uint8)
        columns["traits"] = np.stack([trait.values for trait in traits.values()], axis=1)
    return columns


def stored_ranks(columns: Mapping[str, np.ndarray]) -> Ranks:
    """From `rank_columns`."""
    numbers = columns["user_number"], columns["item_number"]
    ranks = columns["rank"].astype(float), columns["full_rank"].astype(float)
    return Ranks(*numbers, *ranks, predictions=columns.get("prediction"), ratings=columns.get("rating"))


def stored_traits(columns: Mapping[str, np.ndarray]) -> dict[str, Trait]:
    """The evaluated users' features, by which a sweep can group them without the data."""
    labels = json.loads(columns["trait_labels"].tobytes()) if "traits" in columns else {}
    return {name: Trait(columns["traits"][:, i], tuple(labels[name])) for i, name in enumerate(labels)}


def read_summary(folder: Path) -> dict[str, Any]:
    return json.loads((folder / SUMMARY).read_bytes())


def read_history(folder: Path) -> pd.DataFrame:
    return pd.read_csv(newest(folder / ROUNDS))


def read_ranks(folder: Path, ids: dict[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
    """The columns of numbers."""
    with opened_archive(folder / RANKS) as stored:
        return {name: stored[name] for name in stored if name not in ("user", "item")} | rank_numbers(stored, ids)
