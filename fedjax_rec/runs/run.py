"""`fr.run`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedjax_rec.config import CONFIG, Config, ConfigSource, data_part, merged, resolve
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Simulator, State, without
from fedjax_rec.errors import InputError
from fedjax_rec.key import Layer
from fedjax_rec.reports.tables import to_csv
from fedjax_rec.storage import RUN, Folder, Output, environment, log, same_value, save_dataset

from .planning import (
    DataSource,
    MethodSource,
    check_memory,
    check_new_run,
    check_no_audit,
    gather_layers,
    loaded,
    make_simulator,
    open_data,
)
from .replacing import settle
from .results.by_client import CLIENTS
from .results.files import DATA, RESULT_FILES, START, save_result
from .results.result import Result
from .resume import StoredRun
from .starting import Earlier, start_from
from .training.ending import result_of
from .training.journal import Journal, deferred
from .training.loop import After, Callback, calling, round_bar, train
from .training.tracking import Evaluators, Tracker


def run(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    out: Folder | None = None,
    resume: bool = False,
    progress: bool | None = None,
    callback: Callback | None = None,
    init: Result | Folder | None = None,
    **keys: Any,
) -> Result:
    """Train one method, and test the round that validates best.

    Args:
        method: a name, a subclass of `fr.Method`, or "package.module:Class". The default is `calibrated-sam`.
        data: what `fr.load` takes or returns. The default is `synthetic`.
        config: a mapping of dotted keys, or the path of a TOML file.
        out: a new folder for the run's files.
        resume: go on with the run in `out`, also with more `rounds` or `eval.patience`. The rest may be left out.
        progress: whether to show a progress bar; by default, in a terminal or a notebook.
        callback: gets each round's row of the history as a dictionary, and stops the run if it returns True.
        init: a result, or the folder of a run, whose parameters this run starts from.
        **keys: keys that override `config`, such as `rounds=20`.

    Returns:
        The result. A run that diverges returns too, with that `status`.

    Examples:
        >>> fr.run("fedmf", data, {"client.lr": 2.0}, rounds=5).test["hr@10"]
    """
    layers = [*gather_layers(method, data, config, keys), {} if init is None else {"init": init}]
    with Output.locked(out, resume) as output:
        return run_in(output, layers, data, resume, progress, callback)


def planned(layers: Sequence[Layer], resumed: Path | None) -> Config:
    """The configuration that a run would use. Nothing is trained or written."""
    if resumed and (resumed / RUN.record).exists():
        return StoredRun.read(resumed).continued(layers)
    config = resolve(layers)
    if not config.scaled:
        return config
    return config.sized(None if "data.items" in config.values else open_data(config.values, None))


def run_in(
    output: Output,
    layers: Sequence[Layer],
    source: DataSource,
    resume: bool,
    progress: bool | None,
    callback: Callback | None = None,
    reports: Sequence[str] = (),
) -> Result:
    """Start or resume a run in a locked folder. `reports` are the files that the caller makes from its result."""
    if output.mine and resume:
        settle(output)
    resumed = RUN.resumed(output, resume)
    stored = StoredRun.read(resumed) if resumed else None

    earlier, label = _earlier_run(merged(layers).get("init"), stored.identity.keys.get("init") if stored else None)
    layers = [*(without(["init"], layer) for layer in layers), {"init": label} if label else {}]
    config = stored.continued(layers) if stored else resolve(layers)
    check_no_audit(config)

    if stored:
        data = stored.same_data(config, data_part(merged(layers)), source)
        stored.check_epsilon(config, data)
        check_memory(config, data, saved=True)
    else:
        config, data = loaded(config, source, saved=output.path is not None, new=False)
    if earlier:
        config = replace(config, start=start_from(earlier, config, data))
    if not stored:
        check_new_run(config, data)
    return train_and_save(output, config, data, progress, callback, stored, reports)


def _earlier_run(init: object, label: str | None) -> tuple[Earlier | None, str | None]:
    """The run that `init` names, and its label. A stored `label` stays if it fits, because it seeds the run."""
    if init is None or (isinstance(init, str) and init == label):
        return None, label
    earlier = Earlier.of(init)
    return earlier, label if same_value(label, earlier.label, {}) else earlier.label


def train_and_save(
    output: Output,
    config: Config,
    data: Dataset,
    progress: bool | None,
    callback: Callback | None = None,
    stored: StoredRun | None = None,
    reports: Sequence[str] = (),
) -> Result:
    """Train a run whose keys have been checked, from the newest checkpoint of the `stored` run if there is one."""
    rounds = config["rounds"]
    journal = Journal(output, config, stored.ended if stored else None)
    if journal.saved > rounds:
        raise InputError(f"The run in {output.path} has done {journal.saved} rounds, so it cannot end at {rounds}.")
    if config.start and not (config.start.parameters or journal.saved):
        raise InputError(f"The run in {output.path} has no checkpoint yet. Pass its start again, as init= or --init.")
    sim = make_simulator(config, data)
    output.check_hosts_agree(journal.saved)
    if stored:
        if journal.saved < rounds or rounds != stored.identity.keys["rounds"]:
            output.remove(*RESULT_FILES, CLIENTS, *reports)
        journal.patience_from = stored.patience_from(config, journal.saved, journal.was_stopped)
        log.warning(
            "Resuming %s %s.", output.path, f"after round {journal.saved}" if journal.saved else "from the start"
        )
    if output.mine:
        _save_inputs(output, config, data, sim, journal, stored)

    run = Tracker(sim, config, Evaluators(sim, data, [config]), alone=True)
    after = [calling(callback)] if callback else []
    with round_bar(rounds, progress, journal.saved) as bar, ExitStack() as stack:
        if output.path:
            run.resume(sim, journal)
            signals = stack.enter_context(deferred())

            def save(runs: object, state: State, count: int) -> None:
                journal.save_if_due(sim, state, run.progress, signals)

            after.append(After(save, config["checkpoint.every"]))
        train(sim, [run], [bar, *after])

    result = result_of(run)
    if output.mine:
        if config.probes:
            output.write(CLIENTS, to_csv(result.clients))
        save_result(result, output, result.summary())
    return result


def _save_inputs(
    output: Output, config: Config, data: Dataset, sim: Simulator, journal: Journal, stored: StoredRun | None
) -> None:
    """Write what a resume needs. The record comes first, and lists every environment that was used."""
    used = stored.record["environments"] if stored else []
    now = environment(sim.mesh.size)
    record = {
        "data": data.summary(),
        "identity": asdict(config.identity(data)),
        "environments": used if now in used else [*used, now],
        "ended": journal.ended,
        "patience_from": journal.patience_from,
    }
    if config.start:
        record["start"] = {"note": config.start.note, "privacy": config.start.privacy}
    RUN.write(output, record)
    if config.start:
        output.write(START, partial(save_dataset, config.start.trained_on))
    output.write(DATA, partial(save_dataset, data))
    # An unchanged config.toml stays, with the user's comments.
    if not (stored and stored.file_keys == config.values and output.has(CONFIG)):
        output.write(CONFIG, config.to_toml())
