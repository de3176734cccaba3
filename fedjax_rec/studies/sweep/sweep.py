"""`fr.sweep` and `fr.load_sweep`."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.config import Config, ConfigSource, seed_list
from fedjax_rec.data import NOTHING_HELD_OUT, SYNTHETIC, Dataset, follows_from_keys
from fedjax_rec.engine import Simulator, budgets, make_mesh
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key
from fedjax_rec.runs.planning import (
    DataSource,
    MethodSource,
    check_generator_memory,
    check_memory,
    check_new_run,
    check_no_audit,
    estimate,
    gather_layers,
    open_data,
)
from fedjax_rec.runs.results.files import SUMMARY, rank_columns
from fedjax_rec.runs.results.result import Result
from fedjax_rec.runs.resume import StoredRun
from fedjax_rec.runs.training.ending import result_of
from fedjax_rec.runs.training.loop import After, round_bar, train
from fedjax_rec.runs.training.tracking import Evaluators, Tracker
from fedjax_rec.storage import RUN, SWEEP, TUNING, Folder, Output

from .grid import Design, compile_groups, covering, data_keys, families
from .growing import grown, stored_keys
from .runs import Sweep
from .sharing import simulators
from .store import Outline, Record, RunId, read_runs, save_run
from .table import SweepTable, save_reports, save_results


class Inspection(NamedTuple):
    """More columns for each run, measured while its state is still at hand."""

    name: str
    measure: Callable[[Result], dict[str, Any]]
    bytes: Callable[[Config, Dataset | None], float]  # the memory that it takes. It refuses what it cannot measure


def sweep(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    grid: Mapping[str, Any] | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    seeds: int | Iterable[int] = 1,
    out: Folder | None = None,
    resume: bool = False,
    together: int = 0,
    progress: bool | None = None,
    **keys: Any,
) -> SweepTable:
    """Run every combination of the grid's values with each seed.

    Args:
        method: as in `fr.run`.
        data: as in `fr.run`.
        config: as in `fr.run`.
        grid: a list of values for each key.
        settings: keys by a name. Each is crossed with the grid, may have another method, and may have a `grid` of its
            own.
        seeds: a count, or a list.
        out: a new folder, in which each run is saved as it ends.
        resume: run only what `out` lacks. New values, settings and seeds may be given.
        together: the number of runs to vmap; 0 chooses by the device, the data and the memory.
        progress: whether to show a progress bar; by default, in a terminal or a notebook.
        **keys: keys that override `config`.

    Examples:
        >>> fr.sweep("fedmf", data, grid={"client.lr": [1.0, 3.0]}, seeds=2, rounds=5).best()
    """
    with Output.locked(out, resume) as output:
        design = Design(gather_layers(method, data, config, keys), grid, settings)
        return run_sweep(output, design, data, seeds, resume, together, progress)


def run_sweep(
    output: Output,
    design: Design,
    data: DataSource,
    seeds: int | Iterable[int],
    resume: bool,
    together: int,
    progress: bool | None,
    inspection: Inspection | None = None,
) -> SweepTable:
    together = Key(0).check("together", together)
    resumed = SWEEP.resumed(output, resume)
    stored = resumed and Outline.read(resumed)
    if stored:
        design.inherit(partial(stored_keys, stored, design))
    configs = [setting.config for setting in design.settings]
    renamed = "data.source" in design.keys or any("data.source" in keys for keys in design.named.values())
    if renamed and data is not None and not isinstance(data, str | os.PathLike | Dataset):
        raise InputError("The grid or a setting names a data set, so a DataFrame or a matrix cannot be passed as well.")
    seeds = seed_list(seeds, configs[0]["seed"])
    files = _open_files([covering([configs[i] for i in group]) for group in compile_groups(configs)], data, inspection)
    configs = [config.sized(files.get(data_keys(config))) for config in configs]
    identities = [config.identity(files.get(data_keys(config))) for config in configs]
    outline = Outline(
        keys=design.keys,
        names=[setting.name for setting in design.settings],
        settings=[config.values for config in configs],
        fingerprints=[identity.data for identity in identities],
        code=[identity.code for identity in identities],
        seeds=seeds,
        inspection=inspection.name if inspection else "",
    )
    places = list(range(len(configs)))
    records = {}
    if resumed and stored:
        outline, places = grown(resumed, stored, outline, design)
        records = read_runs(resumed, outline)
    for place, config in zip(places, configs, strict=True):
        if any((place, seed) not in records for seed in seeds):
            check_new_run(config, files.get(data_keys(config)))
    output.check_hosts_agree(len(records))
    SWEEP.write(output, asdict(outline))

    missing = [(i, seed) for i, place in enumerate(places) for seed in seeds if (place, seed) not in records]
    with round_bar(sum(configs[setting]["rounds"] for setting, _ in missing), progress) as bar:
        for family in families(configs):
            to_run = [
                {(places[i], seed): configs[i].replace({"seed": seed}) for i, seed in missing if i in group}
                for group in family
            ]
            if not any(to_run):
                continue
            cover = covering([configs[i] for group in family for i in group])
            firsts = [configs[group[0]] for group in family]
            datasets = [files.get(data_keys(config)) or open_data(config.values, data) for config in firsts]
            sims = simulators(cover, datasets, runs=len(family[0]) * len(seeds))
            for runs, dataset, sim in zip(to_run, datasets, sims, strict=True):
                for run, result in _train_group(sim, runs, cover, dataset, together, bar) if runs else ():
                    summary = result.summary() | ({inspection.name: inspection.measure(result)} if inspection else {})
                    records[run] = Record.of(summary, rank_columns(result), result.history)
                    if output.mine:
                        save_run(output.mine, run, runs[run].replace(dataset.config), result, summary)
                        save_results(SweepTable.of(Sweep(outline, records)), output)
                    del result  # its state must not outlive it into the next run
    table = SweepTable.of(Sweep(outline, records))
    if output.mine:
        save_reports(table, output)
    return table


def load_sweep(path: str | os.PathLike[str]) -> SweepTable:
    """The finished runs in the folder of a sweep. That of a single run, or of a tuning's winner, gives a table too.

    Args:
        path: the `out` of a sweep, a run or a tuning.

    Examples:
        >>> fr.sweep("fedmf", data, seeds=2, rounds=5, out="swept")
        >>> fr.load_sweep("swept").summary()
    """
    path = Path(path)
    if (path / TUNING.record).exists():
        if not (winner := TUNING.read(path).get("winner")):
            raise InputError(f"The tuning in {path} has not finished. Run it again with --resume.")
        return load_sweep(path / Path(winner).name)
    if (path / RUN.record).exists():
        run = StoredRun.read(path).identity
        if run.keys.get("data.split") == "none":
            raise InputError(f"{path}: {NOTHING_HELD_OUT}")
        outline = Outline.of_run(run)
        records = {(0, run.keys["seed"]): Record.read(path)} if (path / SUMMARY).exists() else {}
    else:
        outline = Outline.read(path)
        records = read_runs(path, outline)
    if not records:
        raise InputError(f"{path} has no finished run yet.")
    return SweepTable.of(Sweep(outline, records))


def table_of(source: object) -> SweepTable:
    """The runs of a table, of a result, of what `fr.tune` gave, or of the folder of any of these."""
    if isinstance(source, Result):
        if not source.data.has_held_out:
            raise InputError(NOTHING_HELD_OUT)
        outline = Outline.of_run(source.resolved.identity(source.data))
        record = Record.of(source.summary(), rank_columns(source), source.history)
        return SweepTable.of(Sweep(outline, {(0, source.config["seed"]): record}))
    if isinstance(source, str | os.PathLike):
        return load_sweep(source)
    if not isinstance(table := getattr(source, "results", source), SweepTable):
        raise InputError(f"Give a result, a sweep's table, a tuning or a folder, not a {type(source).__name__}.")
    return table


def _open_files(configs: Sequence[Config], source: DataSource, inspection: Inspection | None) -> dict[Any, Dataset]:
    """Refuse, before any run, whatever cannot be read or cannot fit. `synthetic` is made later, when needed."""
    files: dict[Any, Dataset] = {}
    for config in configs:
        keys = data_keys(config)
        make_mesh(config["devices"])
        if not inspection:
            check_no_audit(config)
        if not follows_from_keys(config.values) and keys not in files:
            files[keys] = open_data(config.values, source)
        if config.values.get("client.half_life"):
            (files.get(keys) or open_data(config.values | {"data.clients": 1}, None)).ages()
        check_memory(config, files.get(keys), extra=inspection.bytes(config, files.get(keys)) if inspection else 0)
        if config["data.source"] == SYNTHETIC:
            check_generator_memory(config.values)
    return files


def _train_group(
    sim: Simulator, runs: Mapping[RunId, Config], cover: Config, data: Dataset, together: int, bar: After
) -> Iterator[tuple[RunId, Result]]:
    """Train runs that share one simulator, in batches of one size, so that the round compiles once."""
    evaluators = Evaluators(sim, data, list(runs.values()))
    schedules = defaultdict(list)
    for run, config in runs.items():
        schedules[config["rounds"], config["eval.every"]].append(run)
    size = _batch_size(sim, cover, data, min(map(len, schedules.values())), together)
    for alike in schedules.values():
        for start in range(0, len(alike), size):
            batch = alike[start : start + size]
            trackers = [Tracker(sim, runs[run], evaluators) for run in batch]
            train(sim, trackers, [bar], size)
            while trackers:  # so that no state outlives its result
                yield batch[-len(trackers)], result_of(trackers.pop(0))


def _batch_size(sim: Simulator, config: Config, data: Dataset, runs: int, asked: int) -> int:
    size = int(np.clip(asked or budgets().rows_together // sim.rows, 1, runs))
    while size > 1 and not estimate(config, data, size).fits():
        size //= 2
    size = int(process_allgather(np.array(size)).min())
    return -(-runs // -(-runs // size))  # as few batches, with the least padding
