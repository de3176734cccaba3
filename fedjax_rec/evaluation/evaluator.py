"""An evaluation set laid out on a simulator's devices, so that a state can be ranked on it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.engine import BY_CLIENT, STATE_SPEC, Plan, Simulator, State, jit_by_work, place, score_cost
from fedjax_rec.engine.batching.size_classes import SizeClass, of_users
from fedjax_rec.engine.scores.scorer import Queries, Scorer, clients_at_once

from .evaluation_set import EvaluationSet
from .metrics import Ranks


class Evaluator:
    def __init__(self, sim: Simulator, part: EvaluationSet, scorings: float = math.inf) -> None:
        """`scorings` is about how many times a user will be scored, in all evaluations that share the program."""
        # The sampled negatives are kept on the devices alone: they take 200 MB for a million users.
        self.part = replace(part, candidates=part.candidates[:, :0].copy())
        self._items = sim.items
        self._users: list[np.ndarray] = []
        self._held_out: list[np.ndarray] = []
        self.queries: list[Queries] = []
        work = scorings * sim.items * score_cost(sim.plan.storage)
        self._list = jit_by_work(list_queries, work, "k")
        self._count = jit_by_work(rank_queries, work)
        for group in of_users(sim.classes):
            shards = process_allgather(group.data.number, tiled=True).reshape(sim.mesh.size, -1)
            asked = np.isin(shards, part.users)
            most = max(int(asked.sum(axis=1).max()), 1)
            chunk = min(clients_at_once(sim.plan), most)
            slots = np.argsort(~asked, axis=1, kind="stable")[:, :most].astype(np.int32)
            users = np.take_along_axis(np.where(asked, shards, -1), slots, axis=1)
            slots, users = (np.pad(x, [(0, 0), (0, -most % chunk)], constant_values=-1).ravel() for x in (slots, users))
            held_out, also_known = (
                lists.padded(users, max(lists.sizes[users[users >= 0]].max(initial=0), 1), sim.items)
                for lists in (part.held_out, part.also_known)
            )
            arrays = slots, held_out, also_known, part.candidates[np.searchsorted(part.users, users)]
            self.queries.append(
                Queries(*(place(x.reshape(len(x) // chunk, chunk, *x.shape[1:]), sim.mesh, BY_CLIENT) for x in arrays))
            )
            self._users.append(users)
            self._held_out.append(held_out)

    def compile(self, sim: Simulator, state: State) -> None:
        """Compile without running."""
        self._count.lower(sim, state, self.queries).compile()

    def __call__(self, sim: Simulator, state: State) -> Ranks:
        counts = process_allgather(self._count(sim, state, self.queries), tiled=True)
        columns = []
        for users, held_out, (sampled, full) in zip(self._users, self._held_out, counts, strict=True):
            real = held_out < self._items
            owners = np.broadcast_to(users[:, None], real.shape)
            columns.append([x.reshape(real.shape)[real] for x in (owners, held_out, sampled, full)])
        return Ranks.from_counts(*map(np.concatenate, zip(*columns, strict=True)))

    def top(self, sim: Simulator, state: State, k: int) -> tuple[np.ndarray, np.ndarray]:
        """`[users, k]`: each user's best new items, and their scores. Padding is the catalogue's size."""
        found = process_allgather(self._list(sim, state, self.queries, k=min(k, self._items)), tiled=True)
        users = np.concatenate(self._users)
        rows = np.argsort(users)[(users < 0).sum() :]
        scores, items = (
            np.concatenate([x.reshape(-1, x.shape[-1]) for x in part])[rows] for part in zip(*found, strict=True)
        )
        return np.where(scores > -np.inf, items, self._items), scores


def list_queries(sim: Simulator, state: State, queries: list[Queries], k: int) -> list[tuple[Array, Array]]:
    return _for_queries(partial(Scorer.best, k=k), sim, state, queries)


@jax.jit
def rank_queries(sim: Simulator, state: State, queries: list[Queries]) -> list[tuple[Array, Array]]:
    return _for_queries(Scorer.ahead, sim, state, queries)


def _for_queries(answer: Callable[..., Any], sim: Simulator, state: State, queries: list[Queries]) -> list[Any]:
    """`queries` has those of each size class, as `[chunks, chunk, ...]`."""

    def answers(plan: Plan, classes: tuple[SizeClass, ...], state: State, queries: list[Queries]) -> list[Any]:
        scorer = Scorer(plan, state)
        cases = zip(classes, state.clients, queries, strict=False)
        return [jax.lax.map(jax.vmap(partial(answer, scorer, group, own)), asked) for group, own, asked in cases]

    return sim.on_devices(answers, [STATE_SPEC, BY_CLIENT], BY_CLIENT, sim.hyper, state, queries)
