"""iALS: Rendle et al., "Revisiting the Performance of iALS on Item Recommendation Benchmarks", RecSys 2022."""

import jax
from jax import Array

from fedjax_rec.engine import (
    Client,
    Outer,
    Parameter,
    Parameters,
    Params,
    budgets,
    conjugate_gradients,
    factored,
    spectrum,
)

from .als import Solving, outer_triangle, triangle_places


class IALS(Solving):
    """Both halves of alternating least squares, with the items' solved from sums.

    1. A client solves for p. For each item of its history it uploads ppᵀ, p and 1, and once ppᵀ.
    2. Their sums are Aᵢ, bᵢ, nᵢ and G. The server solves (Aᵢ + αG + ρᵢI)qᵢ = bᵢ.

    With every client, that is central iALS. An upload has d²/2 numbers an item, where `fcf`'s has d.
    """

    name = "ials"
    source = "iALS, RecSys 2022, from summed statistics"
    tiled = True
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

    def messages(self) -> Parameters:
        dim = self.config["model.dim"]
        return {
            "A": Parameter(shape=(dim * (dim + 1) // 2,), rows="all"),  # one triangle of Aᵢ
            "b": Parameter(shape=(dim,), rows="all"),
            "n": Parameter(rows="all"),
            "G": Parameter(shape=(dim, dim)),
        }

    @factored
    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        own = client.counts
        p = self._solve(params, client, own, self.config["als.steps"])
        upload = {
            "A": Outer(own, outer_triangle(p)),
            "b": Outer(own, p),
            "n": own,
            "G": Outer(p, p),
        }
        return params | {"p": p}, upload

    def item_step(self, Q: Array, sums: Params, shares: Array) -> Array:
        values, V = spectrum(sums["G"])
        places = triangle_places(Q.shape[1])

        def step(item: tuple[Array, Array, Array, Array]) -> Array:
            q, triangle, b, count = item
            A = triangle[places]
            diagonal = self.config["als.alpha"] * values + self._penalty(count, self.config["clients"])
            residual = b - A @ q - V @ (diagonal * (q @ V))
            return conjugate_gradients(lambda x: A @ x, residual, V, diagonal, values, self.config["als.steps"])

        return jax.lax.map(step, (Q, sums["A"], sums["b"], sums["n"]), batch_size=budgets().items_solved)
