"""iALS: Rendle et al., "Revisiting the Performance of iALS on Item Recommendation Benchmarks", RecSys 2022."""

import jax
import numpy as np
from jax import Array
from jax.nn.initializers import zeros

from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Parameter, Params
from fedjax_rec.engine.local.solvers import conjugate_gradients, spectrum
from fedjax_rec.methods.als import ALS, COMMON

_ITEMS_AT_ONCE = 256


class IALS(ALS):
    """Both halves of alternating least squares, with the items' solved from sums.

    1. A client solves for p. For each item of its history it uploads ppᵀ, p and 1, and once ppᵀ.
    2. Their sums are Aᵢ, bᵢ, nᵢ and G. The server solves (Aᵢ + αG + ρᵢI)qᵢ = bᵢ.

    With every client, that is central iALS. An upload has d²/2 numbers an item, where `fcf`'s has d.
    """

    name = "ials"
    source = "iALS, RecSys 2022, from summed statistics"
    presets = {
        "paper": COMMON
        | {
            "rounds": 12,
            "model.dim": 64,
            "als.alpha": 0.3,
            "als.l2": 0.0,
            "als.l2_count": 0.007,
            "als.count_pairs": True,
            "als.steps": 16,
        },
        "tuned": COMMON
        | {"rounds": 10, "model.dim": 32, "als.steps": 16, "als.shrink": "auto", "als.popularity": "auto"},
    }

    def messages(self) -> dict[str, Parameter]:
        dim = self.config["model.dim"]
        rows = {"A": (dim * (dim + 1) // 2,), "b": (dim,), "n": ()}  # of Aᵢ, one triangle
        return {name: Parameter(zeros, shape, rows="all") for name, shape in rows.items()} | {
            "G": Parameter(zeros, (dim, dim))
        }

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        own = client.counts
        p = self.solve(params, client, own, self.config["als.steps"])
        first, second = np.triu_indices(len(p))
        upload = {
            "A": client.outer(own, p[first] * p[second]),
            "b": client.outer(own, p),
            "n": own,
            "G": client.outer(p, p),
        }
        return params | {"p": p}, upload

    def item_step(self, Q: Array, sums: Params, shares: Array) -> Array:
        (values, V), dim = spectrum(sums["G"]), Q.shape[1]
        places = np.zeros((dim, dim), np.int32)
        places[np.triu_indices(dim)] = np.arange(dim * (dim + 1) // 2)

        def step(item: tuple[Array, Array, Array, Array]) -> Array:
            q, triangle, b, count = item
            A = triangle[np.maximum(places, places.T)]
            diagonal = self.config["als.alpha"] * values + self.penalty(count, self.config["clients"])
            residual = b - A @ q - V @ (diagonal * (q @ V))
            return conjugate_gradients(lambda x: A @ x, residual, V, diagonal, values, self.config["als.steps"])

        return jax.lax.map(step, (Q, sums["A"], sums["b"], sums["n"]), batch_size=_ITEMS_AT_ONCE)
