"""Federated matrix factorisation."""

import flax.linen as nn
import optax
from jax import Array
from jax.typing import ArrayLike

from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Method, Parameter, Params
from fedjax_rec.methods import factorisation as parts

# The client's side of the public code of FedEM.
PAPER_CLIENT = {
    "model.name": "dot",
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
    """Train the user vector p and a copy of the item table Q together, and upload the copy's change.

    A model with layers has their weights in W, which is shared and trained like Q.
    """

    name = "fedmf"
    source = "federated matrix factorisation, with the settings of FedEM's public code"
    presets = {
        "paper": PAPER_CLIENT | {"eval.table": "local"},
        "tuned": {
            "model.name": "dot",
            "model.lr_scale": 0.001,
            "model.dim": 16,
            "client.lr": 3.0,
            "client.epochs": 5,
            "private.lr_scale": 1.0,
            "private.weight_decay": 0.01,
            **parts.server_sgd(100.0, 1e-4),
        },
    }

    @property
    def model(self) -> nn.Module:
        return parts.model_of(self.config)

    def parameters(self) -> dict[str, Parameter]:
        return parts.embeddings(self.model, self.config)

    def score(self, params: Params) -> Array:
        return parts.plain_score(self.model, params)

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        local = client.train(params, self.shared_optimizers() | {"p": self.user_optimizer()})
        return local, parts.change(params, local)

    def shared_optimizers(self) -> parts.Optimizers:
        return {name: self.optimizer(rate) for name, rate in self.shared_rates().items()}

    def shared_rates(self) -> dict[str, Array]:
        rates = {"Q": self.config["client.lr"], "W": self.config["client.lr"] * self.config.get("model.lr_scale", 1)}
        return {name: rate for name, rate in rates.items() if name in self.parameters()}

    def upload_rates(self) -> dict[str, ArrayLike]:
        return {name: rate * self.config["client.epochs"] for name, rate in self.shared_rates().items()}

    def user_optimizer(self) -> optax.GradientTransformation:
        rate = self.config["client.lr"] * self.config["private.lr_scale"]
        return self.optimizer(rate, self.config["private.weight_decay"])
