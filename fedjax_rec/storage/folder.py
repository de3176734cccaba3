"""An output folder: who may write to it, and how."""

import os
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from fedjax_rec.errors import InputError

UNREADABLE = OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile  # from a damaged file of ours
_LOCK, _PARTIAL = ".lock", ".partial"


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report a failure to write as the user's to mend."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}.") from error


def check_unused(folder: Path, leftovers: Collection[str] = ()) -> None:
    """`leftovers` are the files that a start of the same kind, killed before any work, may have written."""
    with writing(folder):
        if folder.exists() and (
            not folder.is_dir()
            or any(entry.name.removesuffix(_PARTIAL) not in (_LOCK, *leftovers) for entry in folder.iterdir())
        ):
            raise InputError(
                f"{folder} already exists, and nothing is ever overwritten. "
                "Name a new or empty folder. A run or a sweep that is there can go on with --resume."
            )


@contextmanager
def locked(folder: Path | None) -> Iterator[None]:
    """Be the only writer of a folder, which is made if need be. The system frees the lock if the process dies."""
    if folder is None:
        yield
        return
    made, lock = not os.path.exists(folder), filelock.FileLock(folder / _LOCK, blocking=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another command is writing to {folder}. Wait for it, or name another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        if made:
            with suppress(OSError):  # it stays unless it is empty
                folder.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write, so that a reader, even after a kill, finds all of the new file or none of it."""
    partial = path.with_name(path.name + _PARTIAL)
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")
