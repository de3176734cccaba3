"""PerFedRec: Luo et al., "Personalized Federated Recommendation via Joint Representation Learning, User Clustering,
and Model Adaptation", CIKM 2022.

The authors' hop follows other users' edges, which no client has. Ours is `lightgcn`'s, over the client's own star.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fedjax_rec.aggregators import ByCluster
from fedjax_rec.engine import (
    OPTIMIZER,
    SAM,
    SERVER_STEP,
    STEPS,
    VECTORS,
    Client,
    Parameter,
    Parameters,
    Params,
    Star,
    take,
    without,
)
from fedjax_rec.key import FromData, Key

from .fedmf import FedMF
from .lightgcn import LightGCN

_COHORT = 128


class PerFedRec(FedMF):
    """The server has a global table Q, and for each cluster c the table Q + D[:, c].

    1. A client trains p and its cluster's table. It uploads the table's change, and p.
    2. The server steps Q on the cohort's mean change, and adds to D[:, c] how its cluster's mean differs from that.
    3. It runs k-means on every user's latest p.
    4. A score is the mean of the global, the cluster's and the local model's. The local one has the query with which
       the client ended its last round, and the cluster's rows.
    """

    name = "perfedrec"
    source = "PerFedRec, CIKM 2022, with one propagation over a client's own star"
    task = Star
    encode = LightGCN.encode
    aggregator = ByCluster
    takes = (*VECTORS, *OPTIMIZER, *STEPS, *SAM, *SERVER_STEP)
    keys = {
        "cluster.lr": Key(1.0, "how far a cluster's table follows its own mean upload; 0 leaves it the global one"),
        "cluster.pull": Key(0.0, "the share of its way to the global table that a cluster's goes in a round", most=1),
    }
    presets = {
        "paper": {
            "rounds": 500,
            "participation": FromData(0.1, lambda sizes: min(_COHORT / sizes.clients, 1)),
            "cohort.rule": "cluster",
            "cohort.shares": "size",
            "model.dim": 64,
            "client.loss": "bpr",
            "client.negatives": 1,
            "client.optimizer": "adam",
            "client.lr": 0.01,
            "private.lr_scale": 1.0,
            "private.weight_decay": 0.0,
        },
        "tuned": without(("model.name", "model.lr_scale"), LightGCN.presets["tuned"])
        | {"cluster.lr": 3.0, "cluster.pull": 0.02},
    }

    def parameters(self) -> Parameters:
        dim = self.config["model.dim"]
        own = {
            "D": Parameter(shape=(self.config["cluster.count"], dim), shared=True, rows="all", trained=False),
            "local": Parameter(shape=(dim,), trained=False),
            "others": Parameter(shape=(2, dim), trained=False),  # 0 in training, where the cluster's model is alone
        }
        return super().parameters() | ByCluster.records(dim) | own

    def messages(self) -> Parameters:
        return {"Q": self.parameters()["Q"], "vector": Parameter(shape=(self.config["model.dim"],))}

    def download(self, sent: Params, record: Params) -> Params:
        """The client's Q is its cluster's table. One that has no cluster yet gets the global table."""
        own = take(sent["D"], (slice(None), record["cluster"])) * (record["cluster"] >= 0)
        return {"Q": sent["Q"] + own, "D": own}

    def score(self, params: Params) -> Array:
        of_cluster_rows, of_difference = params["others"]
        return params["Q"] @ (params["p"] + of_cluster_rows) - params["D"] @ of_difference

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        local, upload = super().update(params, client)
        return local | {"local": client.query(local)}, upload | {"vector": local["p"]}

    def personalise(self, params: Params, client: Client) -> Params:
        """What makes `score` the mean of three."""
        cluster = client.query(params)
        everyone = client.query(params | {"Q": params["Q"] - params["D"]})
        return {"others": jnp.stack([everyone + params["local"] - 2 * cluster, everyone]) / 3}

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        stepped, state = super().server_update(shared, state, aggregate)
        # The global model is the mean of the cohort's, each of which began at its cluster's.
        shift = jnp.einsum("c,icd->id", aggregate["shares"], shared["D"])
        differences = jnp.moveaxis(aggregate["by_cluster"]["Q"], 0, 1) - aggregate["Q"][:, None]
        D = shared["D"] - shift[:, None] + self.config["cluster.lr"] * differences
        tables = {"Q": stepped["Q"] + shift, "D": (1 - self.config["cluster.pull"]) * D}
        return stepped | tables | aggregate["records"], state
