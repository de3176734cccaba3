"""Score the whole catalogue for each client, a chunk of clients at a time, and rank the held-out items."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.engine.batching.blocks import gather_private, take
from fedjax_rec.engine.batching.devices import BY_CLIENT, EVERYWHERE, place
from fedjax_rec.engine.batching.size_classes import SizeClass
from fedjax_rec.engine.batching.sizes import Sizes
from fedjax_rec.engine.hardware import budgets, jit_by_work
from fedjax_rec.engine.interface.method import Method
from fedjax_rec.engine.local.loops import largest
from fedjax_rec.engine.ranking import count_ahead
from fedjax_rec.engine.simulator import Hyper, Simulator
from fedjax_rec.engine.state import STATE_SPEC, ClientState, State
from fedjax_rec.evaluation.evaluation_set import Exam
from fedjax_rec.evaluation.metrics import Ranks


def catalogue_scores(method: Method, items: int, state: State, own: ClientState, slot: Array) -> Array:
    """One client's `[items]` scores. They leave out `history` rows, whose items are never ranked."""
    declared = method.parameters()
    private = {
        name: jnp.zeros((items, *x.shape[2:])) if declared[name].rows == "history" else take(x, slot)
        for name, x in own.private.items()
    }
    if method.config.get("eval.table") != "local":
        return method.score(state.shared | private)

    copy, last_round = take((own.copy, own.last_round), slot)
    kept = max((len(tables) for tables in state.tables.values()), default=None)
    # A client that never took part, or whose table is no longer kept, has only the server's.
    has_copy = (last_round >= 0) & (True if kept is None else state.round - last_round <= kept)
    began_with = {name: x[0] if kept == 1 else x[last_round % kept] for name, x in state.tables.items()}
    untrained = method.score(copy.params | began_with | private)
    trained = method.score(copy.params | gather_private(declared, own.private, slot, copy.ids))
    return jnp.where(has_copy, untrained.at[copy.ids].set(trained, mode="drop"), method.score(state.shared | private))


def user_scores(sim: Simulator, state: State, user: int) -> np.ndarray:
    """The `[items]` scores of one user of the data set."""
    for group, own in zip(sim.classes, state.clients, strict=True):
        for slot in np.flatnonzero(process_allgather(group.users, tiled=True) == user):
            return np.asarray(_one_user(sim, state, own, slot))
    raise IndexError(user)


@jax.jit
def _one_user(sim: Simulator, state: State, own: ClientState, slot: Array) -> Array:
    scores = catalogue_scores(sim.configured(sim.hyper), sim.items, state, own, slot)
    return jax.lax.with_sharding_constraint(scores, jax.NamedSharding(sim.mesh, EVERYWHERE))


@struct.dataclass
class _Questions:
    """The examined clients of one size class, as `[chunks, chunk, ...]`."""

    slots: Array
    held_out: Array
    also_known: Array
    candidates: Array


class Evaluator:
    """An exam laid out on a simulator's devices."""

    def __init__(self, sim: Simulator, exam: Exam, scorings: float = math.inf) -> None:
        """`scorings` is about how many times a user will be scored, in all evaluations that share the program."""
        self._items = sim.items
        self._users: list[np.ndarray] = []
        self._held_out: list[np.ndarray] = []
        self._questions: list[_Questions] = []
        cost = 1 + Sizes.of(sim.configured(sim.hyper)).hidden // 16
        budget = budgets().scores_at_once // cost
        self._count = jit_by_work(_count_ahead, scorings * sim.items * cost)
        for group in sim.classes:
            hands = process_allgather(group.users, tiled=True).reshape(sim.mesh.size, -1)
            asked = np.isin(hands, exam.users)
            most = max(int(asked.sum(axis=1).max()), 1)
            chunk = min(max(budget // sim.items, 1), most)
            slots = np.argsort(~asked, axis=1, kind="stable")[:, :most].astype(np.int32)
            users = np.take_along_axis(np.where(asked, hands, -1), slots, axis=1)
            slots, users = (np.pad(x, [(0, 0), (0, -most % chunk)], constant_values=-1).ravel() for x in (slots, users))
            held_out, also_known = (
                lists.padded(users, max(lists.sizes[users[users >= 0]].max(initial=0), 1), sim.items)
                for lists in (exam.held_out, exam.also_known)
            )
            arrays = slots, held_out, also_known, exam.candidates[np.searchsorted(exam.users, users)]
            self._questions.append(
                _Questions(*(place(x.reshape(-1, chunk, *x.shape[1:]), sim.mesh, BY_CLIENT) for x in arrays))
            )
            self._users.append(users)
            self._held_out.append(held_out)

    def compile(self, sim: Simulator, state: State) -> None:
        """Compile without running."""
        self._count.lower(sim, state, self._questions).compile()

    def __call__(self, sim: Simulator, state: State) -> Ranks:
        counts = process_allgather(self._count(sim, state, self._questions), tiled=True)
        columns = []
        for users, held_out, (sampled, full) in zip(self._users, self._held_out, counts, strict=True):
            real = held_out < self._items
            owners = np.broadcast_to(users[:, None], real.shape)
            columns.append([x.reshape(real.shape)[real] for x in (owners, held_out, sampled, full)])
        return Ranks.from_counts(*map(np.concatenate, zip(*columns, strict=True)))


@jax.jit
def _count_ahead(sim: Simulator, state: State, questions: list[_Questions]) -> list[tuple[Array, Array]]:
    def on_device(
        classes: tuple[SizeClass, ...], state: State, hyper: Hyper, questions: list[_Questions]
    ) -> list[tuple[Array, Array]]:
        def answer(group: SizeClass, own: ClientState, asked: _Questions) -> tuple[Array, Array]:
            scores = catalogue_scores(sim.configured(hyper), sim.items, state, own, asked.slots)
            known = jnp.concatenate([take(group.history, asked.slots), asked.also_known])
            turns = largest((asked.held_out < sim.items).sum())
            return count_ahead(scores, asked.held_out, known, asked.candidates, turns)

        return [
            jax.lax.map(jax.vmap(partial(answer, group, own)), asked)
            for group, own, asked in zip(classes, state.clients, questions, strict=True)
        ]

    specs = BY_CLIENT, STATE_SPEC, EVERYWHERE, BY_CLIENT
    count = jax.shard_map(on_device, mesh=sim.mesh, in_specs=specs, out_specs=BY_CLIENT, check_vma=False)
    return count(sim.classes, state, sim.hyper, questions)
