"""`fr.tune`."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import jax
import pandas as pd

from fedjax_rec.config.config import Config
from fedjax_rec.config.keys import KEYS
from fedjax_rec.config.resolver import ConfigSource, Layer, merged, resolve
from fedjax_rec.config.stored import CONFIG
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key
from fedjax_rec.reports.report import Report
from fedjax_rec.reports.tables import to_csv
from fedjax_rec.runs.loop import OnRounds, train
from fedjax_rec.runs.memory import check_memory
from fedjax_rec.runs.prepare import DataSource, MethodSource, gather_layers, make_simulator, prepare
from fedjax_rec.runs.progress import round_bar
from fedjax_rec.runs.tracking import Evaluators
from fedjax_rec.storage.folder import Folder, Output
from fedjax_rec.storage.identity import Identity
from fedjax_rec.studies.sweep.grid import Design, compile_groups, covering, describe
from fedjax_rec.studies.sweep.store import TUNING
from fedjax_rec.studies.sweep.sweep import run_sweep
from fedjax_rec.studies.sweep.table import SweepTable
from fedjax_rec.studies.tune.space import Choices, Space, default_space, parse_space


@dataclass(frozen=True, repr=False, eq=False)
class Tuning(Report):
    """What `fr.tune` returns.

    Attributes:
        trials: a row a trial, with its values, its `status` and its validation metrics.
        best: the winner's values.
        config: all the winner's keys.
        results: the winner's test runs, on seeds that no trial used.
        warnings: reasons to search further.
    """

    trials: pd.DataFrame
    best: dict[str, Any]
    config: dict[str, Any]
    results: SweepTable
    warnings: list[str]

    def _heading(self) -> str:
        values = {key: f"{x:.4g}" if isinstance(x, float) else x for key, x in self.best.items()}
        return f"{self.config['method']}, the best of {len(self.trials)} trials on validation: {describe(values)}"

    def _as_text(self) -> tuple[pd.DataFrame, list[str]]:
        text, notes = self.results._as_text()
        return text.drop(columns="best"), [*notes, *self.warnings]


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
        trials: how many in all. The first is the preset.
        seeds: the number of fresh seeds on which the winner is tested.
        out: a new folder for the study.
        resume: go on with the study in `out`. Several processes may do so at once.
        progress: whether to show a progress bar; by default, in a terminal or a notebook.
        **keys: keys that override `config`.

    Returns:
        A report with the winner's keys in `best`, the `trials`, and the winner's test runs in `results`.

    Examples:
        >>> fr.tune("fedmf", data, space={"client.lr": (0.3, 10, "log")}, trials=3, seeds=1, rounds=5).best
    """
    from fedjax_rec.studies.tune.study import Study  # Optuna is slow to import

    trials, seeds = (Key(1, least=1, most=100_000).check(*pair) for pair in (("trials", trials), ("seeds", seeds)))
    if jax.process_count() > 1:
        raise InputError(
            "A tuning does not take --hosts. Start it on each machine, with one shared --out and --resume."
        )
    layers = gather_layers(method, data, config, keys)
    given = merged(layers)
    layers = [{key: x for key, x in layer.items() if key != "space"} for layer in layers]
    base, dataset = prepare(layers, data)
    axes = parse_space(given.get("space", default_space(base, given)) if space is None else space, layers)
    record = {
        "identity": asdict(base.identity(base.data_identity(dataset))),
        "space": {k: str(x) for k, x in axes.items()},
    }
    with Output.locked(out, resume, wait=resume) as output:
        _begin(output, record, resume)
    first = {key: base.values[key] for key, axis in axes.items() if base.values.get(key) in axis}
    with output.writing():
        study = Study(output.path, axes, first, base["seed"], base["rounds"])

    run = _Trials(layers, axes, dataset, seeds)
    with round_bar(max(trials - len(study.finished()), 0) * base["rounds"], progress) as on_rounds:
        while len(study.finished()) < trials:
            with study.next_trial(trials) as trial:
                if trial:
                    study.tell(trial, *run(trial, on_rounds))
            with study.alone():
                output.write("trials.csv", to_csv(study.table()))
                others = [] if trial else study.running()
            for number in others[:1]:
                study.wait(number)

    with study.alone():
        table = study.table()
        if not len(sound := table[table["status"] == "ok"]):
            raise InputError(f"All {len(table)} trials diverged. Search lower learning rates.")
        number = sound["trial"][sound[f"val_{base.selection}"].idxmax()]
        [winner] = [trial for trial in study.finished() if trial.number == number]
        design, name = Design([*layers, winner.params]), f"winner-{number}"
        fresh = range(base["seed"] + 1, base["seed"] + 1 + seeds)
        source = dataset if isinstance(data, str | os.PathLike | None) else data
        with Output.locked(output.path and output.path / name) as own:
            results = run_sweep(own, design, source, fresh, True, 1, progress)
        best = design.settings[0].config.replace(dataset.config)
        output.write(CONFIG, best.to_toml())
        output.write("results.csv", to_csv(results))
        output.write_record(TUNING, record | {"winner": name})
    return Tuning(table, winner.params, best.values, results, _warnings(axes, winner, best))


