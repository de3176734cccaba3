"""Checkpoints: named arrays and a few facts, written whole by orbax and checked when they are read."""

import inspect
import json
import os
import shutil
import sys
import zlib
from collections.abc import Mapping
from functools import partial, reduce
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import jax
import numpy as np

from fedjax_rec.errors import InputError

FORMAT = 1
_FACTS, _SUMS, _ARRAYS = "facts", "checksums.json", "arrays"


class Damaged(Exception):
    """A checkpoint that cannot be trusted."""


def check_format(path: Path, version: Any) -> None:
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, from a later release. This one reads format {FORMAT}.")


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import

    # One process writes and each reads for itself, so none may wait for the others.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, f"process {me}")
    # Saving waits for its end, so the arrays need no copy. Colab's orbax always makes one.
    options = {"deepcopy_host_arrays": False}
    known = inspect.signature(ocp.type_handlers.NumpyHandler).parameters
    arrays = ocp.type_handlers.NumpyHandler(**(options if options.keys() <= known.keys() else {}))
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, arrays), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=registry)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _checksums(path: Path) -> dict[str, int]:
    """CRC-32 of each of orbax's files, since orbax does not notice every change to them."""
    sums = {}
    for file in filter(Path.is_file, (path / _ARRAYS).rglob("*")):
        with file.open("rb") as stream:
            blocks = iter(partial(stream.read, 2**24), b"")
            sums[file.relative_to(path).as_posix()] = reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0)
    return sums


def _ignore_late_writes() -> None:
    """After one write fails, the others report to orbax's closed event loop, each with a traceback."""
    report = sys.unraisablehook
    sys.unraisablehook = lambda found: None if "Event loop is closed" in str(found.exc_value) else report(found)


def save(path: Path, arrays: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    """After a kill at any moment, `path` is whole or absent. A failure leaves nothing, and raises `OSError`."""
    tree = {quote(name, safe=""): np.asarray(x) for name, x in arrays.items() if np.size(x)}
    tree[_FACTS] = np.frombuffer(json.dumps({"format": FORMAT, **facts}).encode(), np.uint8)
    unfinished = path.absolute().with_name("partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        unfinished.mkdir(parents=True)
        _checkpointer().save(unfinished / _ARRAYS, tree)
        (unfinished / _ARRAYS / "commit_success.txt").write_text("")  # it would carry this machine's path
        (unfinished / _SUMS).write_text(json.dumps(_checksums(unfinished)))
        shutil.rmtree(path, ignore_errors=True)
        os.rename(unfinished, path)
    except ValueError as error:  # as tensorstore reports a full disk
        _ignore_late_writes()
        cause = next((text for text in ("No space left", "File too large", "quota") if text in str(error)), error)
        raise OSError(str(cause)) from error
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def check(path: Path) -> None:
    """Raise `Damaged` unless the files are as they were written."""
    try:
        sound = json.loads((path / _SUMS).read_bytes()).items() <= _checksums(path).items()
    except (OSError, ValueError, AttributeError) as error:
        raise Damaged("its checksums cannot be read") from error
    if not sound:
        raise Damaged("its files do not match their checksums")


def load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    check(path)
    tree = {name: np.asarray(x) for name, x in _checkpointer().restore(path.absolute() / _ARRAYS).items()}
    facts = json.loads(tree.pop(_FACTS).tobytes())
    check_format(path, facts.pop("format"))
    return {unquote(name): x for name, x in tree.items()}, facts
