"""Put another run in a folder's place, so that after a kill every reader finds the old run or the new one.

The new run is written whole into a folder within, and one rename commits it. `settle` then moves its files up. It needs
no room on the disk, and whoever next opens the folder finishes it.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedjax_rec.storage import RUN, Output, forms_of

from .results.files import FILES
from .training.journal import CHECKPOINTS

STAGED = ".staged-run"
COMMITTED = ".committed-run"  # once it is empty, it says that the replacing command has yet to report


@contextmanager
def replacement(output: Output) -> Iterator[Output]:
    """An empty folder. If all goes well, the run that is written there takes the place of the locked `output`'s."""
    staged = _within(output, STAGED)
    shutil.rmtree(staged, ignore_errors=True)
    try:
        with output.writing():
            staged.mkdir()
        yield Output(staged)
        with output.writing():
            _flush(staged)
            reported(output)
            os.rename(staged, _within(output, COMMITTED))
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    settle(output)


def settle(output: Output) -> None:
    """Finish a committed replacement, if the locked folder has one."""
    folder = _within(output, "")
    new = folder / COMMITTED
    if not _is_unsettled(folder):
        return
    with output.writing():
        if (new / CHECKPOINTS).exists():  # they move first, so nothing here is new yet
            for path in own_files(folder) - {folder / RUN.record}:
                path.unlink()
            with suppress(FileNotFoundError):
                shutil.rmtree(folder / CHECKPOINTS)
            os.rename(new / CHECKPOINTS, folder / CHECKPOINTS)
        for name in FILES:
            with suppress(FileNotFoundError):
                os.replace(new / name, folder / name)


def settle_for_reader(folder: Path) -> None:
    """As `settle`, for a command that only reads, and so holds no lock yet."""
    if _is_unsettled(folder):
        with Output.locked(folder, wait=True) as output:
            settle(output)


def is_unreported(output: Output) -> bool:
    """Whether a replacement was committed by a command that was then killed."""
    return _within(output, COMMITTED).is_dir()


def reported(output: Output) -> None:
    """Remove the mark of a committed replacement, once its command has finished."""
    shutil.rmtree(_within(output, COMMITTED), ignore_errors=True)


def own_files(folder: Path) -> set[Path]:
    """The files that a run has written, beside its checkpoints."""
    return {path for name in FILES for path in forms_of(folder / name) if os.path.lexists(path)}


def _is_unsettled(folder: Path) -> bool:
    new = folder / COMMITTED
    return not new.is_symlink() and any(os.path.exists(new / name) for name in (CHECKPOINTS, *FILES))


def _within(output: Output, name: str) -> Path:
    return Path(output.path or "", name)


def _flush(folder: Path) -> None:
    """The old run is about to go, so the new one must not be lost with the power."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
