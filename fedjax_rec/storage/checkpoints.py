"""A checkpoint: a folder with named arrays and a few facts in one NumPy archive, which has its own checksums."""

import json
import os
import shutil
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from . import migrations
from .folder import UNREADABLE, check_format, opened_archive

FORMAT = 4
_FACTS = "facts"
_ARCHIVE = "arrays.npz"
_UNFINISHED = "partial"


class Damaged(Exception):
    """A checkpoint that cannot be trusted."""


def save(path: Path, arrays: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    """After a kill at any moment, `path` is whole or absent. A failure leaves nothing, and raises `OSError`."""
    tree = {quote(name, safe=""): np.asarray(x) for name, x in arrays.items() if np.size(x)}
    tree[_FACTS] = np.frombuffer(json.dumps({"format": FORMAT, **facts}).encode(), np.uint8)
    unfinished = path.with_name(_UNFINISHED)
    remove(unfinished)
    try:
        unfinished.mkdir(parents=True, exist_ok=True)
        np.savez(unfinished / _ARCHIVE, **tree)  # type: ignore[arg-type]
        remove(path)
        if path.exists():  # a damaged one, in which the user has put a file
            shutil.copytree(unfinished, path, dirs_exist_ok=True)
        else:
            os.rename(unfinished, path)
    finally:
        remove(unfinished)


def is_own(name: str) -> bool:
    """Whether an entry of a checkpoint's folder is the checkpoint's."""
    return name in (_ARCHIVE, migrations.CHECKSUMS, *migrations.ORBAX_FOLDERS)


def remove(path: Path) -> None:
    """Remove a checkpoint's own files, and its folder unless that holds others."""
    for name in migrations.ORBAX_FOLDERS:
        with suppress(FileNotFoundError):
            shutil.rmtree(path / name)
    for name in (_ARCHIVE, migrations.CHECKSUMS):
        (path / name).unlink(missing_ok=True)
    with suppress(OSError):
        path.rmdir()


def load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """It raises `Damaged` unless the files are as they were written."""
    try:
        tree = migrations.orbax_arrays(path) if migrations.is_orbax(path) else _arrays(path / _ARCHIVE)
        facts = json.loads(tree.pop(_FACTS).tobytes())
    except (*UNREADABLE, AttributeError, RuntimeError, zlib.error) as error:
        raise Damaged("its files cannot be read, or do not match their checksums") from error
    check_format(path, facts.pop("format"), FORMAT)
    return {unquote(name): x for name, x in tree.items()}, facts


def _arrays(file: Path) -> dict[str, np.ndarray]:
    with opened_archive(file) as archive:
        if archive.zip.testzip():
            raise ValueError(file)
        return dict(archive)
