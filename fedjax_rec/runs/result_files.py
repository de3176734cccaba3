"""The files that hold a finished run's result."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_rec.runs.result import Result
from fedjax_rec.storage.folder import replacing, write_whole, writing

SUMMARY = "summary.json"


def save_result(result: Result, folder: Path, summary: dict[str, Any], plot: bool = True) -> None:
    """The summary comes last, so a folder that has it is complete."""
    ranks = {name: np.array(column, str if name in ("user", "item") else None) for name, column in result.ranks.items()}
    with writing(folder):
        write_whole(folder / "history.csv", result.history.to_csv(index=False))
        with replacing(folder / "ranks.npz") as partial, partial.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **ranks)
        if plot:
            result.plot().savefig(folder / "curve.png")
        write_whole(folder / SUMMARY, json.dumps(summary, indent=2) + "\n")


def read_ranks(folder: Path) -> dict[str, np.ndarray]:
    with np.load(folder / "ranks.npz") as columns:
        return dict(columns)
