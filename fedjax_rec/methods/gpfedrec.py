"""GPFedRec: Zhang et al., "Graph-Guided Personalization for Federated Recommendation", KDD 2024."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from fedjax_rec.aggregators import Cohort, Kept
from fedjax_rec.engine import (
    COPIES,
    OPTIMIZER,
    SAM,
    SERVER_STEP,
    STEPS,
    VECTORS,
    Client,
    Parameters,
    Params,
    put,
)
from fedjax_rec.key import Key

from .factorisation import change
from .fedmf import FedMF


class Graph(Kept):
    """Link two clients if the cosine distance of their tables is above the mean of all such distances.

    That joins the least alike, as the authors' code does. It is quadratic in the cohort.
    """

    def finish(self, cohort: Cohort) -> Params:
        Q = self.server.shared["Q"].ravel()
        real = cohort.weight > 0
        changes = self.whole(cohort)["Q"].reshape(len(real), -1)
        # From the changes alone, since float32 would lose them in the tables: for x = Q + Δ, the cosine distance
        # is (‖Δ - Δ'‖² - (‖x‖ - ‖x'‖)²) / 2‖x‖‖x'‖.
        gram = self.gram(changes)
        own = gram.diagonal()
        base = jnp.sqrt(Q @ Q)
        growth = 2 * changes @ Q + own
        lengths = jnp.sqrt(base**2 + growth)
        longer = growth / (lengths + base)
        apart = own[:, None] + own[None] - 2 * gram - (longer[:, None] - longer[None]) ** 2
        pairs = real[:, None] & real[None]
        distance = jnp.where(pairs, apart / (2 * jnp.outer(lengths, lengths)), 0)
        links = pairs & (distance > distance.sum() / jnp.maximum(pairs.sum(), 1))
        links |= jnp.diag(real & ~links.any(axis=1))  # a client with no neighbour is its own
        means = ((links / jnp.maximum(links.sum(axis=1, keepdims=True), 1)) @ changes).reshape(
            len(real), self.server.items, -1
        )
        return {
            "Q": jnp.tensordot(real / jnp.maximum(real.sum(), 1), means, 1),
            "R": means,
            "users": jnp.where(real, cohort.user, -1),
        }

    def memory(self, cohort: float, rows: float, row_bytes: float, whole_bytes: float) -> float:
        return 4 * cohort * whole_bytes + 20 * cohort**2


class GPFedRec(FedMF):
    """The user's vector p and the model's layers are private. The server holds a table Rᵤ for each client.

    1. Train p, the layers and a copy of Q, with the whole table's mean of (copy - Rᵤ)² added to the loss.
    2. The server links clients by their copies. Rᵤ becomes the mean of u's neighbours' copies, and Q the mean Rᵤ.
    """

    name = "gpfedrec"
    source = "GPFedRec, KDD 2024"
    whole_table = True
    aggregator = Graph
    takes = (*VECTORS, *OPTIMIZER, *STEPS, *SAM, *SERVER_STEP, *COPIES)
    keys = {
        "graph.pull": Key(1.0, "the weight of the mean of (copy − Rᵤ)²"),
        "graph.table_scale": Key(80.0, "the table's learning rate is `client.lr` × this × the number of items"),
    }
    presets = {
        "paper": {
            "model.name": "mlp",
            "model.layers": "32-16-8",
            "model.dim": 32,
            "model.init_scale": 1.0,
            "client.lr": 0.1,
            "client.batch_size": 256,
            "private.lr_scale": 79.0,
            "private.weight_decay": 0.0,
            "eval.table": "local",
        },
        "tuned": {
            "rounds": 50,
            "model.name": "dot",
            "model.lr_scale": 0.1,
            "model.dim": 8,
            "client.lr": 5.0,
            "client.epochs": 2,
            "private.lr_scale": 1.0,
            "private.weight_decay": 0.01,
            "graph.table_scale": 0.0006,
            "server.optimizer": "adam",
            "server.lr": 0.1,
            "server.weight_decay": 6e-5,
            "eval.table": "local",
        },
    }

    def parameters(self) -> Parameters:
        declared = super().parameters()
        layers = {"W": replace(declared["W"], shared=False, common=True)} if "W" in declared else {}
        return declared | layers | {"R": replace(declared["Q"], per_client=True, trained=False, copy_of="Q")}

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        def pull(x: Params) -> Array:
            return self.config["graph.pull"] * jnp.mean((x["Q"] - params["R"]) ** 2)

        local = client.train(params, self.shared_optimizers() | self.private_optimizers(), penalty=pull)
        return local, change(self, params, local)

    def shared_rates(self) -> Params:
        table = self.config["client.lr"] * self.config["graph.table_scale"] * self.config["items"]
        return super().shared_rates() | {"Q": table}

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        stepped, state = super().server_update(shared, state, {"Q": aggregate["Q"]})
        # Under plain averaging this is the neighbours' mean. Under another step, it moves along with Q.
        tables = aggregate["R"] + (stepped["Q"] - aggregate["Q"])[None]
        return stepped | {"R": put(shared["R"], aggregate["users"], tables)}, state
