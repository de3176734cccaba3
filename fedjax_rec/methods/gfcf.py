"""The low-rank part of GF-CF (Shen et al., CIKM 2021), found by the power method as in PriviRec (CIKM 2025)."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import normal, ones

from fedjax_rec.engine import (
    RECENCY,
    VECTORS,
    Client,
    Method,
    Outer,
    Parameter,
    Parameters,
    Params,
    Task,
    affine,
    factored,
    singular_vectors,
)
from fedjax_rec.key import FromData, Key

_START = 0.1  # of the mean share, which is about the largest eigenvalue
_PRESET = {
    "rounds": 9,
    "eval.every": 9,  # the rounds only converge, and cost less than an evaluation
    "model.dim": FromData(1024, lambda sizes: min(max(sizes.items // 6, 16), 1024)),
    "gfcf.sharpness": "auto",
    "gfcf.popularity": "auto",
    "gfcf.kept": "auto",
}
_UNDER_CENTRAL_NOISE = {
    "rounds": 5,
    "model.dim": FromData(8, lambda sizes: round(sizes.by_signal({0.1: 2, 1: 6, 10: 24, 100: 64}))),
    "gfcf.popularity": 0.2,
    "gfcf.least_share": 4.0,
    "privacy.clip": 0.01,
    "privacy.epsilon_total": 8.0,
}


class GFCF(Method):
    """The server finds the leading eigenvectors V of the items' normalised graph, which filter a user's history.

    A client's history x has 1 on its |H| items. D has each item's users over those of the mean item.

    1. A client uploads x, from whose mean the server gets D.
    2. From the second round on it also uploads x̃(x̃ᵀV), where x̃ = x / √(|H| D).
    3. The server orthonormalises the mean of those, whose singular values are the eigenvalues w.
    4. A client's scores are (x D⁻ᵇ V) diag(w)ᵏ (Dᵇ V)ᵀ.
    """

    name = "gfcf"
    source = "GF-CF's low-rank filter, CIKM 2021, by a federated power method"
    task = Task
    tiled = True
    takes = (*RECENCY,)
    without = ("privacy.damping",)  # it acts on changes to a table, and these uploads are none
    presets = {"paper": _PRESET, "tuned": _PRESET}
    mechanism_presets = {"central-gaussian": {"tuned": _UNDER_CENTRAL_NOISE}}
    space = {"model.dim": [64, 128, 256, 512, 1024]}
    keys = {
        "model.dim": replace(VECTORS["model.dim"], within_data=True),
        "gfcf.popularity": Key(
            0.3,
            "b: a score grows with the item's users to this power; `auto` chooses on validation",
            most=1,
            auto=(0.35, 0.2, 0.4, 0.1, 0.5),
        ),
        "gfcf.sharpness": Key(
            0.25,
            "k: an eigenvector counts by its eigenvalue to this power; `auto` chooses on validation",
            auto=(0.5, 0.0, 1.0, 2.0),
        ),
        "gfcf.kept": Key(
            1.0,
            "the share of the eigenvectors that score; `auto` chooses on validation",
            positive=True,
            most=1,
            auto=(0.7, 0.5, 0.25, 0.125),
        ),
        "gfcf.least_share": Key(0.0, "an item counts as having at least this multiple of the mean item's users"),
    }

    def parameters(self) -> Parameters:
        rank = (self.config["model.dim"],)
        return {
            "V": Parameter(
                normal(self.config["items"] ** -0.5), rank, shared=True, rows="all", trained=False, sent=False
            ),
            "w": Parameter(shape=rank, shared=True, trained=False),
            "share": Parameter(shared=True, rows="all", trained=False, sent=False),
            "Q": Parameter(shape=rank, shared=True, rows="all", derived=True, trained=False),
            "D": Parameter(ones, shared=True, rows="all", trained=False),
        }

    def messages(self) -> Parameters:
        return {"V": Parameter(shape=(self.config["model.dim"],), rows="all"), "x": Parameter(rows="all")}

    def broadcast(self, shared: Params) -> Params:
        return shared | {"Q": shared["V"] * shared["D"][:, None] ** self.config["gfcf.popularity"]}

    @factored
    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        x = client.counts
        scaled = x * _power(params["D"] * jnp.maximum(client.data.size, 1), -0.5)
        along = self._projected(scaled, params, client)
        first = self.config["round"] == 0
        # Under noise the later rounds spend the whole clip on the products.
        counting = first | (self.config.get("privacy.noise", 0) == 0)
        outside = 1 - along @ along / jnp.maximum(client.total(scaled @ scaled), 1e-30)
        upload = {"V": Outer(jnp.where(first, 0, scaled), along), "x": jnp.where(counting, x, 0)}
        return params | {"outside": outside}, upload

    def server_state(self, shared: Params) -> Any:
        return ()

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        # Running means even out a partial cohort and noise. With every client and no noise they keep nothing old.
        round = self.config["round"]
        noisy = self.config.get("privacy.noise", 0) > 0
        exact = jnp.where(noisy, 0, self.config["participation"] == 1)
        counted = jnp.where(noisy, round == 0, jnp.maximum(exact, 1 / (round + 1)))
        share = shared["share"] + counted * (aggregate["x"] - shared["share"])
        D = self._degrees(share)

        # The random start keeps a small weight, or a cohort smaller than the rank would lower the rank for good.
        new = jnp.maximum(exact, 2 / (round + 2))
        old = shared["V"] * jnp.where(round == 1, _START * jnp.abs(share).mean(), shared["w"])[None]
        product = jnp.where(round == 0, shared["V"], (1 - new) * old + new * aggregate["V"])
        V, w = singular_vectors(product)
        return {"V": V, "w": w, "share": share, "D": D}, state

    def personalise(self, params: Params, client: Client) -> Params:
        w = params["w"]
        kept = jnp.arange(len(w)) < self.config["gfcf.kept"] * len(w)
        gains = kept * _power(w / jnp.maximum(w[0], 1e-30), self.config["gfcf.sharpness"])
        x = client.recency * _power(params["D"], -self.config["gfcf.popularity"])
        return {"p": gains * self._projected(x, params, client)}

    @affine
    def score(self, params: Params) -> Array:
        return params["Q"] @ params["p"]

    def reported_loss(self, params: Params, client: Client) -> Array:
        """The share of ‖x̃‖² that lies outside the span of V."""
        return params["outside"]

    def _degrees(self, share: Array) -> Array:
        """A count of 0 or less is taken as one user, or as a tenth of the mean if a clip has made that smaller."""
        least = jnp.minimum(1 / self.config["clients"], jnp.abs(share).mean() / 10) + 1e-30
        known = jnp.maximum(share, least)
        return jnp.maximum(known / known.mean(), self.config["gfcf.least_share"])

    def _projected(self, x: Array, params: Params, client: Client) -> Array:
        """xᵀV for `[rows]`, from the broadcast Q = DᵇV."""
        return client.total((x * _power(params["D"], -self.config["gfcf.popularity"])) @ params["Q"])


def _power(x: Array, exponent: Any) -> Array:
    """0 stays 0, as in rows of padding."""
    return jnp.where(x > 0, jnp.where(x > 0, x, 1) ** exponent, 0)
