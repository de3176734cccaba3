"""What is read from a state's coming round: its uploads, their aggregate, a learning rate, and its faults."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .arrays import HISTORY, Params, dense, masked, not_finite, only, take
from .batching.roster import Roster, SizeClass
from .local.optimizers import first_step
from .machine.devices import AXIS, EVERYWHERE
from .machine.hardware import compiler_options, jit_with
from .plans.plan import Plan
from .rounds.broadcast import Broadcast, broadcast
from .rounds.clients import clip_and_send, start_client, train_locally
from .rounds.cohorts import choose_cohort
from .rounds.opening import Round
from .rounds.state import STATE_SPEC, State
from .simulator import Simulator, play

AT_ONCE = 16


def uploads(sim: Simulator, state: State, users: np.ndarray) -> Iterator[tuple[int, Params]]:
    """Each of `users` with the upload that they would send if chosen: clipped, whole, and with their own noise.

    Under a central mechanism a client adds no noise, and the server never sees these.
    """
    placement = sim.placements[0]
    users = np.asarray(users)[np.argsort(placement.sizes(HISTORY)[users])]  # so that a chunk needs few rows
    for start in range(0, len(users), AT_ONCE):
        chunk = users[start : start + AT_ONCE]
        sent = jax.device_get(_uploads(sim, state, placement.slots[np.resize(chunk, AT_ONCE)]))
        for i, user in enumerate(chunk):
            yield int(user), jax.tree.map(lambda x, i=i: x[i], sent)


@jit_with(compiler_options)
def _uploads(sim: Simulator, state: State, slots: Array) -> Params:
    """`slots` are counted through all devices."""

    def on_device(plan: Plan, rosters: tuple[Roster, ...], state: State, slots: Array) -> Params:
        round = Round(replace(plan, own_noise=plan.privacy.mechanism.local and "privacy.noise" in plan.config), state)
        server = round.server
        sent = broadcast(plan, server)
        roster = rosters[0]

        def one(group: SizeClass, slot: Array) -> Params:
            stream = server.streams.clients.fold(take(roster.data.number, slot))
            trained = train_locally(round, sent, start_client(round, group, state.clients.private, slot, stream))
            upload = clip_and_send(round, trained).upload
            return server.whole(upload)

        here = slots // roster.slots == jax.lax.axis_index(AXIS)
        found = roster.for_slots(jnp.where(here, slots % roster.slots, -1), one)
        return jax.lax.psum(masked(here, found), AXIS)

    return sim.on_devices(on_device, [STATE_SPEC, EVERYWHERE], EVERYWHERE, sim.hyper, state, slots)


@jax.jit
def aggregate(sim: Simulator, state: State) -> Params:
    """All that a server sees if it sees no single upload."""
    return play(sim, state, sim.hyper).aggregate


@jax.jit
def private_rate(sim: Simulator, state: State) -> Array:
    """In the state's coming round, the largest step that a gradient of ones gives a private parameter, buffers aside.

    It is NaN if no optimiser steps on one. `update` is traced for its optimisers alone, so no training is compiled.
    """

    def rate(plan: Plan, rosters: tuple[Roster, ...], state: State) -> Array:
        method = plan.method
        round = Round(plan, state)
        start = start_client(
            round, rosters[0].classes[0], state.clients.private, jnp.int32(0), round.server.streams.clients
        )
        optimizers = train_locally(round, broadcast(plan, round.server), start).client.optimizers
        if "p" not in optimizers and hasattr(method, "user_optimizer"):  # it steps on p by itself
            optimizers = optimizers | {"p": method.user_optimizer()}
        names = [name for name in plan.storage.trained(shared=False) if name not in method.buffer]
        steps = [first_step(optimizer, start.stored[name]) for name, optimizer in only(names, optimizers).items()]
        return jnp.stack(steps).max() if steps else jnp.full((), jnp.nan)

    return sim.on_devices(rate, [STATE_SPEC], EVERYWHERE, sim.hyper, state)


def faults(plan: Plan, rosters: Sequence[Roster], state: State) -> list[dict[str, Params]]:
    """For each roster, `[slots]` flags by name in each stage: `local`, `upload`, `sent` and `loss`."""
    round = Round(plan, state, rosters)
    sent = broadcast(plan, round.server)
    return [
        roster.gather(roster.classes, chosen, partial(_flags, round, sent, own.private))
        for roster, chosen, own in zip(rosters, choose_cohort(round), state.populations, strict=True)
    ]


def _flags(round: Round, sent: Broadcast, private: Params, group: SizeClass, slot: Array) -> dict[str, Params]:
    stream = round.server.streams.clients.fold(take(group.roster.data.number, slot))
    trained = train_locally(round, sent, start_client(round, group, private, slot, stream))
    result = clip_and_send(round, trained)
    storage = round.storage

    def flagged(values: Params, kinds: Params) -> Params:
        """Padding may hold anything."""
        real = {name: masked(trained.client.real, x) if kinds[name].by_item else x for name, x in dense(values).items()}
        return {name: not_finite(x) > 0 for name, x in real.items()}

    return {
        "local": flagged(only(storage.own, trained.params), storage),
        "upload": flagged(trained.upload, storage.messages),
        "sent": flagged(result.upload.values, storage.messages),
        "loss": flagged(only(["loss"], result.emitted[round.parts.index(round.measures)]["means"]), storage),
    }
