"""PFedCLR: "Beyond Personalization: Federated Recommendation with Calibration via Low-rank Decomposition"."""

from typing import ClassVar

from jax import Array

from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Parameter, Params
from fedjax_rec.methods import factorisation as parts
from fedjax_rec.methods.fedmf import FedMF


class PFedCLR(FedMF):
    """Upload before personalising.

    1. Freeze p, train the copy of Q, and upload it.
    2. Freeze the copy, and train p and the private buffer A, B, scoring with Q + AB.
    """

    name = "pfedclr"
    source = "PFedCLR, arXiv 2506.09525"
    buffer: ClassVar[tuple[str, ...]] = ("A", "B")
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
            **parts.server_sgd(2000.0, 1e-5),
            "eval.table": "local",
        },
    }

    def parameters(self) -> dict[str, Parameter]:
        return super().parameters() | parts.low_rank_buffer(self.config)

    def score(self, params: Params) -> Array:
        return parts.buffered_score(self.model, params)

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        local, upload = parts.train_with_user_frozen(self, self.model, self.shared_optimizers(), params, client)
        return client.train(local, self.private_optimizers(), self.config["private.epochs"]), upload

    def private_optimizers(self) -> parts.Optimizers:
        buffer = [name for name in self.buffer if name in self.parameters()]
        return {"p": self.user_optimizer()} | dict.fromkeys(buffer, self.optimizer(self.config["buffer.lr"]))

    def measure(self, params: Params, client: Client) -> dict[str, Array]:
        return parts.buffer_measures(params, client)
