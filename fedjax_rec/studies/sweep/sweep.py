"""`fr.sweep` and `fr.load_sweep`."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from fedjax_rec.config import Config, ConfigSource, seed_list
from fedjax_rec.data import NOTHING_HELD_OUT, SYNTHETIC, Dataset, follows_from_keys
from fedjax_rec.engine import make_mesh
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
from fedjax_rec.runs.training.listeners import Listener, listening
from fedjax_rec.runs.training.loop import After, round_bar
from fedjax_rec.storage import RUN, SWEEP, TUNING, Folder, Output

from ..workers.dispatch import Dispatcher, Job
from ..workers.pools import Pool, opened_pool
from .grid import Design, compile_groups, covering, data_keys
from .growing import grown, stored_keys
from .runs import Sweep
from .store import Finished, Outline, Record, RunId, read_runs
from .table import SweepTable, save_reports, save_results
from .training import Inspection, Training

_TIMES_A_SAVE = 20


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
    workers: int = 0,
    executor: Executor | None = None,
    scheduler: str | None = None,
    callback: Listener | None = None,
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
        workers: so many processes on this machine share the runs. Each gets its share of the cores, or its own GPU.
            Beside an `executor` or a `scheduler`, it is the number of runs at once.
        executor: any `concurrent.futures.Executor`, or a Dask client, on which the runs are trained.
        scheduler: the address of a running Dask cluster.
        callback: gets each round's row of each run, with the run's `name` and `seed`. A worker's rows come when its run
            ends. It cannot stop a run.
        progress: whether to show a progress bar; by default, in a terminal or a notebook.
        **keys: keys that override `config`.

    Examples:
        >>> fr.sweep("fedmf", data, grid={"client.lr": [1.0, 3.0]}, seeds=2, rounds=5).best()
    """
    with Output.locked(out, resume) as output, listening(callback), opened_pool(workers, executor, scheduler) as pool:
        design = Design(gather_layers(method, data, config, keys), grid, settings)
        return run_sweep(output, design, data, seeds, resume, together, progress, pool=pool)


def run_sweep(
    output: Output,
    design: Design,
    data: DataSource,
    seeds: int | Iterable[int],
    resume: bool,
    together: int,
    progress: bool | None,
    inspection: Inspection | None = None,
    pool: Pool | None = None,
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
    covers = [covering([configs[i] for i in group]) for group in compile_groups(configs)]
    files = _open_files(covers, data, inspection)
    for cover in covers:
        check_workers(pool, cover, files.get(data_keys(cover)), together or 1, inspection)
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

    missing = [(place, seed) for place in places for seed in seeds if (place, seed) not in records]
    training = Training(
        configs=dict(zip(places, configs, strict=True)),
        names={place: outline.title(place) for place in places},
        files=files,
        source=data if isinstance(data, Dataset) else None,
        seeds=len(seeds),
        together=together,
        inspection=inspection,
    )
    with round_bar(sum(training.configs[place]["rounds"] for place, _ in missing), progress) as bar:
        _collect(
            _on_workers(pool, training, missing, bar) if pool else _here(training, missing, bar),
            outline,
            records,
            output,
        )
    if not records:
        raise InputError("Every run killed its worker. Run one of them without workers, to see why.")
    table = SweepTable.of(Sweep(outline, records))
    if output.mine:
        save_reports(table, output)
    return table


def _here(training: Training, missing: Sequence[RunId], bar: After) -> Iterator[Finished]:
    for group in training.groups(missing):
        yield from training.here(group, bar)


def _on_workers(pool: Pool, training: Training, missing: Sequence[RunId], bar: After) -> Iterator[Finished]:
    jobs = [
        Job(f"the run {training.names[batch.runs[0][0]]!r} with seed {batch.runs[0][1]}", batch[:2], batch)
        for group in training.groups(missing)
        for batch in training.batches(group, training.together or 1)
    ]
    for _, found in Dispatcher(pool, training).results(jobs):
        for finished in found or ():
            bar.do((), None, finished.keys["rounds"])  # type: ignore[arg-type]
            yield finished


def _collect(runs: Iterator[Finished], outline: Outline, records: dict[RunId, Record], output: Output) -> None:
    """Save each run as it ends. The table of all is written again as often as takes a twentieth of the time."""
    due = 0.0
    try:
        for finished in runs:
            records[finished.run] = finished.record()
            if output.mine:
                finished.save(output.mine)
                if (start := time.monotonic()) >= due:
                    save_results(SweepTable.of(Sweep(outline, records)), output)
                    due = start + _TIMES_A_SAVE * (time.monotonic() - start)
    except KeyboardInterrupt:
        if due:
            save_results(SweepTable.of(Sweep(outline, records)), output)
        raise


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


def check_workers(
    pool: Pool | None, config: Config, data: Dataset | None, runs: int = 1, inspection: Inspection | None = None
) -> None:
    """Refuse more workers on this machine than its memory holds."""
    if pool:
        each = estimate(config, data, runs).host + (inspection.bytes(config, data) if inspection else 0)
        pool.check_memory(each, config["memory.gb"] * 1e9)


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
