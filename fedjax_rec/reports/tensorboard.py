"""Each round's row as TensorBoard's event files."""

import math
import os
import time
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import jax

from fedjax_rec.errors import InputError

_MOST_OPEN = 64  # files
_LONGEST_NAME = 150
_FLUSH_S = 5


class TensorBoard:
    """A `callback` that writes event files. Each run gets a folder, and each column of its history is a scalar.

    Attributes:
        folder: where the runs' folders go. It may hold those of earlier commands.

    Examples:
        >>> with fr.TensorBoard("events") as board:
        ...     fr.sweep("fedmf", data, seeds=2, rounds=2, callback=board)
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._writers: dict[Path, Any] = {}
        self._flushed = time.monotonic()
        self._make(self.folder)

    def __call__(self, row: Mapping[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event  # slow to import

        if jax.process_index() > 0:
            return
        event = Event(wall_time=time.time(), step=int(row["round"]))
        for tag, value in row.items():
            if tag not in ("name", "seed", "round") and not math.isnan(value):
                event.summary.value.add(tag=tag, simple_value=value)
        self._writer(self.folder / _folder_of(row)).write_event(event)
        if time.monotonic() > self._flushed + _FLUSH_S:
            self._flushed = time.monotonic()
            for writer in self._writers.values():
                writer.flush()

    def close(self) -> None:
        """Write out what is left."""
        while self._writers:
            self._writers.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _writer(self, folder: Path) -> Any:
        from tensorboardX.event_file_writer import EventsWriter

        if folder not in self._writers:
            if len(self._writers) >= _MOST_OPEN:
                self.close()
            self._make(folder)
            self._writers[folder] = EventsWriter(str(folder / "events"), f".{uuid.uuid4().hex[:8]}")
        return self._writers[folder]

    def _make(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write event files to {folder}: {error.strerror or error}.") from error


def _folder_of(row: Mapping[str, Any]) -> str:
    """A name is the user's text, so it is quoted to stay one folder."""
    name = quote(str(row.get("name", "run")), safe=" =,", errors="backslashreplace")
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{zlib.crc32(name.encode()):08x}"
    return f"{name}, seed {row.get('seed', 0)}"
