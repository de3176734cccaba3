"""An Optuna study in a folder, on which several processes may work. Its trials see validation scores alone."""

import json
import logging
import math
import random
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import filelock
import optuna
import pandas as pd
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from fedjax_rec.storage import Lock

from .space import Space
from .trials import Asked, Tried

JOURNAL = "optuna.log"
_RUNNING = "running"
_RANDOM_TRIALS = 5
_NEW_STUDY = {"op_code": 0, "worker_id": "", "study_name": "tune", "directions": [2]}
_NEW_TRIAL = {"op_code": 4, "worker_id": "", "study_id": 0, "datetime_start": "1970-01-01T00:00:00"}


class Study:
    def __init__(self, path: Path | None, space: Space, first: dict[str, Any], seed: int, rounds: int) -> None:
        """`first` is the first trial's values, which may lie outside the space or lack some of its keys."""
        optuna.logging.set_verbosity(logging.WARNING)
        self._path = path
        self._space = space
        self._seed = seed
        self._own: set[int] = set()  # the trials that this process has under way
        storage = None
        if path:
            (path / _RUNNING).mkdir(exist_ok=True)
            storage = optuna.storages.JournalStorage(Journal(path / JOURNAL, self._lock("journal")))
        pruner = optuna.pruners.MedianPruner(n_startup_trials=_RANDOM_TRIALS, n_warmup_steps=rounds // 2)
        with self.alone():
            self._study = optuna.create_study(
                storage=storage, pruner=pruner, study_name="tune", direction="maximize", load_if_exists=True
            )
            if not self._study.trials:
                self._enqueue(first)

    def _enqueue(self, values: dict[str, Any]) -> None:
        """Optuna is told only those that lie in the space."""
        inside = {name: x for name, x in values.items() if x in self._space[name]}
        self._study.enqueue_trial(inside, user_attrs={"values": values})

    def values(self, trial: Any) -> dict[str, Any] | None:
        """What a trial sets. None if a damaged journal has lost some of it."""
        complete = trial.params.keys() == self._space.keys()
        return trial.user_attrs.get("values", trial.params if complete else None)

    def limit(self, trials: int) -> int:
        """So many trials, or fewer if they would then repeat a point of the space."""
        points = math.prod(axis.size() for axis in self._space.values())
        to_come = self._study.get_trials(states=[TrialState.WAITING, TrialState.RUNNING])
        known = [values for x in (*self.finished(), *to_come) if (values := self.values(x)) is not None]
        outside = any(key not in values or values[key] not in x for values in known for key, x in self._space.items())
        return int(min(trials, points + outside))

    def _lock(self, name: object) -> Any:
        """The system frees it if its process is killed, which is how a dead trial is known."""
        return Lock(self._path / _RUNNING / f"{name}.lock") if self._path else nullcontext()

    def alone(self) -> AbstractContextManager[Any]:
        """While no other process starts a trial or tests the winner."""
        return self._lock("study")

    def running(self) -> list[int]:
        """The trials of live processes. One whose process died is queued again."""
        live = []
        for trial in self._study.get_trials(states=[TrialState.RUNNING]):
            if trial.number in self._own:
                live.append(trial.number)
                continue
            try:
                with self._lock(trial.number).acquire(blocking=False):
                    if self._study.trials[trial.number].state == TrialState.RUNNING:
                        self._study.tell(trial.number, state=TrialState.FAIL)
                        if (values := self.values(trial)) is not None:
                            self._enqueue(values)
            except filelock.Timeout:
                live.append(trial.number)
        return live

    def wait(self, number: int) -> None:
        with self._lock(number):
            pass

    def finished(self) -> list[Any]:
        ended = self._study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
        return [trial for trial in ended if "facts" in trial.user_attrs and self.values(trial) is not None]

    @contextmanager
    def next_trial(self, total: int) -> Iterator[Any]:
        """A trial with its values drawn, or None if `total` are done or under way."""
        with ExitStack() as held:
            with self.alone(), warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                trial = None
                begun = len(self.running()) + len(self.finished())
                if begun < total:
                    # Seeded by the count, so that a resumed study draws what an unbroken one would.
                    seed = (self._seed * 1_000_003 + begun) % 2**32
                    if not self._study.get_trials(states=[TrialState.WAITING]):
                        self._enqueue(self._new_point(seed))
                    trial = self._study.ask()
                    held.enter_context(self._lock(trial.number))
                    self._own.add(trial.number)
                    held.callback(self._own.discard, trial.number)
                    for name in self._study.trials[trial.number].system_attrs["fixed_params"]:
                        self._space[name].suggest(trial, name)
            yield trial

    def _new_point(self, seed: int) -> dict[str, Any]:
        """TPE's proposal. If that has been tried, a point drawn from those that have not."""
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, multivariate=True, seed=seed)
        rehearsal = optuna.create_study(sampler=sampler, direction="maximize")
        rehearsal.add_trials([trial for trial in self.finished() if trial.params.keys() == self._space.keys()])
        trial = rehearsal.ask()
        point = {name: axis.suggest(trial, name) for name, axis in self._space.items()}
        tried = [self.values(x) for x in (*self.finished(), *self._study.get_trials(states=[TrialState.RUNNING]))]
        draws = random.Random(seed)
        while point in tried:
            point = {name: axis.draw(draws) for name, axis in self._space.items()}
        return point

    def asked(self, trial: Any) -> Asked:
        finished = self._study.get_trials(states=[TrialState.COMPLETE])
        return Asked(trial.number, self.values(trial) or {}, self._study.pruner, finished)

    def tell(self, trial: Any, tried: Tried) -> None:
        for round, score in tried.curve.items():
            trial.report(score, round)
        trial.set_user_attr("facts", tried.facts)
        if tried.pruned:
            self._study.tell(trial, state=TrialState.PRUNED)
        else:
            self._study.tell(trial, tried.score)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            [{"trial": x.number} | (self.values(x) or {}) | x.user_attrs["facts"] for x in self.finished()]
        )


class Journal(JournalFileBackend):
    """Optuna's journal, which by itself cannot read past a line that a full disk or a crash has torn.

    This one mends the file when it opens it, and before each write. A damaged line costs at most its own trial.
    """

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
        partial = path.with_suffix(".partial")
        partial.write_bytes(mended)
        partial.replace(path)


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and "op_code" in entry else None
