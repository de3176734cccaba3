"""The learning rate that a method gives its private parameters, read from its own `update`."""

import jax
import jax.numpy as jnp
from jax import Array

from .arrays import only
from .batching.size_classes import SizeClass
from .local.optimizers import first_step
from .machine.devices import EVERYWHERE
from .plans.plan import Plan
from .rounds.opening import Round
from .rounds.state import STATE_SPEC, State
from .simulator import Simulator


@jax.jit
def private_rate(sim: Simulator, state: State) -> Array:
    """In the state's coming round, the largest step that a gradient of ones gives a private parameter, buffers aside.

    It is NaN if no optimiser steps on one. `update` is traced for its optimisers alone, so no training is compiled.
    """

    def rate(plan: Plan, classes: tuple[SizeClass, ...], state: State) -> Array:
        method = plan.method
        round = Round(plan, state)
        slot = jnp.int32(0)
        data = classes[0].client(slot)
        client = round.client(data, round.samples(classes[0], data, round.server.streams.clients))
        private = plan.storage.gather(only(plan.storage.own, state.clients[0].private), slot, client.ids)
        method.update(round.download(data.number, client.ids) | private, client)
        optimizers = client.optimizers
        if "p" not in optimizers and hasattr(method, "user_optimizer"):  # it steps on p by itself
            optimizers = optimizers | {"p": method.user_optimizer()}
        names = [name for name in plan.storage.trained(shared=False) if name not in method.buffer]
        steps = [first_step(optimizer, private[name]) for name, optimizer in only(names, optimizers).items()]
        return jnp.stack(steps).max() if steps else jnp.full((), jnp.nan)

    return sim.on_devices(rate, [STATE_SPEC], EVERYWHERE, sim.hyper, state)
