"""A trained model as plain vectors, whose inner products are the scores that `recommend` gives."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from fedjax_rec.engine import BY_CLIENT, EVERYWHERE, STATE_SPEC, Plan, Simulator, State, jit_by_work, row_bytes
from fedjax_rec.engine.batching.placement import Placement, on_host
from fedjax_rec.engine.scores.affine import AffineScorer, is_affine, shares_its_rows
from fedjax_rec.engine.scores.in_silos import by_user
from fedjax_rec.engine.scores.scorer import Scorer
from fedjax_rec.errors import InputError

from .recommending import Recommender

_CHECKED_USERS = 16
_ROUNDING = 1e-4  # as a share of the largest score


class Embeddings(NamedTuple):
    """What `result.embeddings()` gives. `users @ items.T` has the score of every item outside a user's history.

    Biases and priors are further columns.

    Attributes:
        users: a row for each user, by id.
        items: a row for each item, by id.

    Examples:
        >>> users, items = result.embeddings()
        >>> (items @ users.loc[data.user_ids[0]]).nlargest(3)
    """

    users: pd.DataFrame
    items: pd.DataFrame


class NoInnerProduct(InputError):
    def __init__(self, method: str, reason: str) -> None:
        self.cause = f"{method} has no embeddings: {reason}."
        super().__init__(f"{self.cause} fr.export_model writes its parameters by name.")


def embeddings_of(recommender: Recommender) -> Embeddings:
    """A score that is linear in an item's row gives its slopes as the user's vector, whoever wrote it."""
    name = recommender.config["method"]
    data = recommender.whole
    plan = recommender.sim.plan
    # Duals and control variates have a row for each item, but are in no score. The check below makes sure of that.
    storage = plan.storage
    untrained = [x for x in storage.own if not storage[x].shared and not storage[x].declared.trained]
    if not storage.tables or not shares_its_rows(plan.of_users(data.users), unread=untrained):
        if plan.config["eval.table"] == "local":
            raise NoInnerProduct(name, "with eval.table=local, each client scores with its own copy of the item table")
        raise NoInnerProduct(name, "each client scores with item rows of its own, which no one table can hold")
    sim, state = recommender.everyone
    work = sim.rows * row_bytes(sim.plan.storage)
    items, *by_slot = jit_by_work(_vectors, work)(sim, state)
    users, offsets = Placement.of(sim.rosters[0].users, sim.mesh).to_host(by_slot)
    items = on_host(items)
    if offsets.any():
        users, items = np.column_stack([users, offsets]), np.column_stack([items, np.ones(len(items), items.dtype)])

    present = np.flatnonzero(~data.forgotten)
    some = present[np.linspace(0, len(present) - 1, _CHECKED_USERS).astype(int)]
    if not is_affine(plan.of_users(data.users)):
        new = ~data.train.matrix(data.items)[some].toarray()
        scores = np.asarray(jit_by_work(Simulator.scores, 0)(sim, state, some))[new]
        if not np.allclose((users[some] @ items.T)[new], scores, 0, _ROUNDING * np.abs(scores).max(initial=0)):
            raise NoInnerProduct(name, "its score is no inner product of a user's vector and an item's")
    return Embeddings(
        users=pd.DataFrame(users[present], pd.Index(data.user_ids[present], name="user")),
        items=pd.DataFrame(items, pd.Index(data.item_ids, name="item")),
    )


def _vectors(sim: Simulator, state: State) -> tuple[Array, Array, Array]:
    def on_device(plan: Plan, rosters: Any, state: State) -> tuple[Array, Array, Array]:
        scorer = Scorer(*by_user(plan, rosters[0], state))
        return AffineScorer(scorer, jnp.arange(scorer.roster.slots)).vectors()

    return sim.on_devices(on_device, [STATE_SPEC], (EVERYWHERE, BY_CLIENT, BY_CLIENT), sim.hyper, state)
