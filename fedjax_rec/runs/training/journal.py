"""A run's checkpoints: when to write one, which to go on from, and signals that wait for one."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.config import Config
from fedjax_rec.engine import Simulator, State, return_freed_memory
from fedjax_rec.errors import InputError, Interrupted
from fedjax_rec.storage import Arrays, Output, checkpoints, from_arrays, log, to_arrays, under

from ..results.by_client import ByClient
from ..results.files import ROUNDS

CHECKPOINTS = "checkpoints"
_TRAINING_PER_SAVING = 20  # under `checkpoint.every=0`, training takes this many times as long as saving


@contextmanager
def deferred() -> Iterator[list[int]]:
    """A list that receives the number of the first signal. A second one acts at once."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, frame: object) -> None:
        caught.append(number)
        restore()

    for number in before:
        signal.signal(number, note)
    try:
        yield caught
    finally:
        restore()


@dataclass
class Progress:
    """All that a run has found so far. With the state, it is all that a checkpoint holds."""

    rounds: int = 0
    rows: list[dict[str, Any]] = field(default_factory=list)  # one a round; a checkpoint calls them "history"
    round_times: list[float] = field(default_factory=list)
    diverged: bool = False
    stopped: bool = False  # early, for want of progress or by a callback
    best_round: int | None = None
    validation: dict[str, float] = field(default_factory=dict)
    best: State | None = None
    by_client: ByClient = field(default_factory=ByClient)

    @property
    def over(self) -> bool:
        return self.diverged or self.stopped

    @property
    def status(self) -> str:
        """A run is `untrained` if no upload has arrived, or if the server's rule has never let it step."""
        if self.diverged:
            return "diverged"
        trained = all(any(row.get(name, 1) for row in self.rows) for name in ("arrived", "stepped"))
        return "ok" if trained else "untrained"


@dataclass(frozen=True)
class Checkpoint:
    """The arrays under `last/` are the state after `rounds`, and those under `best/` an earlier, better one."""

    path: Path
    arrays: Arrays
    facts: dict[str, Any]

    @property
    def rounds(self) -> int:
        return self.facts["rounds"]

    def of_round(self, round: int) -> Arrays:
        return under("last/" if round == self.rounds else "best/", self.arrays)

    def state(self, sim: Simulator, round: int) -> State:
        try:
            return from_arrays(sim, self.of_round(round))
        except ValueError as error:
            raise InputError(f"{self.path} does not fit the parameters of {sim.plan.method.name}: {error}.") from error


def _newest_first(run: Path) -> dict[Path, int]:
    """The folder of each checkpoint, with its round."""
    found = (path for path in (run / CHECKPOINTS).glob("round-*") if path.name[6:].isdecimal() and path.is_dir())
    rounds = {path: int(path.name[6:]) for path in found}
    return dict(sorted(rounds.items(), key=lambda entry: -entry[1]))


def good_checkpoints(run: Path) -> Iterator[Checkpoint]:
    """The newest first. Each damaged one is reported."""
    for path in _newest_first(run):
        try:
            yield Checkpoint(path, *checkpoints.load(path))
        except checkpoints.Damaged as error:
            log.warning("%s is damaged: %s. The rounds since the last good checkpoint are lost.", path, error)


def holding(run: Path, round: int) -> Checkpoint | None:
    return next((found for found in good_checkpoints(run) if round in (found.rounds, found.facts["best_round"])), None)


class Journal:
    """Saves a run's checkpoints as it trains, and restores the newest one when the run is resumed.

    The checkpoint of round `ended` holds the result of an earlier, shorter run. It is kept in case this one diverges.
    """

    def __init__(self, output: Output, config: Config, ended: int | None) -> None:
        self.ended = ended
        self._output = output
        self._config = config
        self._newest = output.path and next(good_checkpoints(output.path), None)
        self.saved = self._newest.rounds if self._newest else 0
        self.was_stopped = bool(self._newest and self._newest.facts.get("stopped"))
        self.patience_from = 0  # `eval.patience` counts no round before this one
        self._due = 0.0

    def earlier_result(self, sim: Simulator) -> tuple[State, int] | None:
        if self._output.path and self.ended and (found := holding(self._output.path, self.ended)):
            return found.state(sim, self.ended), self.ended
        return None

    def restore(self, sim: Simulator) -> tuple[State | None, Progress]:
        """The state to go on from, and the progress up to it. Without a checkpoint there is neither."""
        newest, self._newest = self._newest, None  # its arrays must not stay in memory
        if not newest:
            return None, Progress()
        state = newest.state(sim, newest.rounds)
        facts = newest.facts
        best = facts["best_round"] and newest.state(sim.without_probes(), facts["best_round"])
        return state, Progress(
            rows=facts.pop("history"), best=best, by_client=ByClient.restored(newest.arrays), **facts
        )

    def save_if_due(self, sim: Simulator, state: State, progress: Progress, signals: list[int]) -> None:
        """Save at `checkpoint.every`, and after the last round. After a signal, save and stop."""
        last = progress.rounds == self._config["rounds"] or progress.over
        every = self._config["checkpoint.every"]
        due = progress.rounds % every == 0 if every else time.monotonic() >= self._due
        signal = max(signals, default=0)
        if jax.process_count() > 1:
            due, signal = process_allgather(np.array([due, signal])).max(axis=0).tolist()
        if due or last or signal:
            start = time.monotonic()
            self._save(sim, state, progress, succeeded=last and not progress.diverged)
            return_freed_memory()
            self._due = time.monotonic() + _TRAINING_PER_SAVING * (time.monotonic() - start)
        if signal:
            raise Interrupted(f"Stopped, and saved after round {progress.rounds}. {self._how_to_go_on()}", signal)

    def _save(self, sim: Simulator, state: State, progress: Progress, succeeded: bool) -> None:
        facts = dict(vars(progress))
        facts["history"] = facts.pop("rows")
        states = {"last": state, "best": facts.pop("best")}
        if progress.best_round in (None, progress.rounds):
            del states["best"]
        arrays = {f"{kind}/{name}": x for kind, one in states.items() for name, x in to_arrays(sim, one).items()}
        arrays |= facts.pop("by_client").stored()
        if not (run := self._output.mine):
            return
        try:
            checkpoints.save(run / CHECKPOINTS / f"round-{progress.rounds}", arrays, facts)
            # Any others are older, or are damaged ones that the run has gone back behind.
            found = _newest_first(run)
            older = [x for x in found.values() if x < self.saved][: self._config["checkpoint.keep"] - 2]
            spared = {*older, self.saved, progress.rounds, None if succeeded else self.ended}
            self.saved = progress.rounds
            for path, round in found.items():
                if round not in spared:
                    checkpoints.remove(path)
        except OSError as error:
            raise InputError(
                f"Cannot write a checkpoint to {run}: {error.strerror or error}. The first {self.saved} rounds "
                f"are saved, and {progress.rounds - self.saved} since are lost. {self._how_to_go_on()}"
            ) from error
        self._output.write(ROUNDS, pd.DataFrame(progress.rows).to_csv(index=False))

    def _how_to_go_on(self) -> str:
        return f"To go on, run it again with --out {self._output.path} --resume."
