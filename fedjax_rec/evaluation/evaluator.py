"""An evaluation set laid out on a simulator's devices, so that a state can be ranked on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather
from optax import tree

from fedjax_rec.data.dataset import ItemLists
from fedjax_rec.data.new_items import places_in
from fedjax_rec.engine import (
    BY_CLIENT,
    EVERYWHERE,
    STATE_SPEC,
    Plan,
    Simulator,
    State,
    budgets,
    jit_by_work,
    place,
    score_cost,
)
from fedjax_rec.engine.arrays import for_each, largest, put, take
from fedjax_rec.engine.batching.size_classes import SizeClass, of_users
from fedjax_rec.engine.scores.affine import AffineScorer, is_affine
from fedjax_rec.engine.scores.scorer import Queries, Scorer, rows_at_once

from .evaluation_set import EvaluationSet
from .metrics import Ranks


class Evaluator:
    def __init__(self, sim: Simulator, part: EvaluationSet, scorings: float = math.inf) -> None:
        """`scorings` is about how many times a user will be scored, in all evaluations that share the program."""
        # The sampled negatives are kept on the devices alone: they take 200 MB for a million users.
        self.part = replace(part, candidates=part.candidates[:, :0].copy())
        self.scorings = scorings
        self._sim = sim
        self._items = sim.items
        self._pool = None if part.pool is None else place(part.pool, sim.mesh, EVERYWHERE)
        self._users: list[np.ndarray] = []
        self._held_out: list[np.ndarray] = []
        self.queries: list[Queries] = []
        work = scorings * sim.items * score_cost(sim.plan.storage)
        self._list = jit_by_work(list_queries, work, "k")
        self._count = jit_by_work(rank_queries, work)
        self._predict = jit_by_work(predict_queries, work)
        numbers = process_allgather([group.data.number for group in of_users(sim.classes)], tiled=True)
        shards = [x.reshape(sim.mesh.size, -1) for x in numbers]
        if is_affine(sim.plan):
            self._lay_out(sim, np.hstack(shards), budgets().block[0], part)
        else:
            for own in shards:
                self._lay_out(sim, own, rows_at_once(sim.plan), part)

    def _lay_out(self, sim: Simulator, shards: np.ndarray, at_once: int, part: EvaluationSet) -> None:
        """`shards` has the users of each device. Those who are asked come first, and no shape follows their number."""
        asked = np.isin(shards, part.users)
        most = min(shards.shape[1], part.sample or shards.shape[1])
        chunks = -(-most // at_once)
        chunk = -(-most // chunks)
        slots = np.argsort(~asked, axis=1, kind="stable")[:, :most].astype(np.int32)
        users = np.take_along_axis(np.where(asked, shards, -1), slots, axis=1)
        slots = np.where(users >= 0, slots, -1)
        slots, users = (np.pad(x, [(0, 0), (0, -most % chunk)], constant_values=-1).ravel() for x in (slots, users))

        def padded(lists: ItemLists) -> np.ndarray:
            return lists.padded(users, lists.sizes[users[users >= 0]].max(initial=1), sim.items)

        def placed(x: np.ndarray) -> Array:
            return place(x.reshape(len(x) // chunk, chunk, *x.shape[1:]), sim.mesh, BY_CLIENT)

        held_out = padded(part.held_out)
        candidates = part.candidates[np.searchsorted(part.users, users)]
        lists = (places_in(part.pool, x) for x in (held_out, padded(part.also_known), candidates))
        self.queries.append(Queries(*map(placed, (slots, *lists))))
        self._users.append(users)
        self._held_out.append(held_out)

    def beside(self, part: EvaluationSet) -> "Evaluator":
        """One that asks the same clients about other items."""
        return Evaluator(self._sim, part, self.scorings)

    def compile(self, sim: Simulator, state: State) -> None:
        """Compile without running."""
        self._count.lower(sim, state, self.queries, self._pool).compile()

    def __call__(self, sim: Simulator, state: State) -> Ranks:
        counts = process_allgather(self._count(sim, state, self.queries, self._pool), tiled=True)
        sampled, full = map(self._of_held_out, zip(*counts, strict=True))
        owners = [
            np.broadcast_to(users[:, None], x.shape) for users, x in zip(self._users, self._held_out, strict=True)
        ]
        predictions = None
        if sim.plan.task.rated:
            predicted = self._predict(sim, state, self.queries, self._pool)
            predictions = self._of_held_out(process_allgather(predicted, tiled=True))
        ranks = Ranks.from_counts(
            self._of_held_out(owners), self._of_held_out(self._held_out), sampled, full, predictions
        )
        return ranks if predictions is None else ranks.with_ratings(self.part.data)

    def _of_held_out(self, answers: Sequence[np.ndarray]) -> np.ndarray:
        """One entry for each held-out item, from arrays that are laid out as the queries are."""
        pairs = zip(answers, self._held_out, strict=True)
        return np.concatenate([x.reshape(held_out.shape)[held_out < self._items] for x, held_out in pairs])

    def top(self, sim: Simulator, state: State, k: int) -> tuple[np.ndarray, np.ndarray]:
        """`[users, k]`: each user's best new items, and their scores. Padding is the catalogue's size."""
        ranked = np.arange(self._items) if self.part.pool is None else self.part.pool
        found = process_allgather(self._list(sim, state, self.queries, self._pool, k=min(k, len(ranked))), tiled=True)
        users = np.concatenate(self._users)
        rows = np.argsort(users)[(users < 0).sum() :]
        scores, items = (
            np.concatenate([x.reshape(-1, x.shape[-1]) for x in part])[rows] for part in zip(*found, strict=True)
        )
        return np.where(scores > -np.inf, ranked.take(items, mode="clip"), self._items), scores


def list_queries(sim: Simulator, state: State, queries: list[Queries], pool: Array | None, k: int) -> list[Any]:
    return _for_queries("best", sim, state, queries, pool, k=k)


def predict_queries(sim: Simulator, state: State, queries: list[Queries], pool: Array | None) -> list[Array]:
    return _for_queries("predicted", sim, state, queries, pool)


@jax.jit
def rank_queries(sim: Simulator, state: State, queries: list[Queries], pool: Array | None = None) -> list[Any]:
    return _for_queries("ahead", sim, state, queries, pool)


def _for_queries(
    question: str, sim: Simulator, state: State, queries: list[Queries], pool: Array | None, **options: Any
) -> list[Any]:
    """`queries` has those of each size class, or under an affine score of all together, as `[chunks, chunk, ...]`."""

    def answers(plan: Plan, classes: tuple[SizeClass, ...], state: State, queries: list[Queries], pool: Any) -> Any:
        scorer = Scorer(plan, state, pool)
        if is_affine(plan):
            [asked] = queries
            answer = getattr(AffineScorer(scorer, of_users(classes), asked.slots), question)
            return [_by_chunk(partial(answer, **options), asked)]
        return [
            _by_chunk(jax.vmap(partial(getattr(scorer, question), group, own, **options)), asked)
            for group, own, asked in zip(classes, state.clients, queries, strict=False)
        ]

    return sim.on_devices(answers, [STATE_SPEC, BY_CLIENT, EVERYWHERE], BY_CLIENT, sim.hyper, state, queries, pool)


def _by_chunk(answer: Callable[[Queries], Any], asked: Queries) -> Any:
    """The answers of the chunks in which anyone is asked. The others cost nothing."""
    answer = jax.jit(answer)  # traced once, for its shapes and for the loop

    def add(i: Array, answers: Any) -> Any:
        return put(answers, i, answer(take(asked, i)))

    blank = for_each(len(asked.slots), tree.zeros_like(answer.eval_shape(take(asked, 0))))
    return jax.lax.fori_loop(0, largest((asked.slots[:, 0] >= 0).sum()), add, blank)
