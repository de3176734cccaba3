"""Federated collaborative filtering (Ammad-ud-din et al., arXiv 1901.09888), on iALS's loss."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import (
    Client,
    Outer,
    Parameter,
    Parameters,
    Params,
    factored,
    inverse,
    masked,
    may_be_on,
    spectrum,
)
from fedjax_rec.key import FromData, Key, Sizes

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
_SMALL_CATALOGUE = 2500


def _following(usual: float, by_signal: Mapping[float, float], power: float = 0, whole: bool = False) -> FromData:
    """A value that follows the signal. On a large catalogue it also falls, by this `power` of the catalogue's size."""

    def rule(sizes: Sizes) -> float:
        value = sizes.by_signal(by_signal) * min(1, _SMALL_CATALOGUE / sizes.items) ** power
        return max(round(value), 2) if whole else value

    return FromData(usual, rule)


# After DP-ALS (Chien et al., ICML 2021): few rounds, a short vector, and no trust in rare items. The stronger the
# signal, the less of each. At ε = 8 the signal is 0.94 on ML-100K, and 2.7 on ML-1M.
_UNDER_CENTRAL_NOISE = {
    "rounds": _following(10, {0.1: 5, 1: 10, 4: 15}, power=0.2, whole=True),
    "model.dim": _following(6, {0.1: 3, 0.45: 4, 1: 6, 2.7: 12, 4.5: 16}, whole=True),
    "model.init_scale": _following(0.24, {1: 0.24}, power=1),
    "als.alpha": _following(1, {1: 1}, power=1.33),
    "als.l2": _following(0.4, {0.4: 2.5, 0.9: 0.4}, power=0.7),
    "als.l2_count": 0.0,
    "als.steps": 6,
    "als.cohort": 1000.0,
    "als.shrink": _following(8, {0.2: 24, 0.9: 8}, power=-1),
    "als.popularity": 3.0,
    "fcf.count_scale": _following(0.12, {0.45: 0.07, 0.9: 0.12}),
    "fcf.l2_rare": _following(0.3, {0.2: 6, 0.45: 0.8, 0.9: 0.3, 3: 0.22, 60: 0.07}),
    "fcf.least_share": _following(1, {2.7: 1, 270: 0.01}),
    "fcf.decay": _following(0.5, {1: 0.5, 10: 0.25}),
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
        "fcf.least_share": Key(
            0.0,
            "only items with at least this multiple of the mean share of the histories are trained",
            off_at_zero=True,
        ),
        "fcf.decay": Key(0.0, "the server's step in round t is divided by t to this power, which averages out noise"),
    }

    def messages(self) -> Parameters:
        dim = self.config["model.dim"]
        number = Parameter(rows="all")
        return {"r": Parameter(shape=(dim,), rows="all"), "n": number, "h": number, "G": Parameter(shape=(dim, dim))}

    def broadcast(self, shared: Params) -> Params:
        return super().broadcast(shared) | self._least_share(shared)

    @factored
    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        own = client.counts
        scale = self.config["fcf.count_scale"]
        p = self._solve(params, client, own, self.config["als.steps"])
        upload = {
            "r": Outer(own * _is_trained(params) * (1 - params["Q"] @ p), p),
            "n": own * scale,
            "h": own * (scale * p @ p),
            "G": Outer(p, p),
        }
        return params | {"p": p}, upload

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        counts = {name: aggregate[name] / self.config["fcf.count_scale"] for name in ("n", "h")}
        after, state = super().server_update(shared, state, aggregate | counts)
        return after | {"Q": masked(_is_trained(shared | self._least_share(shared)), after["Q"])}, state

    def _least_share(self, shared: Params) -> Params:
        least = self.config["fcf.least_share"]
        return {"least share": least * jnp.maximum(shared["share"], 0).mean()} if may_be_on(least) else {}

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


def _is_trained(params: Params) -> Any:
    """`[rows]`. A rare item's sums would be mostly noise, so its row stays 0 and takes none of a client's clip."""
    return jnp.maximum(params["share"], 0) >= params["least share"] if "least share" in params else True
