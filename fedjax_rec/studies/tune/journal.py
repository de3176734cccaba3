"""Optuna's journal, which by itself cannot read past a line that a full disk or a crash has torn."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from optuna.storages.journal import JournalFileBackend

_NEW_STUDY = {"op_code": 0, "worker_id": "", "study_name": "tune", "directions": [2]}
_NEW_TRIAL = {"op_code": 4, "worker_id": "", "study_id": 0, "datetime_start": "1970-01-01T00:00:00"}


class Journal(JournalFileBackend):
    """It mends the file when it opens it, and before each write. A damaged line costs at most its own trial."""

    def __init__(self, path: Path, lock: Any) -> None:
        super().__init__(str(path), lock)
        self._path = path
        self._guard = lock
        with lock:
            _mend(path)

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self._guard:
            with self._path.open("rb") as file:
                file.seek(max(self._path.stat().st_size - 1, 0))
                torn = file.read() not in (b"", b"\n")
            if torn:  # by another process
                _mend(self._path)
            super().append_logs(logs)


def _mend(path: Path) -> None:
    """Drop the damaged lines. Trials are numbered by their place, so one whose first line is lost gets another."""
    found = path.read_bytes()
    trials = 0
    lines: list[bytes] = []
    for line in found.splitlines():
        if (entry := _entry(line)) is None:
            continue
        if not lines and entry["op_code"] != _NEW_STUDY["op_code"]:
            lines.append(json.dumps(_NEW_STUDY).encode())
        while trials <= entry.get("trial_id", -1):
            lines.append(json.dumps(_NEW_TRIAL).encode())
            trials += 1
        trials += entry["op_code"] == _NEW_TRIAL["op_code"]
        lines.append(line)
    mended = b"".join(line + b"\n" for line in lines)
    if mended != found:
        logging.getLogger("fedjax_rec").warning("%s was damaged. Any trial that it lost is run again.", path)
        path.with_suffix(".partial").write_bytes(mended)
        os.replace(path.with_suffix(".partial"), path)


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and "op_code" in entry else None
