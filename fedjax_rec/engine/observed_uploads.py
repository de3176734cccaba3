"""What the server would receive in the coming round, for an audit. It is the output of the round's own chain."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from .arrays import Params, for_each, take
from .batching.size_classes import SizeClass, of_users
from .machine.devices import EVERYWHERE
from .machine.hardware import compiler_options, jit_with
from .plans.plan import Plan
from .rounds.clients import update_client
from .rounds.opening import Round
from .rounds.round import collect
from .rounds.state import STATE_SPEC, State
from .simulator import Simulator

AT_ONCE = 16


def uploads(sim: Simulator, state: State, users: np.ndarray) -> Iterator[tuple[int, Params]]:
    """Each of `users` with the upload that they would send if chosen: clipped, whole, and with their own noise.

    Under a central mechanism a client adds no noise, and the server never sees these.
    """
    bare, server = jax.device_get((replace(sim, classes=()), replace(state, clients=())))
    for group, own in zip(of_users(sim.classes), state.clients, strict=False):
        slots = np.flatnonzero(np.isin(process_allgather(group.data.number, tiled=True), users))
        picked = process_allgather(_take((group, own.private), slots), tiled=True)
        for start in range(0, len(slots), AT_ONCE):
            chunk = np.arange(start, start + AT_ONCE)
            few, private = jax.tree.map(partial(np.take, indices=chunk, axis=0, mode="clip"), picked)
            sent = jax.device_get(_uploads(bare, server, few, private))
            for i, user in enumerate(few.data.number[: len(slots) - start]):
                yield int(user), jax.tree.map(lambda x, i=i: x[i], sent)


_take = jax.jit(take)


@jit_with(compiler_options)
def _uploads(sim: Simulator, state: State, group: SizeClass, private: Params) -> Params:
    round = Round(sim.plan.at(sim.hyper, state.round, sim.given), state)
    server = round.server

    def one(slot: Array) -> Params:
        upload = update_client(round, group, server.streams.clients.fold(group.data.number), private, slot).upload
        values = server.add(server.zeros(), for_each(1, upload._replace(weight=jnp.ones(()))))
        for transform in round.transforms:
            values = transform.observed(values, upload.user)
        return values

    return jax.vmap(one)(jnp.arange(group.slots))


@jax.jit
def aggregate(sim: Simulator, state: State) -> Params:
    """All that a server sees if it sees no single upload."""

    def total(plan: Plan, classes: tuple[SizeClass, ...], state: State) -> Params:
        return collect(Round(plan, state, classes)).aggregate

    return sim.on_devices(total, [STATE_SPEC], EVERYWHERE, sim.hyper, state)
