"""Lists of items from a trained state: for the data's users, and for someone new.

Training never saw a user's held-out items, which are their newest. So before a list is made, the client learns its
private parameters anew from its whole history, while the server's stand still. A newcomer does the same. Going on
from the trained ones is no more accurate, and is slower to follow a change of taste.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset, ItemLists
from fedjax_rec.engine import ClientState, Method, Params, Simulator, State, class_bounds, jit_by_work, only, row_bytes
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator

from ..planning import make_simulator

_FITTING_ROUNDS = 50
# With the server still, nothing that happens between it and a client matters.
_ALONE = {
    "participation": 1.0,
    "devices": 0,
    "attack.name": "none",
    "network.dropout": 0.0,
    "network.delay": 0,
    "server.rule": "mean",
}


@dataclass(frozen=True)
class Recommender:
    """`sim` made the `state` from the training part of `data`."""

    config: Config
    data: Dataset
    sim: Simulator
    state: State

    def for_user(self, user: str, k: int) -> pd.DataFrame:
        number = int(np.searchsorted(self.data.user_ids, user))
        if number == self.data.users or self.data.user_ids[number] != user:
            raise InputError(f"No user {user!r} in the data, or they have fewer than data.min_interactions items.")
        # A fit on the host costs as much for one user as for all.
        for_all = self._fits or not self.data.has_held_out or "_everyone" in vars(self)
        sim, state = self._everyone if for_all else self._refitted(np.array([number]))
        return self._best(sim.scores(state, number), self.data.touched[number], k)

    def for_everyone(self, k: int) -> pd.DataFrame:
        data = self._whole
        (sim, state) = self._everyone
        items, scores = Evaluator(sim, EvaluationSet.everyone(data), data.users).top(sim, state, k)
        users, places = np.nonzero(items < data.items)
        columns = data.user_ids[users], places + 1, data.item_ids[items[users, places]], scores[users, places]
        return pd.DataFrame(dict(zip(("user", "rank", "item", "score"), columns, strict=True)))

    def for_newcomer(self, items: Iterable[object], k: int) -> pd.DataFrame:
        """`items` has the oldest first."""
        ids = list(dict.fromkeys(map(str, items)))
        numbers = pd.Index(self.data.item_ids).get_indexer(ids)
        if unknown := [x for x, number in zip(ids, numbers, strict=True) if number < 0]:
            raise InputError(f"No item {', '.join(map(repr, unknown[:10]))} in the data.")
        if not ids:
            raise InputError("Name at least one item.")
        history = ItemLists.from_pairs(np.zeros(len(ids), int), np.sort(numbers), 1)
        order = None if self.data.order is None else np.argsort(numbers)
        nothing = ItemLists.empty(1)
        alone = Dataset(np.array([""], object), self.data.item_ids, history, nothing, nothing, order=order)
        sim = make_simulator(self._alone, alone, _roomy(len(ids)), trained_on=self.data)
        storage = sim.plan.storage
        # What the server would hold for the newcomer starts as the parameter that it is a copy of.
        sources = {name: kind.declared.copy_of for name, kind in storage.records.items() if kind.declared.copy_of}
        records = {name: self.state.shared[source][None] for name, source in sources.items()}
        state = self._fitted(sim, only(storage.shared, self.state.shared) | records)
        return self._best(sim.scores(state, 0), numbers, k)

    @property
    def _fits(self) -> bool:
        return self.config.method.fit is not Method.fit

    @cached_property
    def _whole(self) -> Dataset:
        return self.data.unsplit()

    @cached_property
    def _everyone(self) -> tuple[Simulator, State]:
        return self._refitted(None) if self.data.has_held_out else (self.sim, self.state)

    def _refitted(self, members: np.ndarray | None) -> tuple[Simulator, State]:
        """Those users or all, after they have trained on their whole histories."""
        sizes = self._whole.train.sizes
        if members is None:
            bounds = class_bounds(sizes, self._alone.bind(self.data), rounds=_FITTING_ROUNDS)
        else:
            bounds = _roomy(sizes[members].max())
        sim = make_simulator(self._alone, self._whole, bounds, members=members, trained_on=self.data)
        return sim, self._fitted(sim, self.state.shared)

    @cached_property
    def _alone(self) -> Config:
        keys = {key: x for key, x in _ALONE.items() if key in self.config.values}
        objects = {key: x for key, x in self.config.objects.items() if key not in (*keys, "network.chances")}
        return replace(self.config, probes=(), objects=objects).replace(keys)

    def _fitted(self, sim: Simulator, shared: Params) -> State:
        """The state of `sim`'s clients after they have trained on these `shared` parameters."""
        state = _with_shared(jit_by_work(Simulator.init, 0)(sim, jax.random.key(self.config["seed"])), shared)
        storage = sim.plan.storage
        learns = (
            storage.trained(shared=False)
            or storage.private.keys() - sim.classes[0].fitted.keys()
            or sim.plan.old_tables
        )
        work = sim.rows * row_bytes(storage) * _FITTING_ROUNDS
        return jit_by_work(_train_clients, work)(sim, state) if learns else state

    def _best(self, scores: jax.Array, known: np.ndarray, k: int) -> pd.DataFrame:
        own = np.asarray(scores)[0]
        new = np.setdiff1d(np.arange(self.data.items), known)
        best = new[np.argsort(-own[new], kind="stable")[:k]]
        return pd.DataFrame({"item": self.data.item_ids[best], "score": own[best]})


def _roomy(history: int) -> list[int]:
    """One size class, rounded up to a power of two, so that a loop over users compiles only a few times."""
    return [max(2 ** int(history - 1).bit_length(), 16)]


def _with_shared(state: State, shared: Params) -> State:
    def placed(x: jax.Array, like: jax.Array) -> jax.Array:
        return jax.device_put(np.asarray(x), like.sharding)

    return replace(state, shared=jax.tree.map(placed, state.shared | shared, state.shared))


def _train_clients(sim: Simulator, state: State) -> State:
    """Rounds of which only the clients' half is kept. A client that would diverge stays as it was."""

    def one(_: int, before: State) -> State:
        after, _metrics = sim.round(before, {})
        clients = tuple(map(jax.vmap(_if_finite), after.clients, before.clients))
        return replace(before, round=after.round, clients=clients, old_tables=after.old_tables)

    return jax.lax.fori_loop(0, _FITTING_ROUNDS, one, state)


def _if_finite(new: ClientState, old: ClientState) -> ClientState:
    finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(new)]).all()
    return jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, old)
