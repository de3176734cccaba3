"""The attacks on one finished run: on a client's history in one round and over several, and on a feature."""

from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_rec.config import Config, value_of
from fedjax_rec.data import Dataset, mix
from fedjax_rec.engine import Params, State, bytes_of, jit_by_work, row_bytes, watching, without
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.groups import UNKNOWN, feature_groups, traits_of
from fedjax_rec.runs.planning import open_data
from fedjax_rec.runs.results.result import Result

from .canary import epsilon_lower_bound
from .inference import FEATURE_MEASURES, MEASURES, attack, guess_feature, upload_features

COLUMNS = tuple(f"{kind}{source}" for kind in MEASURES for source in ("", "_first", "_rounds", "_popularity", "_both"))
_MOST_CLIENTS = 1000
_FEWEST_CLIENTS = 20
_MOST_PAIRS = 5_000_000
_BYTES_A_PAIR = 170  # of a client and an item: its clues, in their several arrangements
_SAMPLE = 3


class Seen(NamedTuple):
    """What the server has of the victims in one round."""

    clues: np.ndarray  # [clients, items, clues]
    sizes: np.ndarray  # [clients, rows]: the length of each row of the messages that are no item tables


def attack_run(result: Result) -> dict[str, Any]:
    """Attack the first round and the one after the best. From whichever shows more, go on for `audit.rounds`."""
    column = result.config.get("audit.feature")
    if result.status == "diverged" or result.state is None:  # an attack that fails on NaN shows no safety
        return dict.fromkeys((*COLUMNS, *(FEATURE_MEASURES if column else ()), "audited_round", "audited_clients"))
    sim = result.sim
    data = sim.plan.clients_of(result.data)
    users = _victims(data)
    history = data.train.matrix(data.items)[users].toarray()
    counts = np.bincount(data.train.items, minlength=data.items)

    attempts = []
    guesses = []
    for state in (sim.init(result.resolved.rng()), result.state):
        seen = _seen(result, state, users)
        attempts.append((attack(seen.clues, history, counts), state, seen.clues))
        guesses += [_guess(seen, _groups(data, users, column))] if column else []
    found, state, total = max(attempts, key=lambda attempt: attempt[0]["auc"])
    found |= {f"{kind}_first": attempts[0][0][kind] for kind in MEASURES}
    found |= {"audited_round": int(state.round) + 1, "audited_clients": len(users)}

    rounds = value_of("audit.rounds", result.config)
    advance = jit_by_work(type(sim).round, rounds * sim.rows * row_bytes(sim.plan.storage))
    for _ in range(rounds - 1):
        state, _ = advance(sim, state, sim.hyper)
        total += _seen(result, state, users).clues
    together = attack(total / rounds, history, counts)
    found |= {f"{kind}_rounds": together[kind] for kind in MEASURES}
    if result.privacy["epsilon_total"] is not None and not result.resolved.mechanism.local:
        found["epsilon_lower"] = epsilon_lower_bound(result)
    return found | max(guesses, key=lambda guess: guess["feature_auc"], default={})


def _seen(result: Result, state: State, users: np.ndarray) -> Seen:
    sim = result.sim
    tables = sim.plan.storage.sent_tables

    def read(upload: Params) -> Seen:
        rows = np.hstack([np.reshape(upload[name], (sim.items, -1)) for name in tables])
        others = (np.atleast_1d(x) for x in jax.tree.leaves(without(tables, upload)))
        sizes = [np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in others]
        counts = [upload[name] for name in tables if np.ndim(upload[name]) == 1]
        return Seen(upload_features(rows, counts), np.concatenate([np.zeros(1), *sizes]))

    if result.resolved.mechanism.local:
        by_user = {user: read(upload) for user, upload in watching.uploads(sim, state, users)}
    else:
        by_user = dict.fromkeys(users, read(watching.aggregate(sim, state)))
    return Seen(*map(np.stack, zip(*(by_user[user] for user in users), strict=True)))


def _groups(data: Dataset, users: np.ndarray, column: str) -> np.ndarray:
    """`[clients]`, the number of each one's group, or -1 if the feature is unknown."""
    masks = [members for label, members in feature_groups(traits_of(data, users), column) if label != UNKNOWN]
    if len(masks) < 2:
        raise InputError(f"audit.feature={column} has one value among the audited users, so there is nothing to guess.")
    return np.select(masks, range(len(masks)), -1)


def _guess(seen: Seen, groups: np.ndarray) -> dict[str, float]:
    known = groups >= 0
    blocks = [*np.moveaxis(seen.clues[known], 2, 0), seen.sizes[known]]
    return guess_feature(blocks, groups[known])


def attack_bytes(config: Config, data: Dataset | None) -> float:
    """The memory that the attack takes. It is asked before any run, so it refuses what it cannot attack."""
    plan = config.bind(data)
    if not (plan.method.federated and plan.storage.sent_tables):
        raise InputError(
            f"The audit does not apply to {plan.method.name}: its clients upload no item table to a server."
        )
    if column := config.values.get("audit.feature"):
        if plan.on_silos:
            raise InputError("audit.feature guesses at one user's feature, and a silo has many users.")
        known = data or open_data(config.values | {"data.clients": min(plan.clients, _MOST_CLIENTS)}, None)
        _groups(known, _victims(known), column)
    uploads = 4 * watching.AT_ONCE * bytes_of(plan.storage.messages, plan.items)
    return uploads + _BYTES_A_PAIR * max(_MOST_PAIRS, _FEWEST_CLIENTS * plan.items)


def _victims(data: Dataset) -> np.ndarray:
    """A fixed sample of the clients, in random order."""
    users = np.flatnonzero((data.train.sizes < data.items) & ~data.forgotten)
    if len(users) < 2:
        raise InputError("The audit needs at least two clients: it learns on some and attacks the others.")
    count = np.clip(_MOST_PAIRS // data.items, _FEWEST_CLIENTS, _MOST_CLIENTS)
    return users[np.argsort(mix(data.seed, _SAMPLE, users))[:count]]
