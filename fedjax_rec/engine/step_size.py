"""The learning rate that a method gives its private parameters, read from its own `update`."""

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine.arrays.blocks import take
from fedjax_rec.engine.batching.size_classes import SizeClass
from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Method
from fedjax_rec.engine.local.optimizers import first_step
from fedjax_rec.engine.machine.devices import EVERYWHERE
from fedjax_rec.engine.rounds.clients import ClientUpdate
from fedjax_rec.engine.rounds.state import STATE_SPEC, State
from fedjax_rec.engine.simulator import Simulator


@jax.jit
def private_rate(sim: Simulator, state: State) -> Array:
    """In the state's coming round, the largest step that a gradient of ones gives a private parameter, buffers aside.

    It is NaN if no optimiser steps on one. `update` is traced for its optimisers alone, so no training is compiled.
    """

    def rate(method: Method, classes: tuple[SizeClass, ...], state: State) -> Array:
        update, slot = ClientUpdate.of(method, (), sim.clients, sim.items, state), jnp.int32(0)
        layout, group = update.layout, classes[0]
        samples, user = update.samples(group, update.stream, slot)
        client = Client(layout, update.server, samples, update.stream, user, take(group.ages, slot))
        private = layout.gather(layout.of(layout.own, state.clients[0].private), slot, samples.ids)
        method.update(layout.received(update.sent, state.shared, user, samples.ids) | private, client)
        optimizers = client.optimizers
        if "p" not in optimizers and hasattr(method, "user_optimizer"):  # it steps on p by itself
            optimizers = optimizers | {"p": method.user_optimizer()}
        steps = []
        for name in layout.trained(shared=False):
            if name in optimizers and name not in method.buffer:
                steps.append(first_step(optimizers[name], private[name]))
        return jnp.stack(steps).max() if steps else jnp.full((), jnp.nan)

    return sim._on_devices(rate, [STATE_SPEC], EVERYWHERE, sim.hyper, state)
