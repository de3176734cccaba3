"""One compiled round for settings that differ only in their number of clients.

Each gets a simulator with room for the largest. The round's loops have traced lengths, so empty room costs little.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Simulator, class_bounds, overrides
from fedjax_rec.runs.planning.prepare import make_simulator
from fedjax_rec.runs.planning.vetting import own_classes


def simulators(config: Config, datasets: Sequence[Dataset], runs: int) -> Iterator[Simulator]:
    """One for each data set, each made when it is asked for. There will be so many `runs` on each."""
    if len(datasets) == 1 or len({data.items for data in datasets}) > 1 or not _may_trace_clients(config, datasets[0]):
        yield from (make_simulator(config, data, runs=runs) for data in datasets)
        return
    largest = config.bind(max(datasets, key=lambda data: data.users))
    sizes = [data.train.sizes for data in datasets]
    bounds = class_bounds(np.concatenate(sizes), largest, rounds=runs * config["rounds"])
    for data in datasets:
        plan = replace(largest, numbers={**config.bind(data).numbers, "clients": data.users})
        yield Simulator.create(plan, data, bounds, config.probes, config.chances(data), peers=datasets)


def _may_trace_clients(config: Config, data: Dataset) -> bool:
    """A user's code may shape an array by the number of clients, as records, fake clients and kept uploads do."""
    plan = config.bind(data)
    shaped = plan.on_silos or plan.storage.records or plan.aggregator.keeps_uploads or len(plan.populations) > 1
    follows_the_data = plan.reads or plan.task.rated  # in its features, or in the range of its ratings
    return not (shaped or follows_the_data or own_classes(config) or overrides(config.method, "fit"))
