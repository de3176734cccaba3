"""FedRec: Lin et al., "Federated Recommendation with Explicit Feedback", IEEE Intelligent Systems, 2021."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fedjax_rec.engine import (
    SERVER_STEP,
    VECTORS,
    WEIGHING,
    Client,
    Decoys,
    Method,
    Parameter,
    Parameters,
    Params,
    affine,
    rating_scale,
)
from fedjax_rec.key import Key

_MIDDLE = 3  # of the one to five stars that the paper's rates suit. Any other scale is mapped to those
_PAPER = {"model.dim": 20, "model.init_scale": 0.005, "client.lr": 0.8, "server.average": "touched"}


class FedRec(Method):
    """A rating is p·q. A client hides which items it has rated among decoys, which it uploads in the same way.

    1. A decoy's target is the user's mean rating. From the round `fedrec.predict_from` on, it is the prediction of a
       scratch copy of p, after `fedrec.steps` steps on the real ratings.
    2. With e = target - p·q, upload a step of ep - λq for each real or decoy item. Step p on the mean of eq - λp.
    3. The server adds to each row the mean over the clients that sent it.
    """

    name = "fedrec"
    source = "FedRec, IEEE Intelligent Systems, 2021"
    task = Decoys
    takes = (*VECTORS, "client.lr", *SERVER_STEP, *WEIGHING)
    keys = {
        "fedrec.l2": Key(0.001, "λ, the penalty on p and on each row"),
        "fedrec.decay": Key(0.9, "the learning rate shrinks by this factor with each round", most=1),
        "fedrec.predict_from": Key(10.0, "T₁, the rounds for which a decoy's target is the user's mean rating"),
        "fedrec.steps": Key(10, "T₂, the steps of the copy of p that predicts the decoys' targets"),
    }
    presets = {"paper": _PAPER, "tuned": _PAPER | {"client.lr": 0.4, "fedrec.decay": 0.95}}
    space = {"client.lr": (0.1, 0.8, "log"), "fedrec.l2": (0.001, 0.2, "log"), "fedrec.decay": (0.9, 1.0)}

    def parameters(self) -> Parameters:
        def start(rng: Array, shape: tuple[int, ...]) -> Array:
            return self.config["model.init_scale"] * jax.random.uniform(rng, shape, minval=-1)

        shape = (self.config["model.dim"],)
        return {"Q": Parameter(start, shape, shared=True, rows="all"), "p": Parameter(start, shape)}

    @affine
    def score(self, params: Params) -> Array:
        middle, unit = rating_scale(self.config)
        return middle + unit * (params["Q"] @ params["p"] - _MIDDLE)

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        Q = params["Q"]
        p = params["p"]
        rate = self.config["client.lr"] * self.config["fedrec.decay"] ** client.round
        l2 = self.config["fedrec.l2"]
        middle, unit = rating_scale(self.config)
        stars = _MIDDLE + (client.ratings - middle) / unit

        def step(p: Array, targets: Array, rows: Array) -> Array:
            return p + rate * ((rows * (targets - Q @ p)) @ Q / jnp.maximum(rows.sum(), 1) - l2 * p)

        targets = stars
        if self.config["client.decoys"]:
            scratch = jax.lax.fori_loop(0, self.config["fedrec.steps"], lambda _, x: step(x, stars, client.positive), p)
            mean = (client.positive * stars).sum() / jnp.maximum(client.positive.sum(), 1)
            predicted = jnp.clip(Q @ scratch, _MIDDLE - 2, _MIDDLE + 2)
            made_up = jnp.where(client.round < self.config["fedrec.predict_from"], mean, predicted)
            targets = jnp.where(client.positive, stars, made_up)
        upload = rate * (jnp.outer(targets - Q @ p, p) - l2 * Q)
        return params | {"p": step(p, targets, client.real)}, {"Q": upload}

    def upload_rates(self) -> dict[str, ArrayLike]:
        return {"Q": self.config["client.lr"]}
