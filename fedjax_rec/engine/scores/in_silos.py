"""Users are scored one by one, also in silos: each with their own p, and with their silo's other parameters."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from ..arrays import Params, only, put, take, without
from ..batching.roster import Roster
from ..machine.devices import AXIS
from ..plans.given import OF_SILOS
from ..plans.plan import Plan
from ..rounds.local_copies import IDS, PARAMS
from ..rounds.state import State


def by_user(plan: Plan, roster: Roster, state: State) -> tuple[Plan, Roster, State]:
    """The plan, this device's roster and the state in which the clients are the users."""
    if not plan.on_silos:
        return plan, roster, state
    users = roster.users
    numbers = roster.data.own["members"].user.blocks
    vectors = {
        name: _on_all(x.blocks, numbers, users.enrolled) for name, x in only(["p"], state.clients.private).items()
    }
    alone = replace(plan.of_users(users.enrolled), given=plan.given | {OF_SILOS: of_silos(plan, roster, state)})
    return alone, users, state.with_clients(replace(state.clients, private=take(vectors, users.data.number)))


def of_silos(plan: Plan, roster: Roster, state: State) -> Params:
    """`[silos, ...]` on every device: what each silo's users are scored with, beside the broadcast and their own p."""
    storage = plan.storage
    group = roster.classes[-1]
    private = state.clients.private

    def by_item(rows: Array, ids: Array) -> Array:
        return put(jnp.zeros((plan.items, *rows.shape[1:]), rows.dtype), ids, rows)

    def one(slot: Array) -> Params:
        own = group.read(without(["p"], only(storage.own, private)), slot)
        history = group.read(roster.data.items, slot)
        own = {name: by_item(x, history) if storage[name].history_only else x for name, x in own.items()}
        if not plan.old_tables:
            return own
        ids, copy = group.read((private[IDS], private[PARAMS]), slot)
        copy = {name: by_item(x, ids) if name in storage.tables else x for name, x in copy.items()}
        return own | tree.where(take(state.clients.last_round, slot) >= 0, copy, only(copy, state.shared))

    return _on_all(jax.vmap(one)(jnp.arange(roster.slots)), roster.data.number, plan.clients)


def _on_all(values: Any, numbers: Array, count: int) -> Any:
    """Each device's `values`, as `[count, ...]` in the order of their `numbers`."""

    def one(x: Array) -> Array:
        return jax.lax.psum(put(jnp.zeros((count, *x.shape[numbers.ndim :]), x.dtype), numbers, x), AXIS)

    return jax.tree.map(one, values)
