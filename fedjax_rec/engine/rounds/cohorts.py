"""Who takes part in a round, and what the rule hears from them."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.errors import InputError

from ..arrays import among_largest, places_of, put, take
from ..batching.size_classes import SizeClass, of_users
from ..interface import Clients
from ..machine.devices import AXIS
from ..plans.plan import Plan
from ..plans.storage import state_of
from .opening import Round
from .state import round_streams, seed_of


def cohorts(round: Round) -> list[Array]:
    """Who of each size class takes part. Each population is chosen apart, so guests change no user's turn."""
    masks = []
    for index, population in enumerate(round.populations):
        if members := [group for group in round.classes if group.population == index]:
            numbers = _joined([group.data.number for group in members])
            chosen = population.chosen(numbers) if index else _chosen_users(round, members, numbers)
            masks += jnp.split(chosen, list(accumulate(group.slots for group in members[:-1])))
    return masks


def _joined(by_class: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *by_class)


def _chosen_users(round: Round, members: Sequence[SizeClass], numbers: Array) -> Array:
    server = round.server
    chances = _joined([group.data.own.get("chance") for group in members])
    if round.cohort.has_priorities:
        chosen = _by_priority(round, numbers, numbers >= 0 if chances is None else (numbers >= 0) & (chances > 0))
    else:
        chosen = round.cohort.drawn(server.streams.cohort, numbers)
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

    owns = round.state.clients[: len(of_users(round.classes))]
    held = Clients(
        number=numbers,
        present=present,
        rounds=_joined([own.rounds for own in owns]),
        last_round=_joined([own.last_round for own in owns]),
        notes=_joined([state_of(rule, own.private) for own in owns]),
    )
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
        stream = round_streams(seed_of(rng), round).cohort
        return so_far + plan.at(numbers).cohort.drawn(stream, jnp.arange(plan.clients))

    return jax.lax.fori_loop(0, rounds, add, jnp.zeros(plan.clients, jnp.int32))
