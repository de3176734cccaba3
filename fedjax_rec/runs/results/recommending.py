"""Lists of items from a trained state: for the data's users, and for someone new.

Training never saw a user's held-out items, which are their newest. So before a list is made, the client learns its
private parameters anew from its whole history, while the server's stand still. A newcomer does the same.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
import pandas as pd

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset, ItemLists
from fedjax_rec.engine import (
    Params,
    Plan,
    Simulator,
    State,
    compile_ahead,
    jit_by_work,
    only,
    overrides,
    row_bytes,
    state_to_come,
)
from fedjax_rec.engine.arrays import for_each
from fedjax_rec.engine.rounds.state import first_stream
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.key import Key

from ..planning.refitting import clients_alone, in_their_silos, refitted, with_silos


@dataclass(frozen=True)
class Recommender:
    """`sim` made the `state` from the training part of `data`."""

    config: Config
    data: Dataset
    sim: Simulator
    state: State

    def for_user(self, user: str, k: int) -> pd.DataFrame:
        number = int(self._users.get_indexer([user])[0])
        if number < 0 or self.data.forgotten[number]:
            raise InputError(f"No user {user!r} in the data, or they have fewer than data.min_interactions items.")
        # A fit on the host costs as much for one user as for all.
        for_all = self._fits or self._is_as_trained or "everyone" in vars(self)
        users = np.array([number])
        sim, state = self.everyone if for_all else self._refitted(users)
        return self._best(_scorer(sim, users)(sim, state, users), self.data.touched[number], k)

    def for_everyone(self, k: int) -> pd.DataFrame:
        data = self.whole
        sim, state = self.everyone
        items, scores = Evaluator(sim, EvaluationSet.everyone(data), data.users).top(sim, state, k)
        users, places = np.nonzero(items < data.items)
        return pd.DataFrame(
            {
                "user": data.user_ids[~data.forgotten][users],
                "rank": places + 1,
                "item": data.item_ids[items[users, places]],
                "score": scores[users, places],
            }
        )

    def for_newcomer(self, items: Iterable[object], k: int) -> pd.DataFrame:
        """`items` has the oldest first."""
        ids = latest_of(map(str, items))
        numbers = pd.Index(self.whole.item_ids).get_indexer(ids)
        if unknown := [x for x, number in zip(ids, numbers, strict=True) if number < 0]:
            raise InputError(f"No item {', '.join(map(repr, unknown[:10]))} in the data.")
        if not ids:
            raise InputError("Name at least one item.")
        nothing = ItemLists.empty(1)
        order = np.argsort(numbers)
        alone = Dataset(
            user_ids=np.array([""], object),
            item_ids=self.whole.item_ids,
            train=ItemLists.from_pairs(np.zeros(len(ids), int), numbers[order], 1),
            validation=nothing,
            test=nothing,
            order=None if self.data.order is None and self.data.whole_order is None else order,
            ratings=self._own_ratings(items, ids)[order] if self._plan.task.rated else None,
        )
        return self._best(self.scores_of_newcomers(alone), numbers, k)

    def scores_of_newcomers(self, newcomers: Dataset) -> jax.Array:
        """`[users, items]`, for the users of another data set, who learn from its training part."""
        newcomers = replace(newcomers, item_ids=self.whole.item_ids, silo_of=None, silo_ids=None)
        sim = clients_alone(self._plan, newcomers, self.data, _size_class_for(newcomers.train.sizes.max()))
        storage = sim.plan.storage
        if self._plan.on_silos:
            sim = self._in_a_new_silo(sim)
        # What the server would hold for a newcomer starts as the parameter that it is a copy of.
        sources = {name: kind.declared.copy_of for name, kind in storage.records.items() if kind.declared.copy_of}
        records = {name: for_each(newcomers.users, self.state.shared[source]) for name, source in sources.items()}
        users = np.arange(newcomers.users)
        state = self._fitted(sim, only(storage.shared, self.state.shared) | records, users)
        return _scorer(sim, users)(sim, state, users)

    def _in_a_new_silo(self, sim: Simulator) -> Simulator:
        """Someone new is in no silo, so they get the parameters with which a silo would start."""
        if not self.config.method.uploads:
            raise InputError(f"The silos of {self.config['method']} share nothing, and someone new is in none of them.")
        storage = sim.plan.storage
        stream = first_stream(jax.device_get(self.state.seed))
        first = {name: storage[name].first(stream, sim.items, self.state.shared) for name in storage.of_silo}
        return with_silos(sim, for_each(1, first))

    def _own_ratings(self, items: Iterable[object], ids: list[str]) -> np.ndarray:
        if not isinstance(items, Mapping):
            raise InputError("This run is on ratings, so give each item's: as {'50': 4}, or --items 50=4.")
        lowest, highest = self.data.rating_range
        key = Key(0.0, least=lowest, most=highest)
        ratings = {str(item): key.check(f"The rating of {item!r}", x) for item, x in items.items()}
        return np.array([ratings[x] for x in ids], np.float32)

    @cached_property
    def _users(self) -> pd.Index:
        return pd.Index(self.data.user_ids)

    @property
    def _plan(self) -> Plan:
        return self.config.bind(self.data)

    @property
    def _is_as_trained(self) -> bool:
        return not self.data.has_held_out and self.whole.items == self.data.items

    @property
    def _fits(self) -> bool:
        return overrides(self.config.method, "fit")

    @cached_property
    def whole(self) -> Dataset:
        features = self.data.item_features
        further = features.further if features and "item_features" in self._plan.reads and not self._fits else ()
        return replace(self.data.unsplit(), item_ids=np.append(self.data.item_ids, np.array(further, object)))

    @cached_property
    def everyone(self) -> tuple[Simulator, State]:
        return (self.sim, self.state) if self._is_as_trained else self._refitted(None)

    def _refitted(self, members: np.ndarray | None) -> tuple[Simulator, State]:
        """Those users or all, after they have trained on their whole histories."""
        bounds = [] if members is None else _size_class_for(self.whole.train.sizes[members].max())
        sim = in_their_silos(clients_alone(self._plan, self.whole, self.data, bounds, members), self.sim, self.state)
        return sim, self._fitted(sim, self.state.shared, members)

    def _fitted(self, sim: Simulator, shared: Params, users: np.ndarray | None) -> State:
        """`users` are those who will then be scored, unless all will."""

        def compile_scores() -> None:
            if users is not None:
                compile_ahead(_scorer(sim, users), sim, state_to_come(sim), users)

        return refitted(sim, shared, self.state.kept, jax.random.key(self.config["seed"]), compile_scores)

    def _best(self, scores: jax.Array, known: np.ndarray, k: int) -> pd.DataFrame:
        own = np.asarray(scores)[0]
        new = np.setdiff1d(np.arange(self.whole.items), known)
        best = new[np.argsort(-own[new], kind="stable")[:k]]
        return pd.DataFrame({"item": self.whole.item_ids[best], "score": own[best]})


def _scorer(sim: Simulator, users: np.ndarray) -> jax.stages.Wrapped:
    return jit_by_work(Simulator.scores, len(users) * sim.items * row_bytes(sim.plan.storage))


def latest_of(ids: Iterable[str]) -> list[str]:
    """An id that comes again keeps its last place."""
    return list(dict.fromkeys(reversed(list(ids))))[::-1]


def _size_class_for(history: int) -> list[int]:
    """One size class, rounded up to a power of two, so that a loop over users compiles only a few times."""
    return [max(2 ** int(history - 1).bit_length(), 16)]
