"""`fr.sweep` and `fr.load_sweep`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.config.config import Config
from fedjax_rec.config.resolver import ConfigSource, Layer, seed_list
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.data.sources.opening import SYNTHETIC
from fedjax_rec.engine.batching.devices import make_mesh
from fedjax_rec.engine.hardware import budgets
from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key
from fedjax_rec.runs.journal import log
from fedjax_rec.runs.loop import Evaluators, OnRounds, train
from fedjax_rec.runs.memory import check_generator_memory, check_memory, estimate
from fedjax_rec.runs.prepare import DataSource, MethodSource, gather_layers, make_simulator, open_data
from fedjax_rec.runs.progress import round_bar
from fedjax_rec.runs.result import Result
from fedjax_rec.runs.result_files import rank_columns
from fedjax_rec.storage.folder import Folder, Output
from fedjax_rec.studies.sweep.grid import compile_groups, covering, data_keys, expand
from fedjax_rec.studies.sweep.reports import save_reports, save_results
from fedjax_rec.studies.sweep.store import SWEEP, Plan, Record, RunId, read_runs, save_run
from fedjax_rec.studies.sweep.table import SweepTable


class Inspection(NamedTuple):
    """More columns for each run, measured while its state is still at hand."""

    name: str
    measure: Callable[[Result], dict[str, Any]]
    bytes: Callable[[Config, int], float]  # the memory that it takes, for so many items


def sweep(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    grid: Mapping[str, Any] | None = None,
    seeds: int | Iterable[int] = 1,
    out: Folder | None = None,
    resume: bool = False,
    together: int = 0,
    progress: bool | None = None,
    **keys: Any,
) -> SweepTable:
    """Run every combination of the `grid`'s values with each seed. The other arguments are `fr.run`'s.

    `seeds` is a count or a list. Each run is saved in `out` as it ends, and `resume` runs only those missing
    there. `together` is the number of runs to vmap; 0 chooses by the device, the data and the memory.
    """
    with Output.locked(out, resume) as output:
        return run_sweep(
            output, gather_layers(method, data, config, keys), data, grid, seeds, resume, together, progress
        )


def run_sweep(
    output: Output,
    layers: Sequence[Layer],
    data: DataSource,
    grid: Mapping[str, Any] | None,
    seeds: int | Iterable[int],
    resume: bool,
    together: int,
    progress: bool | None,
    inspection: Inspection | None = None,
) -> SweepTable:
    together, resumed = Key(0).check("together", together), resume and output.has(SWEEP.record)
    if not resumed:
        output.check_unused([SWEEP.record] if resume else [])
    names, configs = expand(layers, {} if grid is None else grid)
    if data is not None and not isinstance(data, str | os.PathLike | Dataset) and "data.source" in names:
        raise InputError("The grid names data sets, so a DataFrame or a matrix cannot be passed as well.")
    seeds = seed_list(seeds, configs[0]["seed"])
    groups = compile_groups(configs)
    files = _open_files([covering([configs[i] for i in group]) for group in groups], data, inspection)
    fingerprints = [c.data_identity(files[data_keys(c)]) if data_keys(c) in files else None for c in configs]
    code = [config.identity().code for config in configs]
    plan = Plan(names, [c.values for c in configs], fingerprints, code, seeds, inspection.name if inspection else "")

    records = _resumed(output.path, plan) if output.path and resumed else {}
    output.check_hosts_agree(len(records))
    output.write_record(SWEEP, asdict(plan))

    missing = [run for run in plan.runs() if run not in records]
    with round_bar(sum(configs[setting]["rounds"] for setting, _ in missing), progress) as on_rounds:
        for group in groups:
            runs = {(i, seed): configs[i].replace({"seed": seed}) for i, seed in missing if i in group}
            if not runs:
                continue
            cover = covering([configs[i] for i in group])
            data = files.get(data_keys(cover)) or open_data(cover.values, data)
            sim = make_simulator(cover, data, runs=len(group) * len(seeds))
            for run, result in _train_group(sim, runs, cover, data, together, on_rounds):
                summary = result.summary() | ({inspection.name: inspection.measure(result)} if inspection else {})
                records[run] = Record.of(summary, rank_columns(result))
                if output.mine:
                    save_run(output.mine, run, runs[run].replace(data.config), result, summary)
                    save_results(SweepTable._of(plan, records), output)
                del result  # its state must not outlive it into the next run
            del sim
    table = SweepTable._of(plan, records)
    if output.mine:
        save_reports(table, output, len(names))
    return table


def load_sweep(path: str | os.PathLike[str]) -> SweepTable:
    """The runs that a sweep has finished in this folder."""
    plan = Plan.read(Path(path))
    records = read_runs(Path(path), plan)
    if not records:
        raise InputError(f"{path} has no finished run yet.")
    return SweepTable._of(plan, records)


def _open_files(configs: Sequence[Config], source: DataSource, inspection: Inspection | None) -> dict[Any, Dataset]:
    """Refuse, before any run, whatever cannot be read or cannot fit. `synthetic` is made later, when needed."""
    files: dict[Any, Dataset] = {}
    for config in configs:
        keys = data_keys(config)
        make_mesh(config["devices"])
        if config["data.source"] != SYNTHETIC and keys not in files:
            files[keys] = open_data(config.values, source)
        if config.values.get("client.half_life"):
            (files.get(keys) or open_data(config.values | {"data.clients": 1}, None)).ages()
        items = files[keys].items if keys in files else config["data.items"]
        check_memory(config, files.get(keys), extra=inspection.bytes(config, items) if inspection else 0)
        if config["data.source"] == SYNTHETIC:
            check_generator_memory(config.values)
    return files


def _resumed(path: Path, plan: Plan) -> dict[RunId, Record]:
    if difference := plan.difference(stored := Plan.read(path)):
        raise InputError(f"Cannot resume the sweep in {path}: {difference}.")
    if not any(stored.code) and any(code["digests"] for code in plan.code):
        log.warning("%s has format 1, which does not say whose code made its runs. Make sure that it was this.", path)
    return read_runs(path, plan)


def _train_group(
    sim: Simulator, runs: Mapping[RunId, Config], cover: Config, data: Dataset, together: int, on_rounds: OnRounds
) -> Iterator[tuple[RunId, Result]]:
    """Train runs that share one simulator, in batches of one size, so that the round compiles once."""
    evaluators = Evaluators(sim, data, list(runs.values()))
    schedules: dict[tuple[int, int], list[RunId]] = {}
    for run, config in runs.items():
        schedules.setdefault((config["rounds"], config["eval.every"]), []).append(run)
    size = _batch_size(sim, cover, data, min(map(len, schedules.values())), together)
    for alike in schedules.values():
        for start in range(0, len(alike), size):
            batch = alike[start : start + size]
            configs = [runs[run] for run in batch]
            yield from zip(batch, train(sim, configs, evaluators, on_rounds, size), strict=True)


def _batch_size(sim: Simulator, config: Config, data: Dataset, runs: int, asked: int) -> int:
    size = int(np.clip(asked or budgets().rows_together // sim.rows, 1, runs))
    while size > 1 and not estimate(config, data, size).fits():
        size //= 2
    size = int(process_allgather(np.array(size)).min())
    return -(-runs // -(-runs // size))  # as few batches, with the least padding
