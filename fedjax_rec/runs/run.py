"""`fr.run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedjax_rec.config.config import Config
from fedjax_rec.config.resolver import ConfigSource, Layer, resolve
from fedjax_rec.config.stored import CONFIG
from fedjax_rec.errors import InputError
from fedjax_rec.runs.planning.memory import check_memory
from fedjax_rec.runs.planning.prepare import DataSource, MethodSource, gather_layers, make_simulator, open_data, prepare
from fedjax_rec.runs.planning.refusals import check_new_run
from fedjax_rec.runs.results.files import RESULT_FILES, save_result
from fedjax_rec.runs.results.result import Result
from fedjax_rec.runs.resume import DATA, RUN, Begun, begin, leftovers
from fedjax_rec.runs.training.journal import Journal, log
from fedjax_rec.runs.training.loop import Evaluators, train
from fedjax_rec.runs.training.progress import round_bar
from fedjax_rec.runs.training.tracking import Callback
from fedjax_rec.storage.folder import Folder, Output


def run(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    out: Folder | None = None,
    resume: bool = False,
    progress: bool | None = None,
    callback: Callback | None = None,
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
        **keys: keys that override `config`, such as `rounds=20`.

    Returns:
        The result. A run that diverges returns too, with that `status`.

    Examples:
        >>> fr.run("fedmf", data, {"client.lr": 2.0}, rounds=5).test["hr@10"]
    """
    with Output.locked(out, resume) as output:
        return run_in(output, gather_layers(method, data, config, keys), data, resume, progress, callback)


def planned(layers: Sequence[Layer], resumed: Path | None) -> Config:
    """The configuration that a run would use. Nothing is trained or written."""
    if resumed and (resumed / RUN.record).exists():
        return Begun.read(resumed).continued(layers, None)[0]
    config = resolve(layers)
    if not config.scaled:
        return config
    return config.sized(None if "data.clients" in config.values else open_data(config.values, None))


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
    begun = Begun.read(output.path) if output.path and resume and output.has(RUN.record) else None
    if begun:
        config, data = begun.continued(layers, source)
        check_memory(config, data, saved=True)
    else:
        output.check_unused([RUN.record, DATA, CONFIG] if resume else ())
        config, data = prepare(layers, source, saved=output.path is not None)
        check_new_run(config, data.users)
        if output.mine:
            output.check_unused(leftovers(output.mine, config, data))
    journal = Journal(output, config["checkpoint.every"], begun.ended if begun else None)
    if journal.saved > config["rounds"]:
        raise InputError(
            f"The run in {output.path} has done {journal.saved} rounds, so it cannot end at {config['rounds']}."
        )
    sim = make_simulator(config, data, begun.record["size_classes"] if begun else None)
    output.check_hosts_agree(journal.saved)
    if begun and (journal.saved < config["rounds"] or config["rounds"] != begun.identity.keys["rounds"]):
        output.remove(*RESULT_FILES, *reports)
    if begun:
        journal.patience_from = begun.patience_from(config, journal.saved, journal.was_stopped)
    if output.mine:
        begin(output, config, data, sim, begun, journal)
    if begun:
        log.warning(
            "Resuming %s %s.", begun.path, f"after round {journal.saved}" if journal.saved else "from the start"
        )
    with round_bar(config["rounds"], progress) as on_rounds:
        [run] = train(
            sim,
            [config],
            Evaluators(sim, data, [config]),
            on_rounds,
            journal=journal if output.path else None,
            callback=callback,
        )
    result = run.result()
    if output.mine:
        save_result(result, output, result.summary())
    return result
