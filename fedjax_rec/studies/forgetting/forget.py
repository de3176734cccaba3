"""`fr.forget`, and the keys that each strategy gives the run without the users."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import flax.linen as nn
import jax

from fedjax_rec.config import KEYS, Config, ConfigSource, as_probes, merged
from fedjax_rec.data import Dataset
from fedjax_rec.data.forgetting import Erasure
from fedjax_rec.engine import only, without
from fedjax_rec.errors import InputError, Interrupted
from fedjax_rec.key import Key, Layer, Scaled
from fedjax_rec.noise.accounting import NOISE_KEYS
from fedjax_rec.runs import replacing
from fedjax_rec.runs.load_run import check_result_or_folder, given_again, load_run
from fedjax_rec.runs.planning import MethodSource, check_memory
from fedjax_rec.runs.results.files import SKEW_FILES
from fedjax_rec.runs.results.result import Result
from fedjax_rec.runs.resume import StoredRun
from fedjax_rec.runs.run import train_and_save
from fedjax_rec.runs.starting import Earlier, inherited_from
from fedjax_rec.storage import Folder, Output, log
from fedjax_rec.theory import Gamma, Skew

from ..skew import SkewReport
from .other_files import check_other_files

Users = str | int | Iterable[object]
STRATEGIES = ("exact", "warm")
_WARM_SHARE = 0.1  # of the rounds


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
    Key("exact", choices=STRATEGIES).check("strategy", strategy)
    if rounds is not None:
        rounds = KEYS["rounds"].check("rounds", rounds)
        if strategy == "exact":
            raise InputError("rounds applies to the strategy warm. An exact run has as many as it had.")
    check_result_or_folder("forget", run, method or model or config)
    if isinstance(run, Result):
        start = run.resolved.start
        erasure = Erasure.of(ids, run.data, start.trained_on if start else None)
        data = erasure.from_run(run.data)
        if strategy == "warm":
            new = _warm(run.resolved, Earlier.of(run), data, erasure, rounds)
        else:
            new = _exact(_as_long_as(run.resolved, run.status, len(run.history)), run.data, data)
        return _without_start(train_and_save(Output(None), new, data, progress))
    layers = given_again(method, model, config)
    with Output.locked(run) as output:
        replacing.settle(output)
        result = _in_folder(output, StoredRun.read(Path(run)), layers, ids, strategy, rounds, progress)
        replacing.reported(output)
    return result


def as_ids(users: Users) -> list[str]:
    ids = [str(x) for x in (users if isinstance(users, Iterable) and not isinstance(users, str) else [users])]
    if not ids:
        raise InputError("Name at least one user to forget.")
    return ids


def _in_folder(
    output: Output,
    stored: StoredRun,
    layers: list[Layer],
    ids: list[str],
    strategy: str,
    rounds: int | None,
    progress: bool | None,
) -> Result:
    before = stored.data()
    start = stored.start()
    known = {*before.user_ids, *(start.trained_on.user_ids if start else ())}
    if replacing.is_unreported(output) and known.isdisjoint(ids):
        log.warning("Finished an earlier command to forget. The run now has none of these users.")
        return load_run(stored.path, config=merged(layers))
    if jax.process_count() > 1:
        raise InputError("Forget in a folder from one host.")
    erasure = Erasure.of(ids, before, start.trained_on if start else None)
    data = erasure.from_run(before)
    check_other_files(stored.path, [*erasure.users, *erasure.items])
    is_skew = any(map(output.has, SKEW_FILES))
    probes = [*([Skew(), Gamma()] if is_skew else []), *as_probes(merged(layers).get("probes", []))]
    old = _as_long_as(stored.same([*layers, {"probes": probes}]), stored.summary().get("status"), stored.rounds_done())
    stored.check_epsilon(old, before)
    if strategy == "warm":
        config = _warm(old, Earlier.of(stored.path), data, erasure, rounds)
    else:
        config = _exact(old, before, data)
    check_memory(config, data, saved=True)

    try:
        with replacing.replacement(output) as staged:
            result = train_and_save(staged, config, data, progress)
            if is_skew:
                SkewReport(result).save(staged)
    except Interrupted as stop:
        raise Interrupted(f"Stopped. {stored.path} is as it was, and nothing was erased.", stop.number) from None
    except InputError as error:
        if not isinstance(cause := error.__cause__, OSError):
            raise
        reason = cause.strerror or cause
        raise InputError(f"Cannot write to {stored.path}: {reason}. Once it can, the same command forgets.") from cause
    return _without_start(result)


def _as_long_as(config: Config, status: str | None, rounds: int) -> Config:
    """A callback that stopped the run is not there to stop it again."""
    stopped = status == "ok" and not config["eval.patience"] and "privacy.epsilon_total" not in config.values
    return config.replace({"rounds": rounds}) if stopped and 0 < rounds < config["rounds"] else config


def _without_start(result: Result) -> Result:
    """Drop the parameters that the run started from, because they hold on to the data that had the users."""
    config = result.resolved
    return replace(result, resolved=replace(config, start=config.start and replace(config.start, parameters=None)))


def _exact(config: Config, before: Dataset, after: Dataset) -> Config:
    """The same run on the data `after`."""
    if config.start:
        raise InputError(
            "This run started from another's parameters, which those users may have trained. Forget them there and "
            "start this run again, or take the strategy warm. Nothing was erased."
        )
    return _resized(config, before, after).on_other_data(after)


def _resized(config: Config, before: Dataset, after: Dataset) -> Config:
    """The values that the preset took from the data are taken again, without the users and their items."""
    preset = only(config.values, config.preset)
    rules = {key: x for key, x in preset.items() if isinstance(x, Scaled)}
    # A stored run with noise may have taken them from the real histories.
    variants = config.values, without(NOISE_KEYS, config.values)
    as_preset = [replace(config, scaled=rules, values=values).sized(before) for values in variants]
    taken = {key: x for key, x in rules.items() if any(sized[key] == config[key] for sized in as_preset)}
    return replace(config, scaled=taken).sized(after)


def _warm(config: Config, earlier: Earlier, after: Dataset, erasure: Erasure, rounds: int | None) -> Config:
    """A short run on the data `after`, from the best round's parameters, with the same scale of noise."""
    if not config.method.federated:
        raise InputError(f"{config['method']} is centralised, so it forgets only exactly. Nothing was erased.")
    noise = only(["privacy.noise"], config.bind(earlier.data).config)
    keys = without(NOISE_KEYS, config.values) if noise else config.values
    rounds = rounds or max(round(_WARM_SHARE * config["rounds"]), 1)
    length = {"rounds": rounds} | ({"server.anneal": float(rounds)} if config.values.get("server.anneal") else {})
    new = replace(config, values=keys | noise | length | {"init": earlier.label}).on_other_data(after)
    start = inherited_from(earlier, new, after)
    note = f"Started from round {earlier.round} of the run that had the forgotten users."
    return replace(new, start=replace(start, note=note, trained_on=erasure.from_start(start.trained_on)))
