"""The state before the first round."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import HISTORY, Params, Ragged, for_each
from ..batching.roster import Roster
from ..interface import Probe
from ..plans.plan import Plan
from ..plans.storage import Stored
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
        copies = blank_copies(plan, shared, rosters[0], round.width(group) - group.width)
        users = replace(users, private=users.private | copies)
    return replace(state, kept=round.server.kept, clients=users)
