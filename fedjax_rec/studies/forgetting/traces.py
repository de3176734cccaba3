"""`fr.privacy.audit_forgetting`: what each strategy leaves of the users that it forgets."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedjax_rec.data import Dataset, ItemLists, mix
from fedjax_rec.data.forgetting import Erasure
from fedjax_rec.errors import InputError
from fedjax_rec.reports import Report, TableAndNotes, mean_and_margin, with_margin
from fedjax_rec.runs.results.result import Result

from ..inference import roc_auc
from .forget import Users, as_ids, forget

_HALVES = 7  # the hash that splits a history
_MOST_PAIRS = 20_000_000  # of a user and an item


@dataclass(frozen=True, repr=False, eq=False)
class Traces(Report):
    """`table` has a row for the run as it was, and one for each strategy."""

    table: pd.DataFrame
    users: int

    def heading(self) -> str:
        return f"What is left of {self.users:,} forgotten users"

    def as_text(self) -> TableAndNotes:
        table = self.table
        text = table.drop(columns="trace_ci").round(4).assign(seconds=table["seconds"].round(1)).astype(str)
        text["trace"] = [with_margin(*pair, "+.4f") for pair in zip(table["trace"], table["trace_ci"], strict=True)]
        measure = next(name for name in table if name.startswith("history_"))
        return text, [
            f"{measure}: how well a model predicts half of such a user's training history from the other half.",
            "trace: by how much it does better than `exact`, which never had them, with a 95% interval over them. "
            "This is a simple attack, and another may find more.",
            "seconds: in rounds, without compiling and evaluating.",
        ]


def audit_forgetting(run: Result, users: Users, *, rounds: int | None = None, progress: bool | None = None) -> Traces:
    """Forget users by each strategy, and measure how much of their histories the models still hold.

    The attacker has the server's parameters and half of a user's history, and guesses the other half.

    Args:
        run: a result. It stays as it is.
        users: their ids.
        rounds: of the strategy `warm`.
        progress: as in `fr.run`.

    Returns:
        A report whose `table` has the rows `before`, `warm` and `exact`.

    Examples:
        >>> fr.privacy.audit_forgetting(result, data.user_ids[:20]).table
    """
    if not isinstance(run, Result):
        raise InputError(f"The audit takes a result, such as fr.load_run's, not a {type(run).__name__}.")
    ids = as_ids(users)
    erasure = Erasure.of(ids, run.data)
    common = erasure.without_items(run.data)  # the three models share only the items that others have too
    victims = erasure.numbers(common)
    victims = victims[common.train.sizes[victims] > 1][: max(_MOST_PAIRS // common.items, 1)]
    if not len(victims):
        raise InputError("The audit needs a user with at least two training items that others have too.")
    results = {
        "before": run,
        "warm": forget(run, ids, "warm", rounds=rounds, progress=progress),
        "exact": forget(run, ids, progress=progress),
    }
    halves = _halved(common.of(victims))
    found = {name: _recovered(result, halves) for name, result in results.items()}
    rated = run.sim.plan.task.rated
    metric = run.resolved.selection
    rows = []
    for name, result in results.items():
        trace, margin = mean_and_margin(found["exact"] - found[name] if rated else found[name] - found["exact"])
        row = {"strategy": name, "rounds": len(result.history), "seconds": result.history["seconds"].iloc[-1]}
        row |= {metric: result.test[metric]} if result.test else {}
        rows.append(
            row | {"history_rmse" if rated else "history_auc": found[name].mean(), "trace": trace, "trace_ci": margin}
        )
    return Traces(pd.DataFrame(rows), len(victims))


def _halved(data: Dataset) -> Dataset:
    """Half of each training history stays, the earlier if there are times. The rest is the test."""
    train = data.train
    owners = train.owners()
    turns = mix(data.seed, _HALVES, train.pairs()) if data.order is None else data.order
    places = np.argsort(np.lexsort((turns, owners))) - train.starts[owners]
    known = places < train.sizes[owners] // 2
    return replace(
        data,
        train=ItemLists.from_pairs(owners[known], train.items[known], data.users),
        validation=data.validation | data.test,
        test=ItemLists.from_pairs(owners[~known], train.items[~known], data.users),
        candidates={},
        order=None if data.order is None else places[known],
        user_features=None,
    )


def _recovered(result: Result, halves: Dataset) -> np.ndarray:
    """For each user: the AUC of the hidden half against the items that they never touched, or its ratings' error."""
    numbers = pd.Index(result.data.item_ids).get_indexer(halves.item_ids)
    newcomers = halves.with_lists(lambda lists: replace(lists, items=numbers[lists.items].astype(np.int32)))
    scores = np.asarray(result.recommender.scores_of_newcomers(newcomers))[:, numbers]
    if result.sim.plan.task.rated:
        owners = halves.test.owners()
        errors = scores[owners, halves.test.items].clip(*result.data.rating_range) - halves.ratings_of(halves.test)
        return np.sqrt(np.bincount(owners, errors**2) / halves.test.sizes)
    hidden = halves.test.matrix(halves.items).toarray()
    ranked = hidden | ~halves.touched.matrix(halves.items).toarray()
    return np.array(
        [roc_auc(own[among], labels[among]) for own, labels, among in zip(scores, hidden, ranked, strict=True)]
    )
