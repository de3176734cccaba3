"""PFedCLR: "Beyond Personalization: Federated Recommendation with Calibration via Low-rank Decomposition"."""

from typing import ClassVar

import optax
from jax import Array
from jax.nn.initializers import normal, zeros

from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Parameter, Params
from fedjax_rec.methods.fedmf import FedMF
from fedjax_rec.methods.parts import train_with_user_frozen
from fedjax_rec.models import buffer_ratio, calibrated_score
from fedjax_rec.models.choice import vector_length
from fedjax_rec.models.dot import is_dot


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
            "server.lr": 2000.0,
            "server.weight_decay": 1e-5,
            "eval.table": "local",
        },
    }

    def parameters(self) -> dict[str, Parameter]:
        rank, dim = self.config["buffer.rank"], vector_length(self.config)
        buffer = {
            "A": Parameter(zeros, (rank,), rows=self.config["buffer.rows"]),
            "B": Parameter(normal(1.0), (rank, dim)),
        }
        return super().parameters() | (buffer if rank else {})

    def score(self, params: Params) -> Array:
        if "A" not in params:
            return super().score(params)
        if is_dot(self.model):
            return calibrated_score(params["p"], params["Q"], params["A"], params["B"])
        return super().score(params | {"Q": params["Q"] + params["A"] @ params["B"]})

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        local, upload = train_with_user_frozen(self, params, client, super().score)
        local = client.train(local, self.private_optimizers(), self.config["private.epochs"])
        return local, upload

    def private_optimizers(self) -> dict[str, optax.GradientTransformation]:
        buffer = [name for name in self.buffer if name in self.parameters()]
        return {"p": self.user_optimizer()} | dict.fromkeys(buffer, self.optimizer(self.config["buffer.lr"]))

    def measure(self, params: Params, client: Client) -> dict[str, Array]:
        if "A" not in params:
            return {}
        own = client.positive[: client.history_rows]
        return {"buffer_ratio": buffer_ratio(params["Q"], params["A"], params["B"], own)}
