"""PFedCLR: "Beyond Personalization: Federated Recommendation with Calibration via Low-rank Decomposition"."""

from jax import Array

from fedjax_rec.engine import Client, Parameters, Params, adam_rate, affine, factored

from .factorisation import (
    BUFFER,
    buffer_measures,
    buffered_score,
    calibrate,
    low_rank_buffer,
    on_silos,
    server_sgd,
    train_with_user_frozen,
)
from .fedmf import FedMF


class PFedCLR(FedMF):
    """Upload before personalising.

    1. Freeze p, train the copy of Q, and upload it.
    2. Freeze the copy, and train p and the private buffer A, B, scoring with Q + AB.
    """

    name = "pfedclr"
    source = "PFedCLR, arXiv 2506.09525"
    tiled = True
    takes = (*FedMF.takes, *BUFFER)
    buffer = ("A", "B")
    measure = buffer_measures
    presets = {
        "paper": FedMF.presets["paper"]
        | {"private.epochs": 10, "buffer.rank": 2, "buffer.rows": "all", "buffer.lr": 0.01},
        "tuned": {
            "model.name": "dot",
            "model.lr_scale": 0.0005,
            "model.dim": 16,
            "client.lr": 1.0,
            "private.lr_scale": 3.0,
            "private.weight_decay": 0.01,
            "private.epochs": 2,
            "buffer.rank": 2,
            "buffer.rows": "all",
            "buffer.lr": 0.01,
            **server_sgd(2000.0, 1e-5),
            "eval.table": "local",
        },
    }
    silo_presets = on_silos({"buffer.lr": adam_rate(0.003), "eval.table": "server"})

    def parameters(self) -> Parameters:
        return super().parameters() | low_rank_buffer(self.config)

    @affine
    def score(self, params: Params) -> Array:
        return buffered_score(self.model, params)

    @factored
    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        local, upload = train_with_user_frozen(self, self.shared_optimizers(), params, client)
        return calibrate(self, local, client), upload
