"""Federated collaborative filtering (Ammad-ud-din et al., arXiv 1901.09888), on iALS's loss."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Client, Outer, Parameter, Parameters, Params, factored, inverse, spectrum
from fedjax_rec.key import Key

from .als import Solving

_RARITY_POWER = -1.3
_PRESET = {
    "rounds": 15,
    "eval.every": 1,
    "model.dim": 96,
    "als.alpha": 0.3,
    "als.l2": 2.0,
    "als.l2_count": 0.02,
    "als.shrink": "auto",
    "als.popularity": "auto",
}
# After DP-ALS (Chien et al., ICML 2021): few rounds, a short vector, and no trust in rare items.
_UNDER_CENTRAL_NOISE = {
    "rounds": 10,
    "model.dim": 6,
    "model.init_scale": 0.24,
    "als.alpha": 0.4,
    "als.l2": 0.4,
    "als.l2_count": 0.0,
    "als.steps": 6,
    "als.cohort": 1000.0,
    "als.shrink": 8.0,
    "als.popularity": 0.0,
    "fcf.count_scale": 0.18,
    "fcf.l2_rare": 0.18,
    "fcf.decay": 0.5,
    "privacy.clip": 0.06,
    "privacy.epsilon_total": 8.0,
}


class FCF(Solving):
    """Clients solve for their vectors, and the server steps along the gradient over an estimate of the curvature.

    1. A client solves for p. For each item of its history it uploads (1 - p·qᵢ)p, 1 and ‖p‖², and once ppᵀ.
    2. Their sums are rᵢ, nᵢ, hᵢ and G. With ρᵢ = λ + νnᵢ, the server adds to qᵢ
       ((α + 3hᵢ/tr G)G + ρᵢI)⁻¹(rᵢ - αGqᵢ - ρᵢqᵢ). One eigendecomposition of G serves all items.
    """

    name = "fcf"
    source = "ours: FCF's exchange (arXiv 1901.09888) on iALS's loss"
    tiled = True
    presets = {"paper": _PRESET, "tuned": _PRESET}  # the paper's own settings could not be confirmed
    mechanism_presets = {"central-gaussian": {"tuned": _UNDER_CENTRAL_NOISE}}
    keys = {
        "fcf.count_scale": Key(
            1.0, "the counts are uploaded times this, so that they take less of a clipped norm", positive=True
        ),
        "fcf.l2_rare": Key(0.0, "a further penalty on an item, which grows as its share of the histories falls"),
        "fcf.decay": Key(0.0, "the server's step in round t is divided by t to this power, which averages out noise"),
    }

    def messages(self) -> Parameters:
        dim = self.config["model.dim"]
        number = Parameter(rows="all")
        return {"r": Parameter(shape=(dim,), rows="all"), "n": number, "h": number, "G": Parameter(shape=(dim, dim))}

    @factored
    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        own = client.counts
        scale = self.config["fcf.count_scale"]
        p = self._solve(params, client, own, self.config["als.steps"])
        upload = {
            "r": Outer(own * (1 - params["Q"] @ p), p),
            "n": own * scale,
            "h": own * (scale * p @ p),
            "G": Outer(p, p),
        }
        return params | {"p": p}, upload

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        counts = {name: aggregate[name] / self.config["fcf.count_scale"] for name in ("n", "h")}
        return super().server_update(shared, state, aggregate | counts)

    def item_step(self, Q: Array, sums: Params, shares: Array) -> Array:
        alpha = self.config["als.alpha"]
        values, V = spectrum(sums["G"])
        shares = jnp.maximum(shares, 0)
        rarity = (shares / jnp.maximum(shares.mean(), 1e-30) + 1e-3) ** _RARITY_POWER
        extra = self.config["fcf.l2_rare"] * alpha * values.mean() * rarity
        penalty = (self._penalty(sums["n"], self.config["clients"]) + extra)[:, None]
        own = 3 * jnp.maximum(sums["h"], 0)[:, None] / jnp.maximum(values.sum(), 1e-30)
        gradient = sums["r"] @ V - (alpha * values[None] + penalty) * (Q @ V)
        step = (gradient * inverse((alpha + own) * values[None] + penalty)) @ V.T
        return step / (1.0 + self.config["round"]) ** self.config["fcf.decay"]
