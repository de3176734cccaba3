"""A run's checkpoints: when to write one, and which to go on from."""

import logging
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.engine.snapshot import Arrays, from_arrays, to_arrays
from fedjax_rec.engine.state import State
from fedjax_rec.errors import InputError
from fedjax_rec.runs.interrupts import Interrupted
from fedjax_rec.storage import checkpoints, folder

CHECKPOINTS = "checkpoints"
_TRAINING_PER_SAVING = 20

log = logging.getLogger("fedjax_rec")


@dataclass
class Progress:
    """All that a run has found so far. With the state, it is all that a checkpoint holds."""

    rounds: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    round_times: list[float] = field(default_factory=list)
    diverged: bool = False
    best_round: int | None = None
    validation: dict[str, float] = field(default_factory=dict)
    best: State | None = None


@dataclass(frozen=True)
class Checkpoint:
    """The arrays under `last/` are the state after `rounds`, and those under `best/` an earlier, better one."""

    path: Path
    arrays: Arrays
    facts: dict[str, Any]

    @property
    def rounds(self) -> int:
        return self.facts["rounds"]

    def holds(self, round: int | None) -> bool:
        return round in (self.rounds, self.facts["best_round"])

    def state(self, sim: Simulator, round: int, with_probes: bool = False) -> State:
        prefix = "last/" if round == self.rounds else "best/"
        arrays = {name.removeprefix(prefix): x for name, x in self.arrays.items() if name.startswith(prefix)}
        try:
            return from_arrays(sim, arrays, with_probes)
        except ValueError as error:
            raise InputError(f"{self.path} does not fit the parameters of {sim.method.name}: {error}.") from error

    def progress(self, sim: Simulator) -> Progress:
        best = None if self.facts["best_round"] is None else self.state(sim, self.facts["best_round"])
        return Progress(**self.facts, best=best)


def _newest_first(run: Path) -> list[Path]:
    found = (path for path in (run / CHECKPOINTS).glob("round-*") if path.name[6:].isdecimal())
    return sorted(found, key=lambda path: -int(path.name[6:]))


def good_checkpoints(run: Path) -> Iterator[Checkpoint]:
    """The newest first. Each damaged one is reported."""
    for path in _newest_first(run):
        try:
            yield Checkpoint(path, *checkpoints.load(path))
        except checkpoints.Damaged as error:
            log.warning("%s is damaged: %s. The rounds since the last good checkpoint are lost.", path, error)


class Journal:
    """Saves a run as it trains. `every` is in rounds; 0 saves as often as costs a twentieth of the time."""

    def __init__(self, run: Path, every: int, start: Checkpoint | None) -> None:
        self.every, self._run, self._start = every, run, start
        self._saved = start.rounds if start else 0
        self._due = 0.0

    def restore(self, sim: Simulator) -> tuple[State, Progress] | None:
        start, self._start = self._start, None  # its arrays must not stay in memory
        return (start.state(sim, start.rounds, with_probes=True), start.progress(sim)) if start else None

    def note(self, sim: Simulator, state: State, progress: Progress, last: bool, signals: list[int]) -> None:
        """Save if it is time. After a signal, save and stop."""
        due = progress.rounds % self.every == 0 if self.every else time.monotonic() >= self._due
        signal = max(signals, default=0)
        if jax.process_count() > 1:
            due, signal = process_allgather(np.array([due, signal])).max(axis=0).tolist()
        if due or last or signal:
            start = time.monotonic()
            self._save(sim, state, progress)
            self._due = time.monotonic() + _TRAINING_PER_SAVING * (time.monotonic() - start)
        if signal:
            raise Interrupted(f"Stopped, and saved after round {progress.rounds}. {self._how_to_go_on()}", signal)

    def _save(self, sim: Simulator, state: State, progress: Progress) -> None:
        facts = dict(vars(progress))
        states = {"last": state, "best": facts.pop("best")}
        if progress.best_round in (None, progress.rounds):
            del states["best"]
        arrays = {f"{kind}/{name}": x for kind, one in states.items() for name, x in to_arrays(sim, one).items()}
        if jax.process_index() > 0:
            return
        try:
            checkpoints.save(self._run / CHECKPOINTS / f"round-{progress.rounds}", arrays, facts)
            # Any others are older, or are damaged ones that the run has gone back behind.
            kept, self._saved = {f"round-{n}" for n in (self._saved, progress.rounds)}, progress.rounds
            for path in _newest_first(self._run):
                if path.name not in kept:
                    shutil.rmtree(path)
            folder.write_whole(self._run / "history.csv", pd.DataFrame(progress.history).to_csv(index=False))
        except OSError as error:
            raise InputError(
                f"Cannot write a checkpoint to {self._run}: {error.strerror or error}. The first {self._saved} rounds "
                f"are saved, and {progress.rounds - self._saved} since are lost. {self._how_to_go_on()}"
            ) from error

    def _how_to_go_on(self) -> str:
        return f"To go on, run it again with --out {self._run} --resume."
