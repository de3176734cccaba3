"""An evaluation set laid out on a simulator's devices, so that a state can be ranked on it."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.data.candidates import places_in
from fedjax_rec.data.dataset import ItemLists
from fedjax_rec.engine import (
    BY_CLIENT,
    EVERYWHERE,
    STATE_SPEC,
    Plan,
    Simulator,
    State,
    budgets,
    compile_ahead,
    hidden_bytes,
    jit_by_work,
    place,
    row_bytes,
    score_cost,
)
from fedjax_rec.engine.batching.placement import Placement
from fedjax_rec.engine.scores.affine import AffineScorer, is_affine
from fedjax_rec.engine.scores.in_silos import by_user
from fedjax_rec.engine.scores.scorer import Queries, Scorer, reads_history, rows_at_once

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
        self._answers = jit_by_work(answers, scorings * _work_of_a_scoring(sim), ("question", "k"))

        users_roster = sim.rosters[0].users
        plan = sim.plan.of_users(users_roster.enrolled)

        # On each device those who are asked come first, and no shape follows their number.
        shards = Placement.of(users_roster, sim.mesh).numbers.reshape(sim.mesh.size, -1)
        asked = np.isin(shards, part.users)
        most = min(shards.shape[1], part.sample or shards.shape[1])
        chunks = -(-most // (budgets().block[0] if is_affine(plan) else rows_at_once(plan)))
        chunk = -(-most // chunks)
        slots = np.argsort(~asked, axis=1, kind="stable")[:, :most].astype(np.int32)
        users = np.take_along_axis(np.where(asked, shards, -1), slots, axis=1)
        slots = np.where(users >= 0, slots, -1)
        slots, users = (np.pad(x, [(0, 0), (0, -most % chunk)], constant_values=-1).ravel() for x in (slots, users))

        def padded(lists: ItemLists) -> np.ndarray:
            return lists.padded(users, lists.sizes[users[users >= 0]].max(initial=1), sim.items)

        def placed(x: np.ndarray) -> Array:
            return place(x.reshape(len(x) // chunk, chunk, *x.shape[1:]), sim.mesh, BY_CLIENT)

        self._users = users
        self._held_out = padded(part.held_out)
        candidates = part.candidates[np.searchsorted(part.users, users)]
        lists = (places_in(part.pool, x) for x in (self._held_out, padded(part.also_known), candidates))
        self.queries = Queries(*map(placed, (slots, *lists)))

    def beside(self, part: EvaluationSet) -> "Evaluator":
        """One that asks the same clients about other items."""
        return Evaluator(self._sim, part, self.scorings)

    def compile(self, sim: Simulator, state: State) -> None:
        """Compile in the background. `state` may be shapes."""
        compile_ahead(self._answers, sim, state, self.queries, self._pool, "ahead")

    def __call__(self, sim: Simulator, state: State) -> Ranks:
        real = self._held_out < self._items
        sampled, full = (x[real] for x in self._ask(sim, state, "ahead"))
        predictions = self._ask(sim, state, "predicted")[real] if sim.plan.task.rated else None
        ranks = Ranks.from_counts(self._users[real.nonzero()[0]], self._held_out[real], sampled, full, predictions)
        return ranks if predictions is None else ranks.with_ratings(self.part.data)

    def top(self, sim: Simulator, state: State, k: int) -> tuple[np.ndarray, np.ndarray]:
        """`[users, k]`: each user's best new items, and their scores. Padding is the catalogue's size."""
        ranked = np.arange(self._items) if self.part.pool is None else self.part.pool
        rows = np.argsort(self._users)[(self._users < 0).sum() :]
        scores, items = (x[rows] for x in self._ask(sim, state, "best", min(k, len(ranked))))
        return np.where(scores > -np.inf, ranked.take(items, mode="clip"), self._items), scores

    def _ask(self, sim: Simulator, state: State, *question: Any) -> Any:
        """The answers, with a row for each entry of `_users`."""
        found = process_allgather(self._answers(sim, state, self.queries, self._pool, *question), tiled=True)
        return jax.tree.map(lambda x: x.reshape(len(self._users), -1), found)


def _work_of_a_scoring(sim: Simulator) -> float:
    """About how many numbers compiled code computes for one user. Blocks of dot products are a library's work."""
    users = sim.rosters[0].users.enrolled
    plan = sim.plan.of_users(users)
    row = row_bytes(plan.storage) / 4
    history = sim.rows / users / (1 + plan.task.negatives) if reads_history(plan) else 0
    an_item = 1 / 4 if is_affine(plan) else row * score_cost(plan.storage)
    return sim.items * an_item + history * (row + hidden_bytes(plan.storage) / 4)


def answers(sim: Simulator, state: State, queries: Queries, pool: Array | None, question: str, k: int = 0) -> Any:
    """`question` names a method of `Scorer`, and `queries` is `[chunks, chunk, ...]`."""

    def on_device(plan: Plan, rosters: Any, state: State, queries: Queries, pool: Any) -> Any:
        scorer = Scorer(*by_user(plan, rosters[0], state), pool)
        answer = getattr(AffineScorer(scorer, queries.slots) if is_affine(scorer.plan) else scorer, question)
        return scorer.by_chunk(partial(answer, k=k) if k else answer, queries, queries.slots)

    return sim.on_devices(on_device, [STATE_SPEC, BY_CLIENT, EVERYWHERE], BY_CLIENT, sim.hyper, state, queries, pool)
