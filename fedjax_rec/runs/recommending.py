"""Lists of items from a trained state: for the data's users, and for someone new."""

from collections.abc import Iterable
from dataclasses import replace

import jax
import numpy as np
import pandas as pd

from fedjax_rec.config.config import Config
from fedjax_rec.data.dataset import Dataset, ItemLists
from fedjax_rec.engine.interface.method import Method
from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.engine.state import State
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.runs.prepare import make_simulator

_FITTING_ROUNDS = 50


def for_user(sim: Simulator, state: State, data: Dataset, user: str, k: int) -> pd.DataFrame:
    number = int(np.searchsorted(data.user_ids, user))
    if number == data.users or data.user_ids[number] != user:
        raise InputError(f"No user {user!r} in the data, or they have fewer than data.min_interactions items.")
    return _best(np.asarray(sim.scores(state, number))[0], data.touched[number], data, k)


def for_everyone(sim: Simulator, state: State, data: Dataset, k: int) -> pd.DataFrame:
    items, scores = Evaluator(sim, EvaluationSet.everyone(data), data.users).top(sim, state, k)
    users, places = np.nonzero(items < data.items)
    columns = data.user_ids[users], places + 1, data.item_ids[items[users, places]], scores[users, places]
    return pd.DataFrame(dict(zip(("user", "rank", "item", "score"), columns, strict=True)))


def for_newcomer(config: Config, state: State, data: Dataset, items: Iterable[object], k: int) -> pd.DataFrame:
    """The newcomer is a client with these items, the oldest first, who trains while the server stands still."""
    ids = list(dict.fromkeys(map(str, items)))
    numbers = pd.Index(data.item_ids).get_indexer(ids)
    if unknown := [x for x, number in zip(ids, numbers, strict=True) if number < 0]:
        raise InputError(f"No item {', '.join(map(repr, unknown[:10]))} in the data.")
    if not ids:
        raise InputError("Name at least one item.")
    # A method that is fitted on the host needs everyone's history beside the newcomer's.
    others = data.users if config.method.fit is not Method.fit else 0
    pairs = int(data.train.starts[others])
    train = ItemLists(
        np.append(data.train.starts[: others + 1], pairs + len(ids)),
        np.append(data.train.items[:pairs], np.sort(numbers)).astype(np.int32),
    )
    nothing = ItemLists(np.zeros(others + 2, np.int64), np.zeros(0, np.int32))
    order = None if data.order is None else np.append(data.order[:pairs], np.argsort(numbers))
    joined = Dataset(np.append(data.user_ids[:others], ""), data.item_ids, train, nothing, nothing, order=order)
    alone = {
        "participation": 1.0,
        "devices": 0,
        "attack.share": 0.0,
        "network.dropout": 0.0,
        "network.delay": 0,
        "server.rule": "mean",
        "eval.table": "server",
    }
    config = replace(
        config, probes=(), objects={key: x for key, x in config.objects.items() if key != "network.chances"}
    ).replace({key: x for key, x in alone.items() if key in config.values})
    sim, layout = make_simulator(config, joined), config.layout()
    own = sim.init(jax.random.key(config["seed"]))
    # What the server would hold for the newcomer starts as the parameter that it is a copy of.
    sources = {name: kind.declared.copy_of for name, kind in layout.records.items() if kind.declared.copy_of}
    shared = (
        own.shared | layout.of(layout.shared, state.shared) | {n: state.shared[x][None] for n, x in sources.items()}
    )
    shared = jax.tree.map(lambda x, like: jax.device_put(np.asarray(x), like.sharding), shared, own.shared)
    for _ in range(0 if others else _FITTING_ROUNDS):
        own = sim.round(replace(own, shared=shared), sim.hyper)[0]
    return _best(np.asarray(sim.scores(replace(own, shared=shared), others))[0], numbers, data, k)


def _best(scores: np.ndarray, known: np.ndarray, data: Dataset, k: int) -> pd.DataFrame:
    new = np.setdiff1d(np.arange(data.items), known)
    best = new[np.argsort(-scores[new], kind="stable")[:k]]
    return pd.DataFrame({"item": data.item_ids[best], "score": scores[best]})
