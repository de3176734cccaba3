"""Federated collaborative filtering (Ammad-ud-din et al., arXiv 1901.09888), on iALS's loss."""

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import zeros

from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Parameter, Params
from fedjax_rec.engine.local.solvers import inverse
from fedjax_rec.methods.als import ALS, COMMON

_PRESET = COMMON | {"rounds": 15, "model.dim": 96, "als.shrink": "auto", "als.popularity": "auto"}


class FCF(ALS):
    """Clients solve for their vectors, and the server steps along the gradient over an estimate of the curvature.

    1. A client solves for p. For each item of its history it uploads (1 - p·qᵢ)p, 1 and ‖p‖², and once ppᵀ.
    2. Their sums are rᵢ, nᵢ, hᵢ and G. With ρᵢ = λ + νnᵢ, the server adds to qᵢ
       ((α + 3hᵢ/tr G)G + ρᵢI)⁻¹(rᵢ - αGqᵢ - ρᵢqᵢ). One eigendecomposition of G serves all items.
    """

    name = "fcf"
    source = "ours: FCF's exchange (arXiv 1901.09888) on iALS's loss"
    presets = {"paper": _PRESET, "tuned": _PRESET}  # the paper's own settings could not be confirmed

    def messages(self) -> dict[str, Parameter]:
        dim, number = self.config["model.dim"], Parameter(zeros, rows="all")
        return {"r": Parameter(zeros, (dim,), rows="all"), "n": number, "h": number, "G": Parameter(zeros, (dim, dim))}

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        own = client.counts
        p = self.solve(params, client, own, self.config["als.steps"])
        upload = {
            "r": client.outer(own * (1 - params["Q"] @ p), p),
            "n": own,
            "h": own * (p @ p),
            "G": client.outer(p, p),
        }
        return params | {"p": p}, upload

    def item_step(self, Q: Array, sums: Params) -> Array:
        alpha, (values, V) = self.config["als.alpha"], self.spectrum(sums["G"])
        penalty = self.penalty(sums["n"], self.config["clients"])[:, None]
        own = 3 * jnp.maximum(sums["h"], 0)[:, None] / jnp.maximum(values.sum(), 1e-30)
        gradient = sums["r"] @ V - (alpha * values[None] + penalty) * (Q @ V)
        return (gradient * inverse((alpha + own) * values[None] + penalty)) @ V.T
