"""The state before the first round."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import BLOCK, HISTORY, MEMBERS, WORKING_SET, Params, Ragged, Spans, dense, for_each
from ..batching.roster import Roster, Shape, SizeClass
from ..interface import Probe, is_silo
from ..local.tasks import ClientData
from ..plans.given import stand_ins
from ..plans.plan import Plan
from ..plans.storage import Stored
from .broadcast import broadcast
from .clients import start_client, train_locally
from .local_copies import blank_copies
from .opening import Round
from .probing import first_memory
from .state import ClientState, State, first_stream


def initial_state(plan: Plan, rosters: Sequence[Roster], seed: Array, given: Params, probes: Sequence[Probe]) -> State:
    """`given` are shared parameters that are not to be drawn."""
    storage = plan.storage
    stream = first_stream(seed)
    shared = {name: kind.first(stream, plan.items, given) for name, kind in (storage.shared | storage.records).items()}
    shared |= {name: for_each(plan.clients, shared[name]) for name in storage.records}

    def private(kind: Stored, roster: Roster) -> Any:
        if kind.name == "p" and is_silo(roster.data):
            users = roster.data.own["members"].user.blocks
            streams = for_each(len(users), for_each(BLOCK, stream)) if kind.declared.common else stream.fold(users)
            return Ragged(jax.vmap(jax.vmap(partial(kind.draw, items=plan.items)))(streams), MEMBERS)
        if not (kind.by_item or kind.declared.copy_of or kind.declared.common):
            return jax.vmap(partial(kind.draw, items=plan.items))(stream.fold(roster.data.number))
        value = kind.first(stream, plan.items, given)
        if kind.history_only:
            return Ragged(value.at[roster.data.items.blocks].get(mode="fill", fill_value=0), HISTORY)
        return for_each(roster.slots, value)

    def clients(roster: Roster) -> ClientState:
        kinds = storage.private | storage.of_populations[roster.population]
        return ClientState(
            private={name: private(kind, roster) for name, kind in kinds.items()} | roster.fitted,
            rounds=jnp.zeros(roster.slots, jnp.int32),
            last_round=jnp.full(roster.slots, -1, jnp.int32),
            probes=() if roster.population else tuple(first_memory(probe, roster) for probe in probes),
        )

    state = State(
        round=jnp.zeros((), jnp.int32),
        seed=seed,
        shared=shared,
        optimizer=plan.method.server_state(shared),
        probes=tuple(probe.server_memory(plan.items) for probe in probes),
        kept={},
        clients=clients(rosters[0]),
        added=tuple(map(clients, rosters[1:])),
    )
    round = Round(plan, state, first=True)
    users = state.clients
    if plan.keeps_copies:
        group = rosters[0].classes[0]
        changed = partial(_changed_by_training, round, group, users.private)
        copies = blank_copies(plan, shared, rosters[0], round.width(group) - group.width, changed)
        users = replace(users, private=users.private | copies)
    return replace(state, kept=round.server.kept, clients=users)


def _changed_by_training(round: Round, group: SizeClass, private: Params) -> Params:
    """Those of one client's parameters for which `update` returns other arrays than it was given."""
    start = start_client(round, group, private, jnp.int32(0), round.server.streams.clients)
    trained = train_locally(round, broadcast(round.plan, round.server), start)
    changed = {name: x for name, x in trained.params.items() if x is not trained.given.get(name)}
    # Factors stand for a table only beside the rows that were sent.
    return {
        name: x if getattr(x, "table", None) is trained.given.get(name) else dense(x) for name, x in changed.items()
    }


def state_shapes(plan: Plan, sizes: np.ndarray, probes: Sequence[Probe]) -> State:
    """The shapes of a state, before any data is at hand. `sizes` are the lengths of the histories, or of a sample."""

    def roster(population: int, clients: int) -> Roster:
        lengths = {HISTORY: sizes, WORKING_SET: np.broadcast_to(plan.width(sizes), sizes.shape)}
        slots = jnp.zeros(clients, jnp.int32)
        spans = {of: Spans(slots, slots, int(clients * np.ceil(x / BLOCK).mean()) + 1) for of, x in lengths.items()}
        items = spans[HISTORY].filled(HISTORY, slots[:1])
        data = ClientData(slots, slots, items, dict.fromkeys(("timeline", "age", "rating"), items), {})
        longest = int(sizes.max())
        return Roster(data, {}, spans, population, clients, (Shape(longest, int(plan.width(longest)), 0, 1, clients),))

    def state() -> State:
        rosters = [roster(i, count) for i, count in enumerate(counts) if count]
        return initial_state(
            plan.at(plan.numbers, 0, stand_ins(plan.config)), rosters, jnp.zeros(2, jnp.uint32), {}, probes
        )

    counts = [int(population.count()) for population in plan.populations]
    try:
        return jax.eval_shape(state)
    except Exception:
        plan.check()  # which names the cause, if that is a key
        raise
