"""Counterfactual forms of any method. They draw the same random numbers as the method itself."""

from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import zeros
from optax import tree

from fedjax_rec.engine import Client, Method, Parameter, Parameters, Params, only, without
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key

AGGREGATION_KEYS = {
    "aggregation.start": Key(1.0, "first round that takes the server's table, or `never`", least=1, never=True),
    "aggregation.anneal": Key(1.0, "the server's share of a client's table shrinks by this factor each round", most=1),
}
CALIBRATION_KEYS = {"calibration.start": Key(1.0, "first round with the buffer, or `never`", least=1, never=True)}


@cache
def with_aggregation_schedule(method: type[Method]) -> type[Method]:
    """`method`, with each client starting round t from α·(the server's table) + (1 - α)·(its own last copy).

    α is 0 before round `aggregation.start`, and then `aggregation.anneal` to the power of the rounds since.
    The server's optimiser steers the table that clients listen to, so its step has the weight α too. The rest is
    plain averaging, under which the table is the mean of the clients' copies.
    Every client keeps a whole table, and is scored on it.

    Args:
        method: a subclass of `fr.Method`.

    Examples:
        >>> fr.build(fr.theory.with_aggregation_schedule(fr.methods.FedMF), data, {"aggregation.start": 10})
    """
    if not (method.uploads and method.federated):
        raise InputError(f"{method.name} has no aggregation to schedule.")

    class Scheduled(method):  # type: ignore[valid-type, misc]
        keys = AGGREGATION_KEYS
        presets = {name: preset | {"eval.table": "local"} for name, preset in method.presets.items()}
        whole_table = True

        def parameters(self) -> Parameters:
            declared = super().parameters()
            own = {
                f"own {n}": replace(d, shared=False, trained=False, copy_of=n)
                for n, d in declared.items()
                if d.shared and not d.per_client
            }
            return declared | own

        def update(self, params: Params, client: Client) -> tuple[Params, Params]:
            alpha = self._alpha()
            copies = {f"own {name}": name for name, d in self.parameters().items() if d.shared and not d.per_client}
            start = without(copies, params)
            for own, name in copies.items():
                start[name] = tree.add_scale(tree.scale(alpha, params[name]), 1 - alpha, params[own])
            local, upload = super().update(start, client)
            return local | {own: local[name] for own, name in copies.items()}, upload

        def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
            stepped, new_state = super().server_update(shared, state, aggregate)
            alpha = self._alpha()
            averaged = shared | {name: tree.add(x, aggregate[name]) for name, x in shared.items() if name in aggregate}
            mixed = jax.tree.map(lambda a, b: jnp.where(alpha == 1, a, alpha * a + (1 - alpha) * b), stepped, averaged)
            return mixed, tree.where(alpha > 0, new_state, state)

        def _alpha(self) -> Array:
            since = self.config["round"] + 1 - self.config["aggregation.start"]
            return jnp.where(since >= 0, self.config["aggregation.anneal"] ** jnp.maximum(since, 0), 0)

    return Scheduled


@cache
def with_late_calibration(method: type[Method]) -> type[Method]:
    """`method`, with its buffer out of the score, and so untrained, before round `calibration.start`.

    Args:
        method: a subclass of `fr.Method` that has a buffer.

    Examples:
        >>> fr.build(fr.theory.with_late_calibration(fr.methods.PFedCLR), data, {"calibration.start": 10})
    """
    if not method.buffer:
        raise InputError(f"{method.name} has no calibration buffer to start late.")

    class Late(method):  # type: ignore[valid-type, misc]
        keys = CALIBRATION_KEYS

        def parameters(self) -> Parameters:
            declared = super().parameters()
            if not declared.keys() & set(self.buffer):
                raise InputError(f"{method.name} has no calibration buffer to start late while buffer.rank is 0.")
            return declared | {"calibrating": Parameter(zeros, trained=False)}

        def score(self, params: Params) -> Array:
            buffer = only(self.buffer, params)
            return super().score(params | tree.scale(params["calibrating"], buffer))

        def update(self, params: Params, client: Client) -> tuple[Params, Params]:
            begun = client.round + 1 >= self.config["calibration.start"]
            return super().update(params | {"calibrating": begun.astype(jnp.float32)}, client)

    return Late
