"""PIECK, in its form UEA: Zhang et al., "Preventing the Popular Item Embedding Based Attack in Federated
Recommendations"."""

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_rec.engine import Client, Method, Parameter, Parameters, Params

from .attack import Targeted

_POPULAR = 150
_FIFTHS = (2.8, 2.2, 1.6, 1.0, 0.4)  # the weights that its authors' code gives the popular rows, by their rank


class PIECK(Targeted):
    """Let popular items' rows stand in for users.

    1. Call popular the 150 rows that moved most between the fake client's first two visits.
    2. From then on, upload a step down the target's loss with label 1, for those rows as users.
    """

    def first_round(self) -> int:
        return 1

    def parameters(self, messages: Parameters) -> Parameters:
        super().parameters(messages)
        items = self.config["items"]
        shapes = {"visits": (), "first": (items, *messages["Q"].shape), "popular": (max(min(_POPULAR, items - 1), 1),)}
        return {name: Parameter(shape=shape, common=True) for name, shape in shapes.items()}

    def changes(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params]:
        Q = self.server.shared["Q"]
        visits = state["visits"]
        count = len(state["popular"])
        moved = jnp.square(Q - state["first"]).sum(axis=1).at[client.ids[0]].set(-1)
        popular = jnp.where(visits == 1, jax.lax.top_k(moved, count)[1], state["popular"])
        users = jnp.pad(Q[popular.astype(jnp.int32)], [(0, 0), (0, self.query_length(params) - Q.shape[1])])
        weights = jnp.array(_FIFTHS)[np.arange(count) * 5 // count] * 5 / count
        change = self.promotion(method, params, users, weights * (visits > 0))["Q"]
        first = jnp.where(visits == 0, Q, state["first"])
        return {"Q": change}, {"visits": visits + 1, "first": first, "popular": popular}
