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

from ..arrays import WORKING_SET, Params, for_each, only, without
from ..batching.roster import Roster
from ..interface import Outcome, Part, Server, Settings
from ..plans.plan import Plan
from .broadcast import Broadcast
from .state import State, round_streams

IDS, PARAMS = COPY = "copy: ids", "copy: params"  # among a client's private parameters


class LocalCopies(Part):
    """It stores each client's working set after training."""

    entry = "engine.copies"
    state_prefix = "copy: "

    def emit(self, outcome: Outcome, state: Params) -> tuple[Any, Params]:
        return {}, {"ids": outcome.client.ids, "params": only(state["params"], outcome.params)}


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


def blank_copies(plan: Plan, shared: Params, roster: Roster, extra_rows: int) -> Params:
    """The copies before the first round. A method's `extra_rows` are their tails."""
    ids = jnp.zeros(1, jnp.int32)
    sent = jax.eval_shape(lambda: only(plan.storage.shared, Broadcast(plan, shared).download(ids[0], ids)))
    params = tree.zeros_like(sent)

    def rows(row: Array, fill: int = 0) -> Any:
        tail = for_each(roster.slots, for_each(extra_rows, row)) if extra_rows else None
        return replace(roster.spans[WORKING_SET].filled(WORKING_SET, row[None], fill), tail=tail)

    tables = {name: rows(x[0]) for name, x in only(plan.storage.tables, params).items()}
    return {IDS: rows(jnp.int32(plan.items), plan.items), PARAMS: for_each(roster.slots, params) | tables}


def without_probes(state: State, plan: Plan) -> State:
    """The state that a simulator with no probes would have."""
    users = state.clients
    private = users.private if plan.old_tables else without(COPY, users.private)
    return replace(state, probes=(), clients=replace(users, private=private, probes=()))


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
