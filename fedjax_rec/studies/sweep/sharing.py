"""One compiled round for settings that differ only in their number of clients.

Each gets a simulator with room for the largest. The round's loops have traced lengths, so empty room costs little.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Simulator, class_bounds, overrides
from fedjax_rec.runs.planning.prepare import make_simulator
from fedjax_rec.runs.planning.vetting import own_classes


def simulator(config: Config, datasets: Sequence[Dataset], data: Dataset, runs: int) -> Simulator:
    """For `data`, which is one of the `datasets`. There will be so many `runs` on each."""
    if len(datasets) == 1 or len({x.items for x in datasets}) > 1 or not _may_trace_clients(config, datasets[0]):
        return make_simulator(config, data, runs=runs)
    largest = config.bind(max(datasets, key=lambda x: x.users))
    bounds = class_bounds(np.concatenate([x.train.sizes for x in datasets]), largest, rounds=runs * config["rounds"])
    plan = replace(largest, numbers={**config.bind(data).numbers, "clients": data.users})
    return Simulator.create(plan, data, bounds, config.probes, config.chances(data), peers=datasets)


def _may_trace_clients(config: Config, data: Dataset) -> bool:
    """A user's code may shape an array by the number of clients, as records, fake clients and kept uploads do."""
    plan = config.bind(data)
    shaped = plan.on_silos or plan.storage.records or plan.aggregator.keeps_uploads or len(plan.populations) > 1
    follows_the_data = plan.reads or plan.task.rated  # in its features, or in the range of its ratings
    return not (shaped or follows_the_data or own_classes(config) or overrides(config.method, "fit"))
