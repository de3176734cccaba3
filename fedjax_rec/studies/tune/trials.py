"""Train a tuning's trials, in this process or on a worker."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import optuna

from fedjax_rec.config import resolve
from fedjax_rec.data import Dataset
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.metrics import direction
from fedjax_rec.key import Layer
from fedjax_rec.runs.planning import check_memory, check_new_run, make_simulator
from fedjax_rec.runs.training.ending import choose_automatic
from fedjax_rec.runs.training.loop import After, calling, train
from fedjax_rec.runs.training.tracking import Evaluators, Tracker

from ..sweep.grid import compile_groups, covering
from .space import Choices, Space

_NO_SCORE = -1e30  # below that of any trial that finishes


class Asked(NamedTuple):
    """A trial, with what it needs to prune itself."""

    number: int
    values: Layer
    pruner: optuna.pruners.BasePruner
    finished: list[optuna.trial.FrozenTrial]


class Tried(NamedTuple):
    score: float
    facts: dict[str, Any]  # its row of the table
    pruned: bool = False
    curve: dict[int, float] = {}  # its score at each validation


def refused(reason: object) -> Tried:
    return Tried(_NO_SCORE, {"status": "refused", "reason": str(reason)})


class Trials:
    """Those that differ only in traced numbers share a simulator, and so a compilation."""

    def __init__(self, layers: list[Layer], space: Space, data: Dataset, seeds: int) -> None:
        self._layers = layers
        self._data = data
        self._seeds = seeds
        self._last: Any = None  # the last configuration, its simulator and its evaluators
        self._ends = [
            {key: x}
            for key, axis in space.items()
            for x in (axis if isinstance(axis, Choices) else [axis.low, axis.high])
        ]

    def __call__(self, asked: Asked, after: Sequence[After] = ()) -> Tried:
        try:
            config = resolve([*self._layers, asked.values])
            check_new_run(config, self._data)
            check_memory(config, self._data)
        except InputError as error:  # values that are each allowed, but not together
            return refused(error)
        if self._last is None or len(compile_groups([self._last[0], config])) > 1:
            cover = covering([config, *(config.replace(end) for end in self._ends)])
            sim = make_simulator(cover, self._data, runs=self._seeds)
            self._last = config, sim, Evaluators(sim, self._data, [config] * self._seeds)
        _, sim, evaluators = self._last
        trial = _beside_the_finished(asked)
        curve = {}
        pruned = False

        def judge(row: dict[str, Any]) -> bool:
            nonlocal pruned
            if (score := row.get(f"val_{config.selection}")) is not None:
                curve[row["round"]] = direction(config.selection) * score
                trial.report(curve[row["round"]], row["round"])
                if row["round"] < config["rounds"] and trial.should_prune():
                    pruned = True
            return pruned

        run = Tracker(sim, config, evaluators, name=f"trial {asked.number}")
        train(sim, [run], [calling(judge, every=0), *after])
        progress = run.progress
        facts = {"status": "pruned" if pruned and not progress.diverged else progress.status}
        found = {"rounds_run": len(progress.rows), "best_round": progress.best_round} | choose_automatic(run)
        scores = {f"val_{name}": x for name, x in progress.validation.items()}
        score = _NO_SCORE if progress.diverged else config.merit(progress.validation)
        return Tried(score, facts | found | scores, pruned, curve)


def _beside_the_finished(asked: Asked) -> optuna.Trial:
    """A trial in a copy of the study, since a worker cannot reach the study's folder."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    copy = optuna.create_study(pruner=asked.pruner, direction="maximize")
    copy.add_trials(asked.finished)
    return copy.ask()
