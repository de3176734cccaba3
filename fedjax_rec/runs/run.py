"""`fr.run`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.config.resolver import Config, ConfigSource, Layer
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.errors import InputError
from fedjax_rec.runs.journal import Checkpoint, Journal, good_checkpoints, log
from fedjax_rec.runs.loop import Examiner, train
from fedjax_rec.runs.prepare import DataSource, MethodSource, gather_layers, make_simulator, prepare
from fedjax_rec.runs.progress import round_bar
from fedjax_rec.runs.result import Result
from fedjax_rec.runs.result_files import SUMMARY, save_result
from fedjax_rec.runs.resume import RECORD, START_FILES, Begun, begin
from fedjax_rec.storage import folder


def run(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool | None = None,
    **keys: Any,
) -> Result:
    """Train one method, and test the round that validates best.

    `method` is a name or a subclass of `fr.Method`. `data` is what `fr.load` takes or returns. `config` is a
    mapping of dotted keys or a TOML file's path; keyword arguments such as `rounds=20` override it.
    `out` is a new folder for the run's files. With `resume`, the run that is there goes on, to more `rounds` if
    they are given; other arguments may be left out. A run that diverges returns with that `status`.
    """
    with running(gather_layers(method, data, config, keys), data, out, resume, progress) as result:
        return result


@contextmanager
def running(
    layers: Sequence[Layer], source: DataSource, out: str | os.PathLike[str] | None, resume: bool, progress: bool | None
) -> Iterator[Result]:
    """A finished run, whose folder is still locked so that more can be written there."""
    if resume and out is None:
        raise InputError("To resume, name the run's folder with --out.")
    path = None if out is None else Path(out)
    mine = path if jax.process_index() == 0 else None
    with folder.locked(mine):
        if path and resume and os.path.exists(path / RECORD):
            config, data, sim, start = _continue(Begun.read(path), layers, source)
        else:
            if mine:
                folder.check_unused(mine, START_FILES if resume and _only_begun(mine) else ())
            config, data = prepare(layers, source, saved=path is not None)
            sim, start = make_simulator(config, data), None
        if len(set(process_allgather(np.array(start.rounds if start else 0)).tolist())) > 1:
            raise InputError(f"To resume on several hosts, all of them must see {path}.")
        if mine:
            begin(mine, config, data, sim)
        journal, start = Journal(path, config["checkpoint.every"], start) if path else None, None
        with round_bar(config["rounds"], progress) as on_rounds:
            [result] = train(sim, [config], Examiner(sim, data, [config]), on_rounds, journal=journal)
        if mine:
            save_result(result, mine, result.summary())
        yield result


def _only_begun(path: Path) -> bool:
    """Whether a start was cut short here. It writes the data first, so a lone configuration is the user's own."""
    return any(path.glob("data.npz*"))


def _continue(
    begun: Begun, layers: Sequence[Layer], source: DataSource
) -> tuple[Config, Dataset, Simulator, Checkpoint | None]:
    config, data = begun.continued(layers, source)
    start = next(good_checkpoints(begun.path), None)
    done = start.rounds if start else 0
    if done > config["rounds"]:
        raise InputError(f"The run in {begun.path} has done {done} rounds, so it cannot end at {config['rounds']}.")
    sim = make_simulator(config, data, begun.record["size_classes"])
    log.warning("Resuming %s %s.", begun.path, f"after round {done}" if done else "from the start")
    if config["rounds"] != begun.keys["rounds"] and jax.process_index() == 0:
        with folder.writing(begun.path):
            (begun.path / SUMMARY).unlink(missing_ok=True)
    return config, data, sim, start
