"""`fr.tune`."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from fedjax_rec.config import CONFIG, KEYS, Config, ConfigSource, inherited, merged, resolve, same_preset
from fedjax_rec.data import FEATURE_KEYS, NOTHING_HELD_OUT, Dataset
from fedjax_rec.engine import only, without
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.metrics import direction
from fedjax_rec.key import LARGEST_WHOLE, Key, Layer
from fedjax_rec.reports import Report, TableAndNotes, to_csv
from fedjax_rec.runs.planning import (
    DataSource,
    MethodSource,
    check_memory,
    check_new_run,
    gather_layers,
    loaded,
    make_simulator,
)
from fedjax_rec.runs.training.ending import choose_automatic
from fedjax_rec.runs.training.loop import After, calling, round_bar, train
from fedjax_rec.runs.training.tracking import Evaluators, Tracker
from fedjax_rec.storage import TUNING, Folder, Identity, Output, tuning_record

from ..sweep.grid import Design, compile_groups, covering, describe
from ..sweep.sweep import run_sweep
from ..sweep.table import SweepTable
from .space import Choices, Space, default_space, parse_space

_NO_SCORE = -1e30  # below that of any trial that finishes
_SEARCH_HAS_NO_EPSILON = (
    "The search has no ε: its trials share their noise, and the raw validation items chose the winner."
)


@dataclass(frozen=True, repr=False, eq=False)
class Tuning(Report):
    """What `fr.tune` returns.

    Attributes:
        trials: a row a trial, with its values, its `status` and its validation metrics.
        best: the winner's values.
        config: all the winner's keys.
        results: the winner's test runs, on the seeds that a sweep would take. No trial used those.
        warnings: reasons to search further.
    """

    trials: pd.DataFrame
    best: Layer
    config: Layer
    results: SweepTable
    warnings: list[str]

    def heading(self) -> str:
        values = {key: f"{x:.4g}" if isinstance(x, float) else x for key, x in self.best.items()}
        return f"{self.config['method']}, the best of {len(self.trials)} trials on validation: {describe(values)}"

    def as_text(self) -> TableAndNotes:
        text, notes = self.results.as_text()
        text = text.drop(columns="best")
        if "ε in all" in text:
            text = text.rename(columns={"ε in all": "ε of one run"}).assign(**{"ε of the search": "none"})
            notes.append(_SEARCH_HAS_NO_EPSILON)
        return text, [*notes, *self.warnings]


def tune(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    space: Mapping[str, Any] | None = None,
    trials: int = 20,
    seeds: int = 3,
    out: Folder | None = None,
    resume: bool = False,
    progress: bool | None = None,
    **keys: Any,
) -> Tuning:
    """Search for the keys that validate best, and test only the winner.

    Args:
        method: as in `fr.run`.
        data: as in `fr.run`.
        config: as in `fr.run`.
        space: for each key `(low, high)`, `(low, high, "log")` or a list of choices. By default, the method's own.
        trials: how many in all. The first is the preset, and no two are the same.
        seeds: the number of seeds, from `seed` on, on which the winner is tested.
        out: a new folder for the study.
        resume: go on with the study in `out`. Several processes may do so at once.
        progress: whether to show a progress bar; by default, in a terminal or a notebook.
        **keys: keys that override `config`.

    Returns:
        A report with the winner's keys in `best`, the `trials`, and the winner's test runs in `results`.

    Examples:
        >>> fr.tune("fedmf", data, space={"client.lr": (0.3, 10, "log")}, trials=3, seeds=1, rounds=5).best
    """
    from .study import Study  # Optuna is slow to import

    trials, seeds = (Key(1, least=1, most=100_000).check(*pair) for pair in (("trials", trials), ("seeds", seeds)))
    if jax.process_count() > 1:
        raise InputError(
            "A tuning does not take --hosts. Start it on each machine, with one shared --out and --resume."
        )
    layers = gather_layers(method, data, config, keys)
    given = merged(layers)
    layers = [without(["space"], layer) for layer in layers]
    with Output.locked(out, resume, wait=resume) as output:
        resumed = TUNING.resumed(output, resume)
        stored = TUNING.read(resumed, tuning_record) if resumed else {}
        if stored:  # the keys that are not given are the stored ones, whatever the presets are now
            today = resolve(layers)
            keys = stored["identity"]["keys"]
            layers = [inherited(keys, today) if same_preset(keys, today) else {}, *layers]
        base, dataset = loaded(resolve(layers), data, new=not stored)
        if not dataset.has_held_out:
            raise InputError(NOTHING_HELD_OUT)
        layers = [only(base.scaled, base.values), *layers]  # a trial's other rates stay as they were sized
        if space is None:
            space = given.get("space", stored["space"] if stored else default_space(base, given))
        axes = parse_space(space, layers)
        record = _record(base, dataset, axes, stored)
        if resumed:
            _check_resumable(resumed, stored, record)
        else:
            TUNING.write(output, record)
    with output.writing():
        study = Study(output.path, axes, only(axes, base.values), base["seed"], base["rounds"])

    run = _Trials([*layers, {"seed": record["search_seed"]}], axes, dataset, seeds)
    trials = study.limit(trials)
    to_come = max(trials - len(study.finished()), 0) * base["rounds"]
    with round_bar(to_come, progress) as bar, output.writing():
        while len(study.finished()) < trials:
            with study.next_trial(trials) as trial:
                if trial:
                    study.tell(trial, *run(trial, study.values(trial) or {}, bar))
            with study.alone():
                output.write("trials.csv", to_csv(study.table()))
                others = [] if trial else study.running()
            for number in others[:1]:
                study.wait(number)

    with study.alone():
        table = study.table()
        if not len(sound := table[table["status"] == "ok"]):
            raise InputError(_why_no_winner(table))
        number = sound["trial"][(direction(base.selection) * sound[f"val_{base.selection}"]).idxmax()]
        [winner] = [trial for trial in study.finished() if trial.number == number]
        values = study.values(winner) or {}
        design = Design([*layers, values, {"seed": record["test_seed"]}])
        name = f"winner-{number}"
        fresh = range(record["test_seed"], record["test_seed"] + seeds)
        source = dataset if isinstance(data, str | os.PathLike | None) else data
        with Output.locked(output.path and output.path / name) as own:
            results = run_sweep(own, design, source, fresh, True, 1, progress)
        best = design.settings[0].config.replace(dataset.config)
        output.write(CONFIG, best.to_toml())
        output.write("results.csv", to_csv(results))
        TUNING.write(output, record | {"winner": name})
    return Tuning(table, values, best.values, results, _warnings(axes, values, winner.user_attrs["facts"], best))


def _record(base: Config, data: Dataset, space: Space, stored: dict[str, Any]) -> dict[str, Any]:
    """Sweeps count their seeds up from `seed`, as the winner's test does. So the search takes one from the far end."""
    seeds = {"search_seed": LARGEST_WHOLE - base["seed"], "test_seed": base["seed"]}
    if stored:
        seeds = only(seeds, stored)
    identity = asdict(base.identity(data))
    return {"identity": identity, "space": {key: str(axis) for key, axis in space.items()}} | seeds


