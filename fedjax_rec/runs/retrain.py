"""`fr.retrain`."""

from dataclasses import replace

import flax.linen as nn

from fedjax_rec.config import Config, ConfigSource, data_part
from fedjax_rec.data import Dataset
from fedjax_rec.engine import without
from fedjax_rec.errors import InputError
from fedjax_rec.storage import Folder, Output

from .load_run import check_result_or_folder, load_run
from .planning import MethodSource, check_memory, check_new_run
from .results.result import Result
from .run import train_and_save

_OF_A_SPLIT = ("data.validation_from", "data.test_from", "data.test_until", "data.minimums_count")
_NO_SPLIT = {"data.split": "none", "data.validation_share": 0.1, "data.test_share": 0.1}
_NO_VALIDATION = {"eval.patience": 0, "eval.items": "all"}


def retrain(
    run: Result | Folder,
    *,
    out: Folder | None = None,
    method: MethodSource = None,
    model: nn.Module | None = None,
    config: ConfigSource = None,
    progress: bool | None = None,
) -> Result:
    """Train a finished run again on all its data, the held-out items too, with what its validation chose.

    The new run has as many rounds as the best round had, and the chosen value of each key that was `auto`.

    Args:
        run: a result, or the `out` of a run.
        out: a new folder for the new run's files.
        method: for a folder, as in `fr.load_run`.
        model: likewise.
        config: likewise.
        progress: as in `fr.run`.

    Returns:
        A result to recommend from. It has no metrics.

    Examples:
        >>> fr.retrain(result).recommend(data.user_ids[0], k=3)
    """
    check_result_or_folder("retrain", run, method or model or config)
    if not isinstance(run, Result):
        run = load_run(run, method=method, model=model, config=config)
    keys, data = _on_everything(run)
    check_new_run(keys, data)
    check_memory(keys, data, saved=out is not None)
    with Output.locked(out) as output:
        output.check_unused()
        return train_and_save(output, keys, data, progress)


def _on_everything(run: Result) -> tuple[Config, Dataset]:
    if not run.data.has_held_out:
        raise InputError("That run has trained on all its data already.")
    if run.best_round is None or run.status == "untrained":
        raise InputError(f"That run is {run.status}, and has no best round to train up to.")
    if run.resolved.start:
        raise InputError(
            "That run started from another's parameters, which it does not hold. Run it again with --init, "
            f"data.split=none and rounds={run.best_round}."
        )
    values = without(_OF_A_SPLIT, run.config) | _NO_SPLIT | {"data.retrained": run.config["data.split"]}
    values |= _NO_VALIDATION | run.chosen | {"rounds": run.best_round}
    data = replace(run.data.unsplit(), config=data_part(values), notes=())
    config = replace(run.resolved, values=values, probes=(), given=run.resolved.given | run.chosen.keys())
    return config.on_other_data(data), data
