"""iALS: Rendle et al., "Revisiting the Performance of iALS on Item Recommendation Benchmarks", RecSys 2022."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.nn.initializers import zeros

from fedjax_rec.engine import (
    Client,
    Method,
    Outer,
    Parameter,
    Parameters,
    Params,
    Task,
    budgets,
    conjugate_gradients,
    factored,
    spectrum,
)

from . import als


class IALS(Method):
    """Both halves of alternating least squares, with the items' solved from sums.

    1. A client solves for p. For each item of its history it uploads ppᵀ, p and 1, and once ppᵀ.
    2. Their sums are Aᵢ, bᵢ, nᵢ and G. The server solves (Aᵢ + αG + ρᵢI)qᵢ = bᵢ.

    With every client, that is central iALS. An upload has d²/2 numbers an item, where `fcf`'s has d.
    """

    name = "ials"
    source = "iALS, RecSys 2022, from summed statistics"
    presets = {
        "paper": {
            "rounds": 12,
            "eval.every": 1,
            "model.dim": 64,
            "als.alpha": 0.3,
            "als.l2": 0.0,
            "als.l2_count": 0.007,
            "als.count_pairs": True,
            "als.steps": 16,
        },
        "tuned": {
            "rounds": 10,
            "eval.every": 1,
            "model.dim": 32,
            "als.steps": 16,
            "als.shrink": "auto",
            "als.popularity": "auto",
        },
    }
    keys = als.KEYS
    takes = als.TAKES
    without = ("privacy.damping",)  # it acts on changes to a table, and these uploads are none
    task = Task
    space = als.SPACE
    parameters = als.parameters
    broadcast = als.broadcast
    score = als.score
    personalise = als.personalise
    reported_loss = als.reported_loss
    server_state = als.server_state

    def messages(self) -> Parameters:
        dim = self.config["model.dim"]
        rows = {"A": (dim * (dim + 1) // 2,), "b": (dim,), "n": ()}  # of Aᵢ, one triangle
        return {name: Parameter(zeros, shape, rows="all") for name, shape in rows.items()} | {
            "G": Parameter(zeros, (dim, dim))
        }

    @factored
    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        own = client.counts
        p = als.solve(self, params, client, own, self.config["als.steps"])
        first, second = np.triu_indices(len(p))
        upload = {
            "A": Outer(own, p[first] * p[second]),
            "b": Outer(own, p),
            "n": own,
            "G": Outer(p, p),
        }
        return params | {"p": p}, upload

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        return als.server_step(self, shared, aggregate, self.item_step), state

    def item_step(self, Q: Array, sums: Params, shares: Array) -> Array:
        (values, V) = spectrum(sums["G"])
        places = als.triangle_places(Q.shape[1])

        def step(item: tuple[Array, Array, Array, Array]) -> Array:
            q, triangle, b, count = item
            A = triangle[places]
            diagonal = self.config["als.alpha"] * values + als.penalty(self, count, self.config["clients"])
            residual = b - A @ q - V @ (diagonal * (q @ V))
            return conjugate_gradients(lambda x: A @ x, residual, V, diagonal, values, self.config["als.steps"])

        return jax.lax.map(step, (Q, sums["A"], sums["b"], sums["n"]), batch_size=budgets().items_solved)
