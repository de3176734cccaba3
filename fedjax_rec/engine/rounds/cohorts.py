"""Who takes part in a round."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.errors import InputError

from ..arrays import among_largest, is_ragged, places_of, put, take
from ..interface import Clients
from ..local.tasks import ClientData
from ..machine.devices import AXIS
from ..plans.plan import Plan
from ..plans.storage import state_of
from .opening import Round
from .state import round_streams, seed_of


def choose_cohort(round: Round) -> list[Array]:
    """For each roster, which of its slots take part. Each is chosen apart, so added clients displace no user."""
    added = [round.populations[roster.population].chosen(roster.data.number) for roster in round.rosters[1:]]
    return [_chosen_users(round, round.rosters[0].data), *added]


def _chosen_users(round: Round, users: ClientData) -> Array:
    server = round.server
    numbers = users.number
    chances = users.own.get("chance")
    if round.cohort.has_priorities:
        chosen = _by_priority(round, numbers, numbers >= 0 if chances is None else (numbers >= 0) & (chances > 0))
    else:
        chosen = round.cohort.drawn(server.streams, numbers)
    return chosen if chances is None else chosen & (server.stream("chances").uniform(numbers) < chances)


def _by_priority(round: Round, numbers: Array, present: Array) -> Array:
    """Every device gathers what the server holds of all clients, and so makes the same choice."""
    rule = round.cohort
    server = round.server
    room = round.plan.clients
    places = jnp.where(numbers >= 0, places_of(server.streams.cohort, numbers, server.clients), room)

    def gathered(values: Array) -> Array:
        spread = put(jnp.zeros((room, *values.shape[1:]), values.dtype), places, values)
        return jax.lax.psum(spread, AXIS).astype(values.dtype)

    own = round.state.clients
    notes = {name: x for name, x in state_of(rule, own.private).items() if not is_ragged(x)}
    held = Clients(number=numbers, present=present, rounds=own.rounds, last_round=own.last_round, notes=notes)
    clients = jax.tree.map(gathered, held)
    priorities = jnp.asarray(rule.choose(clients))
    if priorities.shape != (room,):
        raise InputError(f"{rule.name}'s choose must give one number a client, not the shape {list(priorities.shape)}.")
    chosen = among_largest(jnp.where(clients.present, priorities, -jnp.inf), server.cohort)
    return present & take(chosen, places)


def rounds_drawn(plan: Plan, rng: Array, rounds: int) -> Array:
    """`[clients]`: in how many rounds each is drawn, in a run started with `rng`. By priority, it may be in all."""
    if plan.cohort.has_priorities:
        return jnp.full(plan.clients, rounds)
    return _rounds_drawn(plan, dict(plan.numbers), rng, rounds)


@partial(jax.jit, static_argnames="plan")
def _rounds_drawn(plan: Plan, numbers: Mapping[str, Any], rng: Array, rounds: int) -> Array:
    def add(round: Array, so_far: Array) -> Array:
        streams = round_streams(seed_of(rng), round)
        return so_far + plan.at(numbers, round).cohort.drawn(streams, jnp.arange(plan.clients))

    return jax.lax.fori_loop(0, rounds, add, jnp.zeros(plan.clients, jnp.int32))
