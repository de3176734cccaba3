"""`fr.run`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedjax_rec.config import Config, ConfigSource, resolve
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Simulator, State
from fedjax_rec.key import Layer
from fedjax_rec.reports.tables import to_csv
from fedjax_rec.storage import RUN, Folder, Output

from .folder import RunFolder
from .planning import DataSource, MethodSource, check_no_audit, gather_layers, open_data
from .results.by_client import CLIENTS
from .results.files import save_result
from .results.result import Result
from .resume import Begun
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
        return Begun.read(resumed).continued(layers)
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
    """`reports` are the files that the caller makes from the result, which an extension outdates."""
    folder = RunFolder(output, resume, reports)
    config = folder.resolve(layers)
    check_no_audit(config)
    config, data = folder.load(config, layers, source)
    sim = folder.plan(config, data)
    return finished(output, folder.journal if output.path else None, config, data, sim, progress, callback)


def finished(
    output: Output,
    journal: Journal | None,
    config: Config,
    data: Dataset,
    sim: Simulator,
    progress: bool | None,
    callback: Callback | None = None,
) -> Result:
    """Train a run that has been planned, and save its result."""
    run = Tracker(sim, config, Evaluators(sim, data, [config]), alone=True)
    after = [calling(callback)] if callback else []
    with round_bar(config["rounds"], progress, journal.saved if journal else 0) as bar, ExitStack() as stack:
        if journal:
            run.resume(sim, journal)
            signals = stack.enter_context(deferred())

            def save(runs: object, state: State, count: int) -> None:
                journal.note(sim, state, run.progress, config["rounds"], signals)

            after.append(After(save, journal.every))
        train(sim, [run], [bar, *after])
    result = result_of(run)
    if output.mine:
        if config.probes:
            output.write(CLIENTS, to_csv(result.clients))
        save_result(result, output, result.summary())
    return result
