"""`fr.counterfactuals`: variants of one run on the same random numbers, and the paths of p in them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config import Config, ConfigSource, as_layer, find_method, merged, resolve, seed_list, value_of
from fedjax_rec.data import Dataset
from fedjax_rec.engine import State, host_memory
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import Layer
from fedjax_rec.reports import Figure, Report, TableAndNotes, to_csv
from fedjax_rec.runs.planning import (
    DataSource,
    MethodSource,
    check_memory,
    check_new_run,
    gather_layers,
    make_simulator,
    open_data,
)
from fedjax_rec.runs.results.result import Result
from fedjax_rec.runs.training.ending import result_of
from fedjax_rec.runs.training.loop import After, round_bar, train
from fedjax_rec.runs.training.tracking import Evaluators, Tracker
from fedjax_rec.storage import Folder, Output
from fedjax_rec.theory import schedules

_SAME_FOR_ALL = ("seed", "rounds", "model.dim", "data.")


@dataclass(frozen=True, repr=False, eq=False)
class Counterfactuals(Report):
    """Each variant's result, and its path: p after each round, as `[rounds, users, dim]`.

    `results` and `paths` are the first seed's. `later` has the report of each further seed.
    """

    results: dict[str, Result]
    paths: dict[str, np.ndarray]
    later: tuple["Counterfactuals", ...] = ()

    def distances(self, a: str, b: str) -> pd.DataFrame:
        """`[rounds, seeds]`: the mean over clients of ‖p in a - p in b‖, for as long as neither diverged."""
        for name in {a, b} - self.paths.keys():
            raise InputError(f"No variant {name!r}. {nearest(name, self.paths)}")
        columns = {}
        for runs in (self, *self.later):
            means = [np.linalg.norm(x - y, axis=1).mean() for x, y in zip(runs.paths[a], runs.paths[b], strict=False)]
            columns[runs.results[a].config["seed"]] = pd.Series(means, range(1, len(means) + 1))
        return pd.DataFrame(columns).dropna().rename_axis(index="round", columns="seed")

    def distance(self, a: str, b: str) -> pd.Series:
        """The mean of `distances` over the seeds."""
        return self.distances(a, b).mean(axis=1).rename(f"{a} to {b}")

    def plot(self, reference: str) -> Figure:
        """Each variant's distance from the `reference`, and its validation score."""
        from .theory_plots import distances

        by_seed = {name: self.distances(name, reference) for name in self.paths}
        return distances(by_seed, [runs.results for runs in (self, *self.later)], reference)

    def plot_paths(self, users: Sequence[object] | str | None = None) -> Figure:
        """The path of some users' p in each variant, with the first seed.

        `users` are ids. By default they are those with a short, a middling and a long history.
        """
        from .theory_plots import projected_paths

        data = next(iter(self.results.values())).data
        numbers = {name: i for i, name in enumerate(data.user_ids)}
        if users is None:
            by_length = np.argsort(data.train.sizes, kind="stable")
            users = list(data.user_ids[by_length[[data.users // 10, data.users // 2, data.users * 9 // 10]]])
        ids = list(map(str, np.atleast_1d(np.asarray(users, object))))
        for name in set(ids) - numbers.keys():
            raise InputError(f"The data has no user {name!r}.")
        return projected_paths(self.paths, self.results, {name: numbers[name] for name in ids})

    def by_seed(self) -> pd.DataFrame:
        """A row of test metrics for each seed and variant."""
        return pd.DataFrame(
            {"variant": name, "seed": x.config["seed"], "protocol": x.config["protocol"], "status": x.status} | x.test
            for runs in (self, *self.later)
            for name, x in runs.results.items()
        )

    def table(self) -> pd.DataFrame:
        """Each variant's test metrics, as means over the seeds. Its status is `ok` only if every seed's is."""
        rows = self.by_seed().drop(columns="seed").groupby("variant", sort=False)
        words = rows[["protocol", "status"]].min()  # `diverged` comes before `ok`
        return words.join(rows.mean(numeric_only=True)).rename_axis(None)

    def save(self, output: Output) -> None:
        reference = next(iter(self.paths))
        by_variant = {name: self.distances(name, reference).stack() for name in self.paths}
        output.write("counterfactuals.csv", to_csv(self.by_seed()))
        output.write("distances.csv", to_csv(pd.concat(by_variant, names=["variant"]).reset_index(name="distance")))
        output.plot("distances.png", partial(self.plot, reference))
        output.plot("paths.png", self.plot_paths)

    def as_text(self) -> TableAndNotes:
        notes = [f"Means over {1 + len(self.later)} seeds. by_seed() has each one's."] if self.later else []
        return self.table().round(4).reset_index(names="variant"), notes


def counterfactuals(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    variants: Mapping[str, Mapping[str, Any]],
    seeds: int | Iterable[int] = 1,
    out: Folder | None = None,
    progress: bool | None = None,
    **keys: Any,
) -> Counterfactuals:
    """Run variants of one run with the same start, cohorts and samples.

    Args:
        method: as in `fr.run`.
        data: as in `fr.run`.
        config: as in `fr.run`.
        variants: a few keys by a name. Beside the usual ones they may be `aggregation.start`, `aggregation.anneal` and
            `calibration.start`. A start may be "never".
        seeds: a count, or a list.
        out: a new folder. It gets counterfactuals.csv with the test metrics, distances.csv with each variant's distance
            from the first, and two plots.
        progress: whether to show a progress bar; by default, in a terminal or a notebook.
        **keys: keys that override `config`.

    Returns:
        A report with `results` by name, `distance(a, b)` as `[rounds]`, `plot(reference)` and `plot_paths()`.

    Examples:
        >>> variants = {"alone": {"aggregation.start": "never"}, "as is": {}}
        >>> fr.counterfactuals("fedmf", data, variants=variants, rounds=3).distance("alone", "as is")
    """
    layers = gather_layers(method, data, config, keys)
    if not variants or not isinstance(variants, Mapping):
        raise InputError("Name at least one variant, such as {'alone': {'aggregation.start': 'never'}}.")
    configs = {name: _resolve_variant(layers, as_layer(variant)) for name, variant in variants.items()}
    first = next(iter(configs.values()))
    dataset = open_data(first.values, data)
    configs = {name: resolved.sized(dataset) for name, resolved in configs.items()}
    shapes = {}
    for name, resolved in configs.items():
        check_new_run(resolved, dataset)
        check_memory(resolved, dataset)
        storage = resolved.bind(dataset).storage
        if "p" not in storage:
            raise InputError(f"{resolved.method.name} has no user vector p whose path could be followed.")
        shapes[name] = storage["p"].declared.shape
    if len(set(shapes.values())) > 1:
        raise InputError(f"The variants' vectors p differ in length, so they have no distance: {shapes}.")
    seeds = seed_list(seeds, first["seed"])
    size = 4 * len(seeds) * len(configs) * first["rounds"] * dataset.users * first["model.dim"]
    if 2 * size > host_memory():
        raise InputError(
            f"The paths of p would take {size / 1e9:,.1f} GB. Use fewer rounds, seeds, variants or clients."
        )
    with Output.locked(out) as output, round_bar(len(seeds) * len(configs) * first["rounds"], progress) as bar:
        output.check_unused()
        reports = []
        for seed in seeds:
            results = {}
            paths = {}
            for name, resolved in configs.items():
                results[name], paths[name] = _follow(resolved.replace({"seed": seed}), dataset, bar)
            reports.append(Counterfactuals(results, paths))
        report = replace(reports[0], later=tuple(reports[1:]))
        if output.mine:
            report.save(output)
    return report


def _resolve_variant(layers: list[Layer], variant: Layer) -> Config:
    for key in variant:
        if key.startswith(_SAME_FOR_ALL):
            raise InputError(f"Variants share their start and their samples, so {key} must be set for all of them.")
    given = merged([*layers, variant])
    method: Any = find_method(value_of("method", given))
    if given.keys() & schedules.CALIBRATION_KEYS.keys():
        method = schedules.with_late_calibration(method)
    if given.keys() & schedules.AGGREGATION_KEYS.keys():
        method = schedules.with_aggregation_schedule(method)
    return resolve([*layers, variant, {"method": method}])


def _follow(config: Config, data: Dataset, bar: After) -> tuple[Result, np.ndarray]:
    sim = make_simulator(config, data)
    path = []

    def watch(runs: object, state: State, count: int) -> None:
        path.append(sim.private(state, ["p"])["p"])

    run = Tracker(sim, config, Evaluators(sim, data, [config]))
    train(sim, [run], [After(watch, every=1), bar])
    return result_of(run), np.stack(path)
