"""What runs on a worker. It keeps the task that it was last sent, with that task's data and compiled programs."""

import hashlib
import os
import platform
import signal
import threading
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle
import jax
import psutil

from fedjax_rec.engine import use_all_cores
from fedjax_rec.errors import InputError
from fedjax_rec.runs.training.listeners import Row, listening

_IMPORTED_IN = os.getpid()
_WATCH_S = 0.2
_tasks: dict[str, Any] = {}
_one_at_a_time = threading.Lock()  # a run takes all of a process's devices


@cache
def signature() -> str:
    """What a worker must share with the driver."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[2].rglob("*.py"), key=Path.as_posix):
        digest.update(file.read_text("utf-8").encode())
    python = ".".join(platform.python_version_tuple()[:2])
    return f"fedjax-rec {version('fedjax-rec')} (source {digest.hexdigest()[:8]}) on Python {python}"


def work(expected: str, token: str, job: bytes, task: bytes | None) -> tuple[Any, list[Row]] | None:
    """What the task makes of the job, and the rows of the rounds on the way. None asks for the task."""
    if os.getpid() != _IMPORTED_IN:
        raise InputError(
            "The executor forks its workers, and JAX hangs in a forked process. Use workers=N, or give the pool "
            "mp_context=multiprocessing.get_context('spawn')."
        )
    if signature() != expected:
        raise InputError(f"The worker on {platform.node()} has {signature()}, but this process has {expected}.")
    with _one_at_a_time:
        if token not in _tasks:
            if task is None:
                return None
            _tasks.clear()
            _tasks[token] = _loaded(task)
        rows: list[Row] = []
        with listening(rows.append, alone=True):
            return _tasks[token](_loaded(job)), rows


def _loaded(sent: bytes) -> Any:
    """From the driver's own memory. A class of a notebook or a script comes whole, and one of a module by its name."""
    try:
        return cloudpickle.loads(sent)
    except ImportError as error:
        raise InputError(f"The worker on {platform.node()} cannot import your code: {error}.") from None


def start(cores: list[int], card: str | None, settings: dict[str, Any]) -> None:
    """Prepare a process on the driver's machine, before JAX starts in it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver ends it
    threading.Thread(target=_end_with, args=[psutil.Process().parent()], daemon=True).start()
    with suppress(AttributeError, ValueError, psutil.Error):  # macOS has no affinity
        psutil.Process().cpu_affinity(cores)
    if card is not None:
        os.environ |= {"CUDA_VISIBLE_DEVICES": card, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for name, value in settings.items():
        jax.config.update(name, value)
    use_all_cores(len(cores))


def _end_with(driver: psutil.Process) -> None:
    with suppress(psutil.Error):
        while driver.is_running() and driver.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_WATCH_S)
    os._exit(1)
