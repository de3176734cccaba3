"""Federated matrix factorisation."""

import flax.linen as nn
import optax
from jax import Array
from jax.nn.initializers import normal

from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Method, Parameter, Params
from fedjax_rec.models import Dot
from fedjax_rec.models.choice import has_weights, start_weights, vector_length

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


def shared_part(params: Params) -> Params:
    """The table Q, and the layers W if the model has any."""
    return {name: params[name] for name in ("Q", "W") if name in params}


def change(before: Params, after: Params) -> Params:
    return optax.tree.sub(shared_part(after), shared_part(before))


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
            "server.lr": 100.0,
            "server.weight_decay": 1e-4,
        },
    }

    @property
    def model(self) -> nn.Module:
        return self.config.get("model", Dot())

    def parameters(self) -> dict[str, Parameter]:
        start, length = normal(self.config["model.init_scale"]), vector_length(self.config)
        declared = {"Q": Parameter(start, (length,), shared=True, rows="all"), "p": Parameter(start, (length,))}
        if has_weights(self.model, length):
            declared["W"] = Parameter(lambda key, _: start_weights(self.model, length, key), shared=True)
        return declared

    def score(self, params: Params) -> Array:
        return self.model.apply(params.get("W", {}), params["p"], params["Q"])  # type: ignore[return-value]

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        local = client.train(params, self.shared_optimizers() | {"p": self.user_optimizer()})
        return local, change(params, local)

    def shared_optimizers(self) -> dict[str, optax.GradientTransformation]:
        rates = {"Q": self.config["client.lr"], "W": self.config["client.lr"] * self.config.get("model.lr_scale", 1)}
        return {name: self.optimizer(rate) for name, rate in rates.items() if name in self.parameters()}

    def user_optimizer(self) -> optax.GradientTransformation:
        rate = self.config["client.lr"] * self.config["private.lr_scale"]
        return self.optimizer(rate, self.config["private.weight_decay"])
