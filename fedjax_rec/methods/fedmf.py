"""Federated matrix factorisation."""

import flax.linen as nn
import optax
from jax import Array
from jax.typing import ArrayLike

from fedjax_rec.engine import Client, Method, Parameters, Params, affine, only, rating_scale, stepped_names
from fedjax_rec.key import FromData

from .factorisation import change, embeddings, plain_score, server_sgd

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
_RIDGE = 14  # over the number of ratings, so that a row's penalty stays the same beside its ratings' errors


class FedMF(Method):
    """Train the user vector p and a copy of the item table Q together, and upload the copy's change.

    A model with layers has their weights in W. That, and any parameter that a subclass declares, is trained too, and
    uploaded if it is shared. On ratings, the last number of p and that of an item's row are also their biases.
    """

    name = "fedmf"
    source = "federated matrix factorisation, with the settings of FedEM's public code"
    tiled = True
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
            **server_sgd(100.0, 1e-4),
        },
    }
    rating_presets = {
        "paper": PAPER_CLIENT | {"model.init_scale": 0.1},
        "tuned": {
            "model.name": "dot",
            "model.lr_scale": 0.1,
            "model.dim": 16,
            "client.lr": 0.2,
            "client.epochs": 2,
            "private.lr_scale": 1.0,
            "private.weight_decay": 0.2,
            "server.optimizer": "adam",
            "server.lr": 0.02,
            "server.weight_decay": FromData(1e-4, lambda sizes: _RIDGE / (sizes.clients * sizes.histories.mean())),
            "server.weights": "size",
        },
    }

    @property
    def model(self) -> nn.Module:
        return self.config.model

    def parameters(self) -> Parameters:
        return embeddings(self.model, self.config)

    @affine
    def score(self, params: Params) -> Array:
        scores = plain_score(self.model, params)
        if "lowest_rating" not in self.config:
            return scores
        middle, unit = rating_scale(self.config)
        return middle + unit * (scores + params["Q"][:, -1] + params["p"][-1])

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        local = client.train(params, self.shared_optimizers() | self.private_optimizers())
        return local, change(self, params, local)

    def shared_rates(self) -> Params:
        """The learning rate of each shared parameter, and of Q and W wherever they are held."""
        rate = self.config["client.lr"]
        names = [*stepped_names(self), *only(("Q", "W"), self.parameters())]
        return {name: rate * self.config.get("model.lr_scale", 1) if name == "W" else rate for name in names}

    def shared_optimizers(self) -> Params:
        return {name: self.optimizer(rate) for name, rate in self.shared_rates().items()}

    def private_optimizers(self) -> Params:
        """For p, the buffer, and any other private parameter that is trained. Only p decays."""
        optimizers = {"p": self.user_optimizer()}
        for name, declared in self.parameters().items():
            if declared.trained and not declared.shared and name not in ("p", "Q", "W"):
                optimizers[name] = self.optimizer(
                    self.config["buffer.lr"] if name in self.buffer else self._user_rate()
                )
        return optimizers

    def upload_rates(self) -> dict[str, ArrayLike]:
        return {name: rate * self.config["client.epochs"] for name, rate in self.shared_rates().items()}

    def user_optimizer(self) -> optax.GradientTransformation:
        return self.optimizer(self._user_rate(), self.config["private.weight_decay"])

    def _user_rate(self) -> Array:
        return self.config["client.lr"] * self.config.get("private.lr_scale", 1)
