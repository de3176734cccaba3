"""FedRecGEL: "Sharpness-Aware Minimization for Generalized Embedding Learning in Federated Recommendation",
WWW 2026."""

from typing import ClassVar

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Parameter, Params
from fedjax_rec.methods.factorisation import shared_part
from fedjax_rec.methods.fedmf import FedMF


class FedRecGEL(FedMF):
    """Upload a gradient, not a change.

    1. From one base gradient, take one SAM gradient for the shared parameters and another for p.
    2. Take one step on p, with optimiser state that persists from round to round.
    3. Upload minus the shared gradient. The server takes an Adam step on the mean.
    """

    name = "fedrecgel"
    source = "FedRecGEL, WWW 2026"
    without: ClassVar[tuple[str, ...]] = ("client.epochs", "model.lr_scale")
    presets = {
        "paper": {
            "participation": 0.1,
            "model.name": "neumf",
            "model.dim": 32,
            "model.mlp_dim": 128,
            "model.layers": "128-64-32",
            "model.init_scale": 0.01,
            "client.optimizer": "adam",
            "client.lr": 0.1,
            "client.batch_size": 128,
            "private.weight_decay": 0.0,
            "sam.rho_shared": 0.02,
            "sam.rho_private": 0.02,
            "server.optimizer": "adam",
            "server.lr": 0.001,
        },
        "tuned": {
            "model.name": "neumf",
            "model.dim": 16,
            "model.mlp_dim": 8,
            "model.layers": "8",
            "client.optimizer": "adam",
            "client.lr": 0.1,
            "private.weight_decay": 0.02,
            "sam.rho_shared": 0.05,
            "sam.rho_private": 0.1,
            "server.optimizer": "adam",
            "server.lr": 0.03,
            "server.weight_decay": 1e-5,
        },
    }

    def parameters(self) -> dict[str, Parameter]:
        declared = super().parameters()
        moments = Parameter(
            lambda _, shape: self.user_optimizer().init(jnp.zeros(shape)), declared["p"].shape, trained=False
        )
        return declared | {"moments": moments}

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        gradient = client.gradient(params, [*shared_part(params), "p"])
        step, moments = self.user_optimizer().update(gradient["p"], params["moments"], params["p"])
        local = params | {"p": optax.apply_updates(params["p"], step), "moments": moments}
        return local, optax.tree.scale(-1, shared_part(gradient))

    def upload_rates(self) -> dict[str, ArrayLike]:
        return dict.fromkeys(self.messages(), 1.0)

    def user_optimizer(self) -> optax.GradientTransformation:
        return self.optimizer(self.config["client.lr"], self.config["private.weight_decay"])
