"""`fr.tune`."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
    gather_layers,
    loaded,
)
from fedjax_rec.runs.training.listeners import Listener, listening
from fedjax_rec.runs.training.loop import After, round_bar
from fedjax_rec.storage import TUNING, Folder, Identity, Output, tuning_record

from ..sweep.grid import Design, describe
from ..sweep.sweep import check_workers, run_sweep
from ..sweep.table import SweepTable
from ..workers.dispatch import Dispatcher, Job
from ..workers.pools import Pool, opened_pool
from .space import Space, default_space, parse_space

if TYPE_CHECKING:
    from .study import Study
    from .trials import Trials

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
    workers: int = 0,
    executor: Executor | None = None,
    scheduler: str | None = None,
    callback: Listener | None = None,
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
        workers: as in `fr.sweep`. So many trials are drawn at once, so the search depends on their number.
        executor: as in `fr.sweep`.
        scheduler: as in `fr.sweep`.
        callback: as in `fr.sweep`. A trial's name is such as `trial 3`, and that of the winner's runs is the method's.
        progress: whether to show a progress bar; by default, in a terminal or a notebook.
        **keys: keys that override `config`.

    Returns:
        A report with the winner's keys in `best`, the `trials`, and the winner's test runs in `results`.

    Examples:
        >>> fr.tune("fedmf", data, space={"client.lr": (0.3, 10, "log")}, trials=3, seeds=1, rounds=5).best
    """
    trials, seeds = (Key(1, least=1, most=100_000).check(*pair) for pair in (("trials", trials), ("seeds", seeds)))
    if jax.process_count() > 1:
        raise InputError(
            "A tuning does not take --hosts. Start it on each machine, with one shared --out and --resume."
        )
    with listening(callback), opened_pool(workers, executor, scheduler) as pool:
        return _tuned(
            gather_layers(method, data, config, keys), data, space, trials, seeds, out, resume, progress, pool
        )


def _tuned(
    layers: list[Layer],
    data: DataSource,
    space: Mapping[str, Any] | None,
    trials: int,
    seeds: int,
    out: Folder | None,
    resume: bool,
    progress: bool | None,
    pool: Pool | None,
) -> Tuning:
    from .study import Study  # Optuna is slow to import
    from .trials import Trials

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
        check_workers(pool, base, dataset)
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

    run = Trials([*layers, {"seed": record["search_seed"]}], axes, dataset, seeds)
    trials = study.limit(trials)
    to_come = max(trials - len(study.finished()), 0) * base["rounds"]
    with round_bar(to_come, progress) as bar, output.writing():
        _search(study, trials, run, pool, output, bar)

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
            results = run_sweep(own, design, source, fresh, True, 1, progress, pool=pool)
        best = design.settings[0].config.replace(dataset.config)
        output.write(CONFIG, best.to_toml())
        output.write("results.csv", to_csv(results))
        TUNING.write(output, record | {"winner": name})
    return Tuning(table, values, best.values, results, _warnings(axes, values, winner.user_attrs["facts"], best))


def _search(study: "Study", total: int, run: "Trials", pool: Pool | None, output: Output, bar: After) -> None:
    """Workers get their trials in waves, so that a search does not depend on which of them ends first."""
    from .trials import refused

    dispatcher = pool and Dispatcher(pool, run)
    while len(study.finished()) < total:
        with ExitStack() as held:
            drawn = [held.enter_context(study.next_trial(total)) for _ in range(max(pool.places(), 1) if pool else 1)]
            wave = {trial.number: trial for trial in drawn if trial}
            jobs = [Job(f"trial {number}", "trials", study.asked(trial)) for number, trial in wave.items()]
            for job, tried in dispatcher.results(jobs) if dispatcher else ((x, run(x.content, [bar])) for x in jobs):
                study.tell(wave[job.content.number], tried or refused("it killed its worker twice."))
                if dispatcher and tried:
                    bar.do((), None, tried.facts.get("rounds_run", 0))  # type: ignore[arg-type]
        with study.alone():
            output.write("trials.csv", to_csv(study.table()))
            others = [] if wave else study.running()
        for number in others[:1]:
            study.wait(number)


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
