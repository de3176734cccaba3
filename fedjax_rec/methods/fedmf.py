"""Federated matrix factorisation."""

import optax
from jax import Array
from jax.nn.initializers import normal

from fedjax_rec.engine.client import Client
from fedjax_rec.engine.method import Method, Parameter, Params
from fedjax_rec.models import Dot

# The client's side of the public code of FedEM.
PAPER_CLIENT = {
    "model.dim": 16,
    "model.init_scale": 1.0,
    "client.optimizer": "adam",
    "client.lr": 0.01,
    "client.epochs": 10,
    "client.batch_size": 256,
    "private.lr_scale": 1.0,
    "private.weight_decay": 0.0,
}


class FedMF(Method):
    """Train the user vector p and a copy of the item table Q together, and upload the copy's change."""

    name = "fedmf"
    source = "federated matrix factorisation, with the settings of FedEM's public code"
    presets = {
        "paper": PAPER_CLIENT | {"eval.table": "local"},
        "tuned": {
            "model.dim": 16,
            "client.lr": 3.0,
            "client.epochs": 5,
            "private.lr_scale": 1.0,
            "private.weight_decay": 0.01,
            "server.lr": 100.0,
            "server.weight_decay": 1e-4,
        },
    }

    def parameters(self) -> dict[str, Parameter]:
        start, shape = normal(self.config["model.init_scale"]), (self.config["model.dim"],)
        return {"Q": Parameter(start, shape, shared=True, rows="all"), "p": Parameter(start, shape)}

    def score(self, params: Params) -> Array:
        return Dot().apply({}, params["p"], params["Q"])  # type: ignore[return-value]

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        local = client.train(params, {"Q": self.optimizer(self.config["client.lr"]), "p": self.user_optimizer()})
        return local, {"Q": local["Q"] - params["Q"]}

    def user_optimizer(self) -> optax.GradientTransformation:
        rate = self.config["client.lr"] * self.config["private.lr_scale"]
        return self.optimizer(rate, self.config["private.weight_decay"])
