"""Clients that learn their private parameters anew from other histories, while the server's stand still.

Going on from the trained ones is no more accurate, and is slower to follow a change of taste.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_rec.aggregators.mean import Mean
from fedjax_rec.cohorts import Uniform
from fedjax_rec.data import Dataset
from fedjax_rec.engine import (
    COUNTS,
    ClientState,
    Params,
    Plan,
    Simulator,
    State,
    class_bounds,
    jit_by_work,
    only,
    row_bytes,
)
from fedjax_rec.engine.rounds.faults import not_finite

_ROUNDS = 50
# With the server still, nothing that happens between it and a client matters.
ALONE = {"participation": 1.0, "devices": 0, "network.dropout": 0.0, "network.delay": 0}


def clients_alone(
    plan: Plan, data: Dataset, trained_on: Dataset, bounds: Sequence[int] = (), members: np.ndarray | None = None
) -> Simulator:
    """A simulator of the users of `data`, or of its `members`, for a run of `plan` that was `trained_on` other data."""
    makers = plan.makers
    alone = replace(
        plan,
        makers=makers._replace(
            aggregator=makers.method.aggregator or Mean, populations=makers.populations[:1], cohort=Uniform
        ),
        clients=data.users,
        items=data.items,
        compiled=tuple((name, ALONE.get(name, x)) for name, x in plan.compiled),
        schedules=tuple((name, x) for name, x in plan.schedules if name not in ALONE),
        old_tables=min(plan.old_tables, 1),
        numbers={name: ALONE.get(name, x) for name, x in plan.numbers.items() if name != "clients"},
    )
    bounds = bounds or class_bounds(data.train.sizes, alone, rounds=_ROUNDS if _learns(alone) else 1)
    return Simulator.create(alone, data, bounds, members=members, trained_on=trained_on)


def refitted(sim: Simulator, shared: Params, kept: Params, rng: Array) -> State:
    """The state of `sim`'s clients after they have trained on these `shared` parameters.

    Of what the server's parts have `kept`, they need the counts that their negatives follow.
    """
    state = jit_by_work(Simulator.init, 0)(sim, rng)
    counts = {name: np.pad(x, (0, sim.items - len(x))) for name, x in only([COUNTS], kept).items()}
    state = replace(state, shared=_overlaid(state.shared, shared), kept=_overlaid(state.kept, counts))
    work = sim.rows * row_bytes(sim.plan.storage) * _ROUNDS
    return jit_by_work(_train_clients, work)(sim, state) if _learns(sim.plan, sim.classes[0].fitted) else state


def _learns(plan: Plan, fitted: Collection[str] = ()) -> bool:
    """Whether a round changes anything of a client's that its scores depend on."""
    storage = plan.storage
    unfitted = [name for name in storage.private if name in storage.own and name not in fitted]
    return bool(storage.trained(shared=False) or unfitted or plan.old_tables)


def _overlaid(own: Params, given: Params) -> Params:
    def placed(x: jax.Array, like: jax.Array) -> jax.Array:
        return jax.device_put(np.asarray(x), like.sharding)

    return jax.tree.map(placed, own | given, own)


def _train_clients(sim: Simulator, state: State) -> State:
    """Rounds of which only the clients' half is kept. A client that would diverge stays as it was."""

    def one(_: int, before: State) -> State:
        after, _metrics = sim.round(before, {})
        clients = tuple(map(jax.vmap(_if_finite), after.clients, before.clients))
        return replace(before, round=after.round, clients=clients, old_tables=after.old_tables)

    return jax.lax.fori_loop(0, _ROUNDS, one, state)


def _if_finite(new: ClientState, old: ClientState) -> ClientState:
    finite = not_finite(new) == 0
    return jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, old)