def _begin(output: Output, record: dict[str, Any], resume: bool) -> None:
    if not (output.path and resume and output.has(TUNING.record)):
        output.check_unused([TUNING.record] if resume else [])
        output.write_record(TUNING, record)
        return
    stored = TUNING.read(output.path)
    difference = Identity(**stored["identity"]).difference(Identity(**record["identity"]), KEYS, ["data.source"])
    if difference or stored["space"] != record["space"]:
        difference = difference or f"its space is {describe(stored['space'])}, not {describe(record['space'])}"
        raise InputError(f"Cannot resume the tuning in {output.path}: {difference}.")


class _Trials:
    """Trains trials. Those that differ only in traced numbers share a simulator, and so a compilation."""

    def __init__(self, layers: list[Layer], space: Space, data: Dataset, seeds: int) -> None:
        self._layers, self._data, self._seeds = layers, data, seeds
        self._kept: Any = None  # the last configuration, its simulator and its evaluators
        self._ends = [
            {key: x} for key, axis in space.items() for x in (axis if isinstance(axis, Choices) else [axis.high])
        ]

    def __call__(self, trial: Any, on_rounds: OnRounds) -> tuple[float, dict[str, Any], bool]:
        """Its score, its row of the table, and whether it was stopped for being poor."""
        try:
            config = resolve([*self._layers, trial.params])
            check_memory(config, self._data)
        except InputError as error:  # values that are each allowed, but not together
            return 0.0, {"status": "refused", "reason": str(error)}, False
        if self._kept is None or len(compile_groups([self._kept[0], config])) > 1:
            cover = covering([config, *(config.replace(end) for end in self._ends)])
            sim = make_simulator(cover, self._data, runs=self._seeds)
            self._kept = config, sim, Evaluators(sim, self._data, [config] * self._seeds)
        _, sim, evaluators = self._kept
        poor: list[int] = []

        def judge(row: dict[str, float]) -> bool:
            if (score := row.get(f"val_{config.selection}")) is not None:
                trial.report(score, row["round"])
                poor.extend([1] if row["round"] < config["rounds"] and trial.should_prune() else [])
            return bool(poor)

        [run] = train(sim, [config], evaluators, on_rounds, callback=judge, batched=True)
        progress = run.progress
        facts = {"status": "diverged" if progress.diverged else "pruned" if poor else "ok"}
        found = {"rounds_run": len(progress.history), "best_round": progress.best_round} | run.chosen
        scores = {f"val_{name}": x for name, x in progress.validation.items()}
        return 0.0 if progress.diverged else progress.validation[config.selection], facts | found | scores, bool(poor)


def _warnings(space: Space, winner: Any, config: Config) -> list[str]:
    warnings = [
        f"Warning: the best {key} lies at the {edge} edge of {axis}. Widen the space."
        for key, axis in space.items()
        if (edge := axis.edge(winner.params[key])) and winner.params[key] != 0
    ]
    if winner.user_attrs["facts"]["best_round"] == config["rounds"] > 1:
        warnings.append(
            f"Warning: the winner was still improving in its last round, {config['rounds']}. Give more rounds."
        )
    return warnings