def _check_resumable(path: Path, stored: dict[str, Any], record: dict[str, Any]) -> None:
    TUNING.check(
        path, Identity(**stored["identity"]), Identity(**record["identity"]), KEYS, ["data.source", *FEATURE_KEYS]
    )
    if stored["space"] != record["space"]:
        TUNING.refuse(path, f"its space is {describe(stored['space'])}, not {describe(record['space'])}")


def _why_no_winner(trials: pd.DataFrame) -> str:
    refused = trials[trials["status"] == "refused"]
    diverged = (trials["status"] == "diverged").sum()
    causes = [f"{diverged} diverged, so search lower learning rates."] if diverged else []
    if untrained := (trials["status"] == "untrained").sum():
        causes.append(f"In {untrained} the server never stepped.")
    if len(refused):
        causes.append(f"{len(refused)} were refused, the first with: {refused['reason'].iloc[0]}")
    return f"None of the {len(trials)} trials finished: {' '.join(causes)}"


class _Trials:
    """Trains trials. Those that differ only in traced numbers share a simulator, and so a compilation."""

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

    def __call__(self, trial: Any, values: Layer, bar: After) -> tuple[float, dict[str, Any], bool]:
        """Its score, its row of the table, and whether it was pruned."""
        try:
            config = resolve([*self._layers, values])
            check_new_run(config, self._data)
            check_memory(config, self._data)
        except InputError as error:  # values that are each allowed, but not together
            return _NO_SCORE, {"status": "refused", "reason": str(error)}, False
        if self._last is None or len(compile_groups([self._last[0], config])) > 1:
            cover = covering([config, *(config.replace(end) for end in self._ends)])
            sim = make_simulator(cover, self._data, runs=self._seeds)
            self._last = config, sim, Evaluators(sim, self._data, [config] * self._seeds)
        _, sim, evaluators = self._last
        pruned = False

        def judge(row: dict[str, float]) -> bool:
            nonlocal pruned
            if (score := row.get(f"val_{config.selection}")) is not None:
                trial.report(direction(config.selection) * score, row["round"])
                if row["round"] < config["rounds"] and trial.should_prune():
                    pruned = True
            return pruned

        run = Tracker(sim, config, evaluators)
        train(sim, [run], [calling(judge, every=0), bar])
        progress = run.progress
        facts = {"status": "pruned" if pruned and not progress.diverged else progress.status}
        found = {"rounds_run": len(progress.rows), "best_round": progress.best_round} | choose_automatic(run)
        scores = {f"val_{name}": x for name, x in progress.validation.items()}
        return _NO_SCORE if progress.diverged else config.merit(progress.validation), facts | found | scores, pruned


def _warnings(space: Space, values: Layer, facts: dict[str, Any], config: Config) -> list[str]:
    if outside := [key for key, axis in space.items() if key not in values or values[key] not in axis]:
        warnings = [f"Warning: the winner is the preset, whose {' and '.join(outside)} lies outside the space."]
    else:
        warnings = [
            f"Warning: the best {key} lies at the {edge} edge of {axis}. Widen the space."
            for key, axis in space.items()
            if (edge := axis.edge(values[key])) and values[key] != 0
        ]
    if facts["best_round"] == config["rounds"] > 1 and not config.gives_last_round:
        warnings.append(
            f"Warning: the winner was still improving in its last round, {config['rounds']}. Give more rounds."
        )
    return warnings
