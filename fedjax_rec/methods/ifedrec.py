"""IFedRec: Zhang et al., "When Federated Recommendation Meets Cold-Start Problem: Separating Item Attributes and User
Interactions", WWW 2024."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.nn.initializers import normal
from jax.typing import ArrayLike

from fedjax_rec.engine import STEPS, VECTORS, Client, Method, Parameter, Parameters, Params, adam, only
from fedjax_rec.key import FromData, Key

from . import feature_rows
from .factorisation import linear_layer
from .pfedrec import PFedRec

_PAPER = {
    "model.dim": 200,
    "model.init_scale": 1.0,
    "client.lr": 0.1,
    "client.negatives": 5,
    "client.batch_size": 256,
    "private.weight_decay": 0.0,
    "table.lr_scale": 80.0,
}


# The table's rate is 5 on any catalogue, and a step pulls a row half of the way to G.
_TUNED = {
    "rounds": 60,
    "model.dim": 32,
    "client.lr": 3.0,
    "private.weight_decay": 0.01,
    "table.lr_scale": FromData(0.0017, lambda sizes: 1.7 / sizes.items),
    "server.lr": FromData(300.0, lambda sizes: min(0.3 * sizes.items, sizes.clients)),
    "ifedrec.pull": FromData(1600.0, lambda sizes: 1.6 * sizes.items),
    "ifedrec.steps": 5,
}


class IFedRec(Method):
    """PFedRec's client, and on the server a network g(x) = tanh(Wx + b) from an item's features to a row.

    1. The server sends G = g(features) beside Q. A new item's row of Q is its row of G.
    2. On each batch a client steps on its layer p, and then on its table with r·mean((Q - G)²) added to the loss.
    3. That pull takes every row the same share of the way to G, so the client uploads the share, and the rest of the
       change of the rows that it sampled.
    4. The server averages the tables, and takes Adam steps on mean((g(features) - Q)²).
    """

    name = "ifedrec"
    source = "IFedRec, WWW 2024"
    takes = (*VECTORS, *STEPS, "server.lr")
    keys = PFedRec.keys | {
        "ifedrec.pull": Key(10.0, "r, the weight of the whole table's mean of (Q − G)²"),
        "ifedrec.lr": Key(0.005, "Adam's learning rate for the server's network"),
        "ifedrec.steps": Key(1, "the network's steps in a round", least=1),
    }
    presets = {"paper": _PAPER, "tuned": _TUNED}

    def parameters(self) -> Parameters:
        dim = self.config["model.dim"]
        return {
            "Q": Parameter(normal(self.config["model.init_scale"]), (dim,), shared=True, rows="all"),
            "G": Parameter(shape=(dim,), shared=True, rows="all", derived=True, trained=False),
            "W": Parameter(normal(0.1), (self.config["item_features"], dim), shared=True, sent=False),
            "b": Parameter(shape=(dim,), shared=True, sent=False),
            "p": linear_layer(dim),
            "items": Parameter(given="item_features"),
            "new": Parameter(given="new_items"),
        }

    def messages(self) -> Parameters:
        return only(["Q"], self.parameters()) | {"pulled": Parameter()}

    def broadcast(self, shared: Params) -> Params:
        G = _network(shared)
        return {"Q": jnp.where(shared["new"][:, None], G, shared["Q"]), "G": G}

    score = PFedRec.score

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        config = self.config
        weight = config["ifedrec.pull"] / (config["items"] * config["model.dim"])

        def pull(x: Params) -> Array:
            return weight * jnp.square(x["Q"] - params["G"]).sum()

        optimizers = {
            "p": self.optimizer(config["client.lr"], config["private.weight_decay"]),
            "Q": self.optimizer(self._table_rate()),
        }
        local = client.train(params, optimizers, penalty=pull, in_turn=True)
        pulled = 1 - (1 - 2 * weight * self._table_rate()) ** client.steps
        return local, {"Q": local["Q"] - params["Q"] - pulled * (params["G"] - params["Q"]), "pulled": pulled}

    def server_state(self, shared: Params) -> Any:
        return adam(1.0).init(only("Wb", shared))

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        pulled = jnp.clip(aggregate["pulled"], 0, 1)  # noise must not push rows away
        Q = shared["Q"] + pulled * (_network(shared) - shared["Q"]) + self.config["server.lr"] * aggregate["Q"]
        known = ~shared["new"]

        def loss(weights: Params) -> Array:
            return known @ jnp.square(_network(shared | weights) - Q).mean(axis=1) / known.sum()

        def step(_: int, carry: tuple[Params, Any]) -> tuple[Params, Any]:
            weights, state = carry
            steps, state = adam(self.config["ifedrec.lr"]).update(jax.grad(loss)(weights), state)
            return optax.apply_updates(weights, steps), state

        weights, state = jax.lax.fori_loop(0, self.config["ifedrec.steps"], step, (only("Wb", shared), state))
        return shared | weights | {"Q": Q}, state

    def upload_rates(self) -> dict[str, ArrayLike]:
        return {"Q": self._table_rate() * self.config["client.epochs"]}

    def _table_rate(self) -> Array:
        return self.config["client.lr"] * self.config["table.lr_scale"] * self.config["items"]


def _network(shared: Params) -> Array:
    return jnp.tanh(feature_rows.pooled(shared["items"], shared["W"]) + shared["b"][None])
