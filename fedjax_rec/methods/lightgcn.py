"""LightGCN: He et al., SIGIR 2020, on the one graph that a client holds: the star of its user and their items."""

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import History, Params, Star

from .fedmf import FedMF

_PRESET = {
    "model.name": "dot",
    "model.lr_scale": 1.0,
    "model.dim": 32,
    "client.loss": "softmax",
    "client.negative_weight": 16.0,
    "client.lr": 1.0,
    "client.epochs": 1,
    "private.lr_scale": 10.0,
    "private.weight_decay": 0.01,
    "server.optimizer": "adamw",
    "server.lr": 0.03,
    "server.weight_decay": 1.0,
}


class LightGCN(FedMF):
    """As `fedmf`, but a score takes p after one propagation: ½(p + Σ q / √|H|), summed over the history H."""

    name = "lightgcn"
    source = "LightGCN, SIGIR 2020, with one propagation over a client's own star"
    tiled = True
    task = Star
    presets = dict.fromkeys(("paper", "tuned"), _PRESET)

    def encode(self, params: Params, history: History, key: Array | None) -> Array:
        rows, count = history.total((history.rows["Q"].sum(axis=0), 1.0 * history.real.sum()))
        neighbours = rows / jnp.sqrt(jnp.maximum(count, 1))
        return (params["p"] + neighbours) / 2
