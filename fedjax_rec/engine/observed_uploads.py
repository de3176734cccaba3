"""What the server would receive in the coming round, for an audit. It is the output of the round's own chain."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.engine.arrays.blocks import take
from fedjax_rec.engine.batching.size_classes import SizeClass, honest
from fedjax_rec.engine.interface.method import Method, Params
from fedjax_rec.engine.machine.devices import EVERYWHERE
from fedjax_rec.engine.rounds.clients import ClientUpdate
from fedjax_rec.engine.rounds.round import collect
from fedjax_rec.engine.rounds.state import STATE_SPEC, State
from fedjax_rec.engine.simulator import Simulator

AT_ONCE = 16


def uploads(sim: Simulator, state: State, users: np.ndarray) -> Iterator[tuple[int, Params]]:
    """Each of `users` with the upload that they would send if chosen: clipped, whole, and with their own noise.

    Under a central mechanism a client adds no noise, and the server never sees these.
    """
    bare, server = jax.device_get((replace(sim, classes=()), replace(state, clients=())))
    for group, own in zip(honest(sim.classes), state.clients, strict=False):
        slots = np.flatnonzero(np.isin(process_allgather(group.users, tiled=True), users))
        picked = process_allgather(_take((group, own.private), slots), tiled=True)
        for start in range(0, len(slots), AT_ONCE):
            chunk = np.arange(start, start + AT_ONCE)
            part, private = jax.tree.map(partial(np.take, indices=chunk, axis=0, mode="clip"), picked)
            sent = jax.device_get(_uploads(bare, server, part, private))
            for i, user in enumerate(part.users[: len(slots) - start]):
                yield int(user), jax.tree.map(lambda x, i=i: x[i], sent)


_take = jax.jit(take)


@jax.jit
def _uploads(sim: Simulator, state: State, group: SizeClass, private: Params) -> Params:
    update = ClientUpdate.of(sim.configured(sim.hyper, state.round), (), sim.clients, sim.items, state)

    def one(slot: Array) -> Params:
        upload = update.client(group, update.stream.fold(group.users), private, slot)[2]
        values = update.server.add(
            update.server.zeros(), jax.tree.map(lambda x: x[None], upload._replace(weight=jnp.ones(())))
        )
        for transform in update.layout.transforms:
            values = transform.observed(values, upload.user)
        return values

    return jax.vmap(one)(jnp.arange(len(group.users)))


@jax.jit
def aggregate(sim: Simulator, state: State) -> Params:
    """All that a server sees if it sees no single upload."""

    def total(method: Method, classes: tuple[SizeClass, ...], state: State) -> Params:
        return collect(ClientUpdate.of(method, classes, sim.clients, sim.items, state), classes)[1]

    return sim._on_devices(total, [STATE_SPEC], EVERYWHERE, sim.hyper, state)
