"""`fr.forget`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import flax.linen as nn
import jax

from fedjax_rec.config import KEYS, Config, ConfigSource, as_probes, merged
from fedjax_rec.data.forgetting import Erasure
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, Layer
from fedjax_rec.runs import replacing
from fedjax_rec.runs.folder import RunFolder
from fedjax_rec.runs.load_run import load_run
from fedjax_rec.runs.planning import MethodSource, check_memory, gather_layers, make_simulator
from fedjax_rec.runs.results.files import SKEW_FILES
from fedjax_rec.runs.results.result import Result
from fedjax_rec.runs.resume import Begun
from fedjax_rec.runs.run import finished
from fedjax_rec.runs.starting.earlier import Earlier
from fedjax_rec.runs.training.journal import Interrupted, log
from fedjax_rec.storage import Folder, Output
from fedjax_rec.theory import Gamma, Skew

from ..skew import SkewReport
from . import strategies
from .other_files import check_other_files

Users = str | int | Iterable[object]


def forget(
    run: Result | Folder,
    users: Users,
    strategy: str = "exact",
    *,
    rounds: int | None = None,
    method: MethodSource = None,
    model: nn.Module | None = None,
    config: ConfigSource = None,
    progress: bool | None = None,
) -> Result:
    """Erase users, and the items that only they had. A result gives a new one, and a folder is changed in place.

    Args:
        run: a result, or the `out` of a run.
        users: their ids.
        strategy: `exact` gives the run in which they never took part. `warm` trains on from the best round without
            them, which is quicker and leaves traces of them; its result's `exact` is False.
        rounds: of `warm`; by default a tenth of the run's.
        method: for a folder, as in `fr.load_run`.
        model: likewise.
        config: likewise, and the run's `probes` too.
        progress: as in `fr.run`.

    Returns:
        The result without them.

    Examples:
        >>> fr.forget(result, data.user_ids[:2]).test
    """
    ids = as_ids(users)
    Key("exact", choices=strategies.STRATEGIES).check("strategy", strategy)
    if rounds is not None:
        rounds = KEYS["rounds"].check("rounds", rounds)
        if strategy == "exact":
            raise InputError("rounds applies to the strategy warm. An exact run has as many as it had.")
    if isinstance(run, Result):
        if method or model or config:
            raise InputError("A result has its own method, model and keys. Only a folder needs them again.")
        return _from_result(run, ids, strategy, rounds, progress)
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"forget takes a result or the folder of a run, not a {type(run).__name__}.")
    layers = gather_layers(method, None, config, {"model": model} if model else {})
    with Output.locked(run) as output:
        replacing.settle(output)
        result = _in_folder(output, Begun.read(Path(run)), layers, ids, strategy, rounds, progress)
        replacing.reported(output)
    return result


def as_ids(users: Users) -> list[str]:
    ids = [str(x) for x in (users if isinstance(users, Iterable) and not isinstance(users, str) else [users])]
    if not ids:
        raise InputError("Name at least one user to forget.")
    return ids


def _from_result(run: Result, ids: list[str], strategy: str, rounds: int | None, progress: bool | None) -> Result:
    start = run.resolved.start
    erasure = Erasure.of(ids, run.data, start.trained_on if start else None)
    data = erasure.from_run(run.data)
    if strategy == "warm":
        config = strategies.warm(run.resolved, Earlier.of(run), data, erasure, rounds)
    else:
        config = strategies.exact(_as_long_as(run.resolved, run.status, len(run.history)), run.data, data)
    return _without_start(finished(Output(None), None, config, data, make_simulator(config, data), progress))


def _in_folder(
    output: Output,
    begun: Begun,
    layers: list[Layer],
    ids: list[str],
    strategy: str,
    rounds: int | None,
    progress: bool | None,
) -> Result:
    before = begun.data()
    start = begun.start()
    known = {*before.user_ids, *(start.trained_on.user_ids if start else ())}
    if replacing.is_unreported(output) and known.isdisjoint(ids):
        log.warning("Finished an earlier command to forget. The run now has none of these users.")
        return load_run(begun.path, config=merged(layers))
    if jax.process_count() > 1:
        raise InputError("Forget in a folder from one host.")
    erasure = Erasure.of(ids, before, start.trained_on if start else None)
    data = erasure.from_run(before)
    check_other_files(begun.path, [*erasure.users, *erasure.items])
    is_skew = any(map(output.has, SKEW_FILES))
    old = _stored_config(begun, layers, is_skew)
    begun.check_epsilon(old, before)
    if strategy == "warm":
        config = strategies.warm(old, Earlier.of(begun.path), data, erasure, rounds)
    else:
        config = strategies.exact(old, before, data)
    check_memory(config, data, saved=True)

    try:
        with replacing.replacement(output) as staged:
            folder = RunFolder(staged, resume=False, outdated=())
            sim = folder.plan(config, data)
            result = finished(staged, folder.journal, config, data, sim, progress)
            if is_skew:
                SkewReport(result).save(staged)
    except Interrupted as stop:
        raise Interrupted(f"Stopped. {begun.path} is as it was, and nothing was erased.", stop.number) from None
    except InputError as error:
        if not isinstance(cause := error.__cause__, OSError):
            raise
        reason = cause.strerror or cause
        raise InputError(f"Cannot write to {begun.path}: {reason}. Once it can, the same command forgets.") from cause
    return _without_start(result)


def _stored_config(begun: Begun, layers: list[Layer], is_skew: bool) -> Config:
    """The keys of the run as it was made, with the probes that it had."""
    given = merged(layers)
    probes = [*([Skew(), Gamma()] if is_skew else []), *as_probes(given.get("probes", []))]
    config = begun.same([*layers, {"probes": probes}])
    return _as_long_as(config, begun.summary().get("status"), begun.rounds_done())


def _as_long_as(config: Config, status: str | None, rounds: int) -> Config:
    """A callback that stopped the run is not there to stop it again."""
    stopped = status == "ok" and not config["eval.patience"] and "privacy.epsilon_total" not in config.values
    return config.replace({"rounds": rounds}) if stopped and 0 < rounds < config["rounds"] else config


def _without_start(result: Result) -> Result:
    """The parameters that it started from come with the data that had the users."""
    config = result.resolved
    return replace(result, resolved=replace(config, start=config.start and replace(config.start, parameters=None)))
