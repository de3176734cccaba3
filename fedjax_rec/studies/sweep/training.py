"""Train a sweep's runs, in this process or on a worker."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Simulator, budgets
from fedjax_rec.runs.planning import estimate, open_data
from fedjax_rec.runs.results.files import rank_columns
from fedjax_rec.runs.results.result import Result
from fedjax_rec.runs.training.ending import result_of
from fedjax_rec.runs.training.loop import After, train
from fedjax_rec.runs.training.tracking import Evaluators, Tracker

from .grid import covering, data_keys, families
from .sharing import simulator
from .store import Finished, RunId


class Inspection(NamedTuple):
    """More columns for each run, measured while its state is still at hand."""

    name: str
    measure: Callable[[Result], dict[str, Any]]
    bytes: Callable[[Config, Dataset | None], float]  # the memory that it takes. It refuses what it cannot measure


class Group(NamedTuple):
    """Runs that share one simulator. Those of a family share its compilation too."""

    family: int
    member: int
    runs: list[RunId]


@dataclass
class Training:
    """A sweep's settings and data, and the simulator that it used last."""

    configs: Mapping[int, Config]  # by place
    names: Mapping[int, str]
    files: Mapping[Any, Dataset]  # by their keys. Generated data is made where it is needed
    source: Dataset | None
    seeds: int
    together: int
    inspection: Inspection | None

    def __post_init__(self) -> None:
        places = list(self.configs)
        self._families = [[[places[i] for i in group] for group in x] for x in families(list(self.configs.values()))]
        self._family: tuple[int, Config, list[Dataset]] | None = None
        self._member: tuple[tuple[int, int], Simulator, Evaluators] | None = None

    def groups(self, missing: Sequence[RunId]) -> Iterator[Group]:
        for family, members in enumerate(self._families):
            for member, places in enumerate(map(set, members)):
                if runs := [run for run in missing if run[0] in places]:
                    yield Group(family, member, runs)

    def batches(self, group: Group, size: int) -> Iterator[Group]:
        """Of at most `size` runs, which may be vmapped."""
        for alike in self._by_schedule(group):
            yield from (group._replace(runs=alike[start : start + size]) for start in range(0, len(alike), size))

    def __call__(self, batch: Group) -> list[Finished]:
        """A worker's job."""
        return list(self._trained(batch, len(batch.runs), []))

    def here(self, group: Group, bar: After) -> Iterator[Finished]:
        """In batches of one size, so that the round compiles once."""
        cover, sim, evaluators = self._ready(group)
        size = _batch_size(sim, cover, evaluators.data, min(map(len, self._by_schedule(group))), self.together)
        for batch in self.batches(group, size):
            yield from self._trained(batch, size, [bar])

    def _by_schedule(self, group: Group) -> list[list[RunId]]:
        schedules = defaultdict(list)
        for run in group.runs:
            config = self.configs[run[0]]
            schedules[config["rounds"], config["eval.every"]].append(run)
        return list(schedules.values())

    def _trained(self, batch: Group, size: int, after: list[After]) -> Iterator[Finished]:
        _, sim, evaluators = self._ready(batch)
        trackers = [
            Tracker(sim, self.configs[place].replace({"seed": seed}), evaluators, name=self.names[place])
            for place, seed in batch.runs
        ]
        train(sim, trackers, after, size)
        for run in batch.runs:
            yield self._finished(run, result_of(trackers.pop(0)))  # so that no state outlives its result

    def _finished(self, run: RunId, result: Result) -> Finished:
        measured = {self.inspection.name: self.inspection.measure(result)} if self.inspection else {}
        keys = result.config | dict(result.data.config)
        return Finished(run, keys, result.summary() | measured, rank_columns(result), result.history)

    def _ready(self, group: Group) -> tuple[Config, Simulator, Evaluators]:
        members = [[self.configs[place] for place in places] for places in self._families[group.family]]
        if not self._family or self._family[0] != group.family:
            self._family = self._member = None  # freed before the next is made
            datasets = [self.files.get(data_keys(x[0])) or open_data(x[0].values, self.source) for x in members]
            self._family = group.family, covering([config for member in members for config in member]), datasets
        _, cover, datasets = self._family
        if not self._member or self._member[0] != group[:2]:
            self._member = None
            data = datasets[group.member]
            sim = simulator(cover, datasets, data, runs=len(members[0]) * self.seeds)
            self._member = group[:2], sim, Evaluators(sim, data, members[group.member] * self.seeds)
        return cover, *self._member[1:]


def _batch_size(sim: Simulator, config: Config, data: Dataset, runs: int, asked: int) -> int:
    size = int(np.clip(asked or budgets().rows_together // sim.rows, 1, runs))
    while size > 1 and not estimate(config, data, size).fits():
        size //= 2
    size = int(process_allgather(np.array(size)).min())
    return -(-runs // -(-runs // size))  # as few batches, with the least padding
