"""`fr.run`."""

import os
from pathlib import Path
from typing import Any

import jax

from fedjax_rec.experiment import folder
from fedjax_rec.experiment.config import ConfigSource
from fedjax_rec.experiment.progress import round_bar
from fedjax_rec.experiment.result import Result
from fedjax_rec.experiment.setup import DataSource, MethodSource, gather_layers, make_simulator, prepare
from fedjax_rec.experiment.training import Examiner, train


def run(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **keys: Any,
) -> Result:
    """Train one method, and test the round that validates best.

    `method` is a name or a subclass of `fr.Method`. `data` is what `fr.load` takes or returns. `config` is a
    mapping of dotted keys or a TOML file's path; keyword arguments such as `rounds=20` override it.
    `out` is a new folder for the run's files. A run that diverges returns with that `status`.
    """
    path = Path(out) if out is not None and jax.process_index() == 0 else None
    if path:
        folder.check_unused(path)
    resolved, dataset = prepare(gather_layers(method, data, config, keys), data)
    sim = make_simulator(resolved, dataset)
    if path:
        folder.claim(path, "config.toml", resolved.to_toml())
    with round_bar(resolved["rounds"], progress) as on_rounds:
        [result] = train(sim, [resolved], Examiner(sim, dataset, resolved["eval.users"]), on_rounds)
    if path:
        folder.save(result, path, result.summary())
    return result
