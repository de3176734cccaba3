"""A federated factorisation machine, after LightFM: Kula, "Metadata Embeddings for User and Item Cold-start
Recommendations", 2015."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from fedjax_rec.engine import (
    OPTIMIZER,
    SAM,
    SERVER_STEP,
    STEPS,
    VECTORS,
    WEIGHING,
    Client,
    Outer,
    Parameter,
    Parameters,
    Params,
    affine,
    factored,
    only,
    without,
)
from fedjax_rec.engine.interface.server import server_optimizer
from fedjax_rec.key import Key

from . import feature_rows
from .fedmf import FedMF

_PRESET = {
    "rounds": 60,
    "model.dim": 64,
    "model.init_scale": 0.02,
    "client.loss": "softmax",
    "client.negative_weight": 16.0,
    "client.lr": 1.0,
    "private.lr_scale": 3.0,
    "private.weight_decay": 0.01,
    "server.optimizer": "adamw",
    "server.lr": 0.015,
    "server.weight_decay": 2.0,
}


class FedFM(FedMF):
    """An item's row is its own row of Q plus G, which pools its features' rows of F. A user's vector is p plus
    their features' pooled rows of U. A new item has G alone.

    1. The server computes G, and sends it beside Q. F stays on the server.
    2. A client drops each own row with the chance `fm.dropout`, and trains the rows that result, and its vector.
    3. It uploads the rows' change for G, and for Q where it kept the own row. The change of its vector goes to U.
    4. The server carries G's change back to F, and steps on Q, F and U.
    """

    name = "fedfm"
    source = "ours: federated LightFM, with the items' own rows dropped at random"
    takes = (*VECTORS, *OPTIMIZER, *STEPS, *SAM, *SERVER_STEP, *WEIGHING)
    keys = {"fm.dropout": Key(0.5, "the chance that a client trains an item on its features' rows alone", most=1)}
    presets = dict.fromkeys(("paper", "tuned"), _PRESET)

    def parameters(self) -> Parameters:
        config = self.config
        declared = super().parameters()
        if config["user_features"]:
            declared["user"] = Parameter(given="user_features")
            declared["U"] = Parameter(shape=(config["user_features"], config["model.dim"]), shared=True)
        if config["item_features"] or not config["user_features"]:
            declared["items"] = Parameter(given="item_features")
            declared["new"] = Parameter(given="new_items")
            declared["F"] = replace(
                declared["Q"], shape=(config["item_features"], config["model.dim"]), rows=None, sent=False
            )
            declared["G"] = replace(declared["Q"], derived=True)
        return declared

    def broadcast(self, shared: Params) -> Params:
        if "F" not in shared:
            return shared
        own = jnp.where(shared["new"][:, None], 0, shared["Q"])
        return shared | {"Q": own, "G": feature_rows.pooled(shared["items"], shared["F"])}

    @affine
    def score(self, params: Params) -> Array:
        vector = params["p"] + self._from_features(params)
        return params["Q"] @ vector + (params["G"] @ vector if "G" in params else 0)

    @factored
    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        kept = jnp.ones((len(client.ids), 1))
        if "G" in params:
            kept *= (client.row_uniform("own rows") >= self.config["fm.dropout"])[:, None]
        start = {"Q": kept * params["Q"] + params.get("G", 0), "p": params["p"], "u": self._from_features(params)}
        optimizers = {"Q": self.optimizer(self.config["client.lr"]), "p": self.user_optimizer()}
        if "U" in params:
            optimizers["u"] = optimizers["Q"]
        # G is in the rows already, and U in the vector.
        rest = params | optax.tree.zeros_like(only(("G", "U"), params))
        if type(self).score is FedFM.score:  # which need not multiply by those zeros
            rest = without(("G", "U"), params)
        local = client.train(start, optimizers, score=lambda x: self.score(rest | {"Q": x["Q"], "p": x["p"] + x["u"]}))

        step = local["Q"] - start["Q"]
        upload = {"Q": kept * step, "G": step}
        if "U" in params:
            upload["U"] = Outer(feature_rows.shares(params["user"]), local["u"] - start["u"])
        return params | {"Q": params["Q"] + step, "p": local["p"]}, only(client.server.messages, upload)

    def server_state(self, shared: Params) -> Any:
        return server_optimizer(self.config).init(shared)

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        if "F" in shared:
            aggregate = aggregate | {"F": feature_rows.to_features(shared["items"], aggregate["G"])}
        tables = only(("Q", "F", "U"), shared)
        steps, state = server_optimizer(self.config).update(
            optax.tree.scale(-1, only(tables, aggregate)), state, tables
        )
        return shared | optax.apply_updates(tables, steps), state

    def _from_features(self, params: Params) -> Array:
        return feature_rows.shares(params["user"]) @ params["U"] if "U" in params else jnp.zeros_like(params["p"])
