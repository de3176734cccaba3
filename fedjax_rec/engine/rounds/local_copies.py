"""Each client's trained copy of the shared parameters, for `eval.table=local` and for probes.

A client trains only the rows of its working set. So its copy is those rows, over the table that it was sent.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from ..arrays import WORKING_SET, Outer, Params, Shifted, dense, factored, for_each, is_outer, only, without
from ..batching.roster import Roster
from ..interface import Outcome, Part, Server, Settings
from ..plans.plan import Plan
from .broadcast import Broadcast
from .state import State, round_streams

IDS, PARAMS = COPY = "copy: ids", "copy: params"  # among a client's private parameters


class LocalCopies(Part):
    """It stores each client's working set after training.

    Probes need it only within the round, while the tables that were sent are at hand. So for them it stores just
    what was trained, and of a table that moved by an outer product, the two factors.
    """

    entry = "engine.copies"
    state_prefix = "copy: "

    @factored
    def emit(self, outcome: Outcome, state: Params) -> tuple[Any, Params]:
        trained = only(state["params"], outcome.params)
        params = {name: x.shift if is_outer(state["params"][name]) else dense(x) for name, x in trained.items()}
        return {}, only(state, {"ids": outcome.client.ids, "params": params})


class OldTables(Part):
    """It keeps the server's last tables in a ring: round t began with entry t mod n."""

    entry = "eval.table"

    def __init__(self, config: Settings, plan: Plan) -> None:
        super().__init__(config)
        self._plan = plan

    def init(self) -> Params:
        return for_each(self._plan.old_tables, tree.zeros_like(only(self._plan.storage.tables, self.server.shared)))

    def update(self, sums: Params) -> Params:
        place = self.server.round % self._plan.old_tables
        return {name: x.at[place].set(self.server.shared[name]) for name, x in self.state.items()}


def blank_copies(plan: Plan, shared: Params, roster: Roster, extra_rows: int, trained: Callable[[], Params]) -> Params:
    """The copies before the first round. A method's `extra_rows` are their tails, and `trained` is one's update."""
    ids = jnp.zeros(1, jnp.int32)
    sent = jax.eval_shape(lambda: only(plan.storage.shared, Broadcast(plan, shared).download(ids[0], ids)))
    params = tree.zeros_like(sent)

    def rows(row: Array, fill: int = 0) -> Any:
        tail = for_each(roster.slots, for_each(extra_rows, row)) if extra_rows else None
        return replace(roster.spans[WORKING_SET].filled(WORKING_SET, row[None], fill), tail=tail)

    def whole(name: str) -> Any:
        return rows(params[name][0]) if name in plan.storage.tables else for_each(roster.slots, params[name])

    def in_factors(name: str) -> Outer:
        row = params[name][0]
        return Outer(rows(row[0]), for_each(roster.slots, row))

    if plan.old_tables:
        return {IDS: rows(jnp.int32(plan.items), plan.items), PARAMS: {name: whole(name) for name in params}}
    changed = only(params, jax.eval_shape(trained))
    return {PARAMS: {name: in_factors(name) if isinstance(x, Shifted) else whole(name) for name, x in changed.items()}}


def with_copy(sent: Params, copy: Params) -> Params:
    """A client's download, as its training left it."""
    return sent | {name: sent[name] + x.dense() if is_outer(x) else x for name, x in copy.items()}


def without_probes(state: State, plan: Plan) -> State:
    """The state that a simulator with no probes would have."""
    state = lasting(state, plan)
    return replace(state, probes=(), clients=replace(state.clients, probes=()))


def lasting(state: State, plan: Plan) -> State:
    """Without the copies that only probes read, since each round writes those before it reads them."""
    users = state.clients
    return state if plan.old_tables else replace(state, clients=replace(users, private=without(COPY, users.private)))


def local_scores(
    score: Callable[[Params], Array],
    server: Server,
    state: State,
    user: Array,
    last_round: Array,
    whole: Params,
    rows: Params,
    copy: Params,
) -> Array:
    """One client's `[items]` scores on its own copy.

    `whole` has its parameters with the server's tables, and `rows` has them in the rows of its last working set.
    """
    received = last_round
    if server.delay:
        lag = replace(server, streams=round_streams(state.seed, last_round)).lag(user)
        received = jnp.maximum(last_round - lag, 0)
    ring = state.kept[OldTables.entry]
    sent = {name: x[0] if len(x) == 1 else x[received % len(x)] for name, x in ring.items()}
    scores = score(whole | copy[PARAMS] | sent).at[copy[IDS]].set(score(rows | copy[PARAMS]), mode="drop")
    # A client that never took part, or whose table has left the ring, has only the server's.
    has_copy = last_round >= 0
    for x in ring.values():
        has_copy &= state.round - received <= len(x)
    return jnp.where(has_copy, scores, score(whole))
