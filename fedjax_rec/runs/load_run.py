"""`fr.load_run`."""

import json
import os
from dataclasses import replace
from pathlib import Path

import flax.linen as nn
import pandas as pd

from fedjax_rec.config import ConfigSource
from fedjax_rec.errors import InputError
from fedjax_rec.storage import UNREADABLE, newest
from fedjax_rec.storage.migrations import epsilon_checked

from .planning import MethodSource, gather_layers, make_simulator
from .results.by_client import ByClient
from .results.divergence import Divergence
from .results.files import ROUNDS, SUMMARY, read_ranks, stored_ranks
from .results.result import Result, with_nan
from .resume import Begun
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
    begun = Begun.read(Path(path))
    mend = f"Run it again with --out {begun.path} --resume."
    if not (begun.path / SUMMARY).exists():
        raise InputError(f"The run in {begun.path} has not finished. {mend}")
    layers = gather_layers(method, None, config, {"model": model} if model else {})
    resolved = begun.finished(layers)
    data = begun.data()
    begun.check_epsilon(resolved, data)
    try:
        summary = json.loads((begun.path / SUMMARY).read_bytes())
        rows = pd.read_csv(newest(begun.path / ROUNDS))
        ranks = stored_ranks(read_ranks(begun.path, {"user": data.user_ids, "item": data.item_ids}))
        stored = {name: summary[name] for name in ("status", "best_round", "privacy", "bytes", "timing", "environment")}
        stored |= {name: with_nan(summary[name]) for name in ("test", "standard_error", "validation", "baselines")}
    except UNREADABLE as error:
        raise InputError(f"A result in {begun.path} is damaged ({error}). {mend}") from error

    sim = make_simulator(resolved.replace({"devices": 0}), data)
    state = checkpoint = None
    if (best := summary["best_round"]) is not None:
        if (checkpoint := holding(begun.path, best)) is None:
            raise InputError(f"No good checkpoint in {begun.path} holds round {best}, the best. {mend}")
        state = checkpoint.state(sim, best)
    checkpoint = checkpoint or next(good_checkpoints(begun.path), None)
    return Result(
        config=resolved.values,
        data=data,
        history=rows,
        chosen=summary.get("chosen", {}),
        sim=replace(sim, hyper=sim.placed(summary.get("chosen", {}))),
        state=state,
        test_ranks=ranks if len(ranks.users) else None,
        popularity_ranks=None,
        resolved=resolved,
        by_client=ByClient.restored(checkpoint.arrays if checkpoint else {}),
        divergence=Divergence(**summary["divergence"]) if summary.get("divergence") else None,
        epsilon_checked=epsilon_checked(summary),
        **stored,
    )
