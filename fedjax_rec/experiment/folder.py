"""The files of a run."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_rec.errors import InputError
from fedjax_rec.experiment.result import Result


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report a failure to write as the user's to mend."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}.") from error


def check_unused(folder: Path) -> None:
    with writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} already exists, and nothing is ever overwritten. Name a new or empty folder.")


def claim(folder: Path, name: str, text: str) -> None:
    """Write the folder's first file. Of two commands that race for a folder, one is refused."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "x", encoding="utf-8") as file:
            file.write(text)


def write_whole(path: Path, text: str) -> None:
    """Write so that a reader, even after a kill, finds all of the text or no file."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    os.replace(partial, path)


def save(result: Result, folder: Path, summary: dict[str, Any], plot: bool = True) -> None:
    """`summary.json` comes last, so a folder that has it is complete."""
    with writing(folder):
        result.history.to_csv(folder / "history.csv", index=False)
        ranks = {
            name: np.array(column, str if name in ("user", "item") else None) for name, column in result.ranks.items()
        }
        np.savez_compressed(folder / "ranks.npz", allow_pickle=False, **ranks)
        if plot:
            result.plot().savefig(folder / "curve.png")
        write_whole(folder / "summary.json", json.dumps(summary, indent=2) + "\n")
