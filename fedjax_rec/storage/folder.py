"""An output folder: who may write to it, and how. Runs, sweeps, vertical runs and exports all use it."""

import json
import logging
import os
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import filelock
import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.errors import InputError

Folder = str | os.PathLike[str]
UNREADABLE = OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile  # from a damaged file of ours
SUMMARY_FORMAT = 1  # of summary.json and contraction.json
LOCK = ".fedjax-rec.lock"
_PARTIAL = ".partial"
_QUIET_WAIT_S = 30

log = logging.getLogger("fedjax_rec")


@contextmanager
def opened_archive(file: Path) -> Iterator[Any]:
    """A NumPy archive of ours. If it is damaged, `zipfile` may warn before the reading fails, and once is enough."""
    with warnings.catch_warnings(action="ignore", category=UserWarning), np.load(file) as archive:
        yield archive


def check_format(path: Path, found: int, latest: int) -> None:
    if not 1 <= found <= latest:
        raise InputError(f"{path} has format {found}, from a later release. This one reads up to format {latest}.")


def _stand_in(table: Path) -> Path:
    return table.with_suffix(".new.csv")


def newest(table: Path) -> Path:
    """A CSV file of ours, or what was written in its place while it was held open."""
    return _stand_in(table) if _stand_in(table).exists() else table


def forms_of(file: Path) -> list[Path]:
    """A file of ours, and what may have been written on the way to it."""
    return [file, file.with_name(file.name + _PARTIAL), *([_stand_in(file)] if file.suffix == ".csv" else [])]


def _replace(written: Path, target: Path) -> None:
    """On Windows, a table that is open in a spreadsheet cannot be replaced. Then the new one goes beside it."""
    if target.suffix != ".csv":
        os.replace(written, target)
        return
    try:
        os.replace(written, target)
    except PermissionError:
        if not _stand_in(target).exists():
            log.warning("%s is held open, so until it is closed its rows go to %s.", target, _stand_in(target).name)
        os.replace(written, _stand_in(target))
    else:
        with suppress(OSError):
            _stand_in(target).unlink()


class Lock(filelock.FileLock):
    """The system frees it if its process dies, unless the file system has no `flock`. So a long wait names the file."""

    def acquire(self, *arguments: Any, blocking: bool | None = True, **options: Any) -> Any:
        try:
            return super().acquire(timeout=_QUIET_WAIT_S if blocking else 0)
        except filelock.Timeout:
            if not blocking:
                raise
        log.warning("Waiting while another command is at work. %s", self.cure())
        return super().acquire()

    def cure(self) -> str:
        return f"If none is, one that was killed has left {self.lock_file}: delete it."


@dataclass(frozen=True)
class Output:
    """Where a command's files go. With no path, and on every host but the first, nothing is written."""

    path: Path | None

    @classmethod
    @contextmanager
    def locked(cls, out: Folder | None, resume: bool = False, wait: bool = False) -> Iterator[Self]:
        """Be the only writer of a folder, which is made if need be."""
        if resume and out is None:
            raise InputError("To resume, name the folder with --out.")
        output = cls(None if out is None else Path(out))
        if not (path := output.mine):
            yield output
            return
        made = not os.path.exists(path)
        lock = Lock(path / LOCK)
        with output.writing():
            path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=wait)
            except filelock.Timeout:
                raise InputError(
                    f"Another command is writing to {path}. Wait for it, or name another folder. {lock.cure()}"
                ) from None
        try:
            yield output
        finally:
            with suppress(OSError):
                (path / LOCK).unlink()
            lock.release()
            if made:
                with suppress(OSError):  # it stays unless it is empty
                    path.rmdir()

    @property
    def mine(self) -> Path | None:
        """The path, in the one process that writes."""
        return self.path if jax.process_index() == 0 else None

    def has(self, name: str) -> bool:
        return self.path is not None and os.path.exists(self.path / name)

    def check_unused(self, leftovers: Collection[str] = ()) -> None:
        """`leftovers` are the files that a start of the same kind, killed before any work, may have written."""
        with self.writing():
            found = {entry.name.removesuffix(_PARTIAL) for entry in self.mine.iterdir()} if self.mine else set()
        if found - {LOCK, *leftovers}:
            raise InputError(
                f"{self.path} already exists, and nothing is ever overwritten. "
                "Name a new or empty folder. A run or a sweep that is there can go on with --resume."
            )

    def check_hosts_agree(self, done: int) -> None:
        """`done` is how much of the work this host found in the folder."""
        if len(set(process_allgather(np.array(done)).tolist())) > 1:
            raise InputError(f"To resume on several hosts, all of them must see {self.path}.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Report a failure to write as the user's to mend."""
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror or error}.") from error

    def write(self, name: str, content: str | Mapping[str, Any] | Callable[[BinaryIO], Any]) -> None:
        """Text, JSON, or what a function writes. A reader, even after a kill, finds all of the file or none."""
        if not self.mine:
            return
        partial = self.mine / (name + _PARTIAL)
        content = json.dumps(content, indent=2) + "\n" if isinstance(content, Mapping) else content
        with self.writing():
            partial.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    if isinstance(content, str):
                        file.write(content.encode(errors="backslashreplace"))
                    else:
                        content(file)
                _replace(partial, self.mine / name)
            finally:
                partial.unlink(missing_ok=True)

    def plot(self, name: str, draw: Callable[[], Any]) -> None:
        self.write(name, lambda file: draw().savefig(file, format=Path(name).suffix[1:].lower()))

    def remove(self, *names: str) -> None:
        with self.writing():
            for path in [self.mine / name for name in names] if self.mine else []:
                path.unlink(missing_ok=True)
