"""`fr.load_run`."""

import os
from dataclasses import replace
from pathlib import Path

import flax.linen as nn

from fedjax_rec.config import ConfigSource
from fedjax_rec.errors import InputError
from fedjax_rec.key import Layer
from fedjax_rec.storage import UNREADABLE, epsilon_checked

from .planning import MethodSource, gather_layers, make_simulator
from .results.by_client import ByClient
from .results.divergence import Divergence
from .results.files import SUMMARY, read_history, read_ranks, read_summary, stored_ranks
from .results.result import Result, with_nan
from .resume import StoredRun
from .training.journal import good_checkpoints, holding


def load_run(
    path: str | os.PathLike[str],
    *,
    method: MethodSource = None,
    model: nn.Module | None = None,
    config: ConfigSource = None,
) -> Result:
    """The result of the finished run in a folder, with the weights of its best round. It needs no other file.

    Args:
        path: the run's `out`.
        method: your own class, if the run had one. A folder holds no code.
        model: your own flax module, if the run had one.
        config: any other keys whose values were objects, such as a rule or an optimiser.

    Examples:
        >>> fr.run("fedmf", data, rounds=5, out="saved")
        >>> fr.load_run("saved").recommend(data.user_ids[0])
    """
    path = Path(path)
    run = StoredRun.read(path)
    mend = f"Run it again with --out {path} --resume."
    if not (path / SUMMARY).exists():
        raise InputError(f"The run in {path} has not finished. {mend}")
    resolved = run.finished(given_again(method, model, config))
    data = run.data()
    run.check_epsilon(resolved, data)
    try:
        summary = read_summary(path)
        rows = read_history(path)
        ranks = stored_ranks(read_ranks(path, {"user": data.user_ids, "item": data.item_ids}))
        stored = {name: summary[name] for name in ("status", "best_round", "privacy", "bytes", "timing", "environment")}
        stored |= {name: with_nan(summary[name]) for name in ("test", "standard_error", "validation", "baselines")}
    except UNREADABLE as error:
        raise InputError(f"A result in {path} is damaged ({error}). {mend}") from error

    sim = make_simulator(resolved.replace({"devices": 0}), data)
    state = checkpoint = None
    if (best := summary["best_round"]) is not None:
        if (checkpoint := holding(path, best)) is None:
            raise InputError(f"No good checkpoint in {path} holds round {best}, the best. {mend}")
        state = checkpoint.state(sim.without_probes(), best)
    checkpoint = checkpoint or next(good_checkpoints(path), None)
    chosen = summary.get("chosen", {})
    return Result(
        config=resolved.values,
        data=data,
        history=rows,
        chosen=chosen,
        sim=replace(sim, hyper=sim.placed(chosen)),
        state=state,
        test_ranks=ranks if len(ranks.users) else None,
        popularity_ranks=None,
        resolved=resolved,
        by_client=ByClient.restored(checkpoint.arrays if checkpoint else {}),
        divergence=Divergence(**summary["divergence"]) if summary.get("divergence") else None,
        epsilon_checked=epsilon_checked(summary),
        **stored,
    )


def given_again(method: MethodSource, model: nn.Module | None, config: ConfigSource) -> list[Layer]:
    """What a caller passes beside a folder, because a folder holds no code."""
    return gather_layers(method, None, config, {"model": model} if model else {})


def check_result_or_folder(call: str, run: object, for_a_folder: object) -> None:
    """Check the arguments of a `call` that takes either. `for_a_folder` is any method, model or keys that it got."""
    if not isinstance(run, Result | str | os.PathLike):
        raise InputError(f"{call} takes a result or the folder of a run, not a {type(run).__name__}.")
    if isinstance(run, Result) and for_a_folder:
        raise InputError("A result has its own method, model and keys. Only a folder needs them again.")
