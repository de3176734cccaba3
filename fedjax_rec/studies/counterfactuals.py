"""`fr.counterfactuals`: variants of one run on the same random numbers, and the paths of p in them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config import Config, ConfigSource, as_layer, find_method, merged, resolve, value_of
from fedjax_rec.data import Dataset
from fedjax_rec.engine import State, host_memory
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import Layer
from fedjax_rec.reports import Figure, Report, TableAndNotes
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
from fedjax_rec.theory import schedules

_SAME_FOR_ALL = ("seed", "rounds", "model.dim", "data.")


@dataclass(frozen=True, repr=False, eq=False)
class Counterfactuals(Report):
    """Each variant's result, and its path: p after each round, as `[rounds, users, dim]`."""

    results: dict[str, Result]
    paths: dict[str, np.ndarray]

    def distance(self, a: str, b: str) -> pd.Series:
        """The mean over clients of ‖p in a - p in b‖ after each round, for as long as neither diverged."""
        for name in {a, b} - self.paths.keys():
            raise InputError(f"No variant {name!r}. {nearest(name, self.paths)}")
        means = [np.linalg.norm(x - y, axis=1).mean() for x, y in zip(self.paths[a], self.paths[b], strict=False)]
        return pd.Series(means, pd.RangeIndex(1, len(means) + 1, name="round"), name=f"{a} to {b}")

    def plot(self, reference: str) -> Figure:
        """Each variant's distance from the `reference`, and its validation score."""
        from .theory_plots import distances

        return distances({name: self.distance(name, reference) for name in self.paths}, self.results, reference)

    def table(self) -> pd.DataFrame:
        """Each variant's test metrics."""
        rows = {
            name: {"protocol": r.config["protocol"], "status": r.status} | r.test for name, r in self.results.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index")

    def as_text(self) -> TableAndNotes:
        return self.table().round(4).reset_index(names="variant"), []


def counterfactuals(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    variants: Mapping[str, Mapping[str, Any]],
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
        progress: whether to show a progress bar; by default, in a terminal or a notebook.
        **keys: keys that override `config`.

    Returns:
        A report with `results` by name, `distance(a, b)` as `[rounds]`, and `plot(reference)`.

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
    size = 4 * len(configs) * first["rounds"] * dataset.users * first["model.dim"]
    if 2 * size > host_memory():
        raise InputError(f"The paths of p would take {size / 1e9:,.1f} GB. Use fewer rounds, variants or clients.")
    results = {}
    paths = {}
    with round_bar(len(configs) * first["rounds"], progress) as bar:
        for name, resolved in configs.items():
            results[name], paths[name] = _follow(resolved, dataset, bar)
    return Counterfactuals(results, paths)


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
