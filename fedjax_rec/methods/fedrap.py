"""FedRAP: Li et al., "Federated Recommendation with Additive Personalization", ICLR 2024."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.nn.initializers import normal
from jax.typing import ArrayLike

from fedjax_rec.engine import (
    COPIES,
    SAM,
    SERVER_STEP,
    STEPS,
    VECTORS,
    WEIGHING,
    Client,
    Method,
    Parameter,
    Parameters,
    Params,
)
from fedjax_rec.key import Key

from .factorisation import linear_layer, server_sgd


class FedRAP(Method):
    """The score is a private linear layer p on qᵢ + dᵢ, where D is a private table as large as the shared Q.

    1. Train p, D and the copy of Q together by SGD, with weight decay on the whole tables. The loss adds
       μ·mean|qᵢ| - λ·mean(dᵢ - qᵢ)², as `rap.penalty` says. Learning rates shrink with each step and each round.
    2. Upload the copy's change. A client is scored on the server's Q plus its D.
    """

    name = "fedrap"
    source = "FedRAP, ICLR 2024"
    whole_table = True
    takes = (*VECTORS, *STEPS, *SAM, *SERVER_STEP, *WEIGHING, *COPIES)
    keys = {
        "rap.table_lr": Key(1000.0, "learning rate of the copy of Q; `client.lr` is the layer's"),
        "rap.private_scale": Key(1.0, "D's learning rate and initial size, as a multiple of Q's"),
        "rap.sparsity": Key(0.001, "μ, the weight of mean|qᵢ|"),
        "rap.difference": Key(0.1, "λ, the reward for mean(dᵢ − qᵢ)²"),
        "rap.penalty": Key(
            "table",
            "μ and λ act on the whole tables and grow as tanh(round/10), as in the paper; or on the batch's rows, "
            "as in its code",
            choices=("table", "batch"),
        ),
        "rap.weight_decay": Key(1e-6, "this times each table is added to its gradient"),
        "rap.step_decay": Key(0.95, "the learning rates shrink by this factor with each step of a round", most=1),
        "rap.round_decay": Key(
            0.97, "the first learning rates of a round shrink by this factor with each round", most=1
        ),
    }
    against_silos = "each of its users has a whole item table of their own"
    presets = {
        "paper": {
            "model.dim": 32,
            "model.init_scale": 1.0,
            "client.lr": 1e-4,
            "client.epochs": 10,
            "client.batch_size": 2048,
            "private.weight_decay": 1e-6,
        },
        "tuned": {
            "model.dim": 16,
            "client.lr": 3.0,
            "client.epochs": 2,
            "private.weight_decay": 0.01,
            "rap.table_lr": 5.0,
            "rap.private_scale": 0.01,
            "rap.sparsity": 1e-4,
            "rap.difference": 1e-4,
            "rap.round_decay": 1.0,
            **server_sgd(250.0, 1e-4),
        },
    }

    def parameters(self) -> Parameters:
        dim = self.config["model.dim"]
        scale = self.config["model.init_scale"]
        return {
            "Q": Parameter(normal(scale), (dim,), shared=True, rows="all"),
            "D": Parameter(normal(scale * self.config["rap.private_scale"]), (dim,), rows="all"),
            "p": linear_layer(dim),
        }

    def score(self, params: Params) -> Array:
        return (params["Q"] + params["D"]) @ params["p"][:-1] + params["p"][-1]

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        config = self.config

        def sgd(rate: Array, weight_decay: Array) -> optax.GradientTransformation:
            first = rate * config["rap.round_decay"] ** client.round
            return self.optimizer(lambda step: first * config["rap.step_decay"] ** step, weight_decay)  # type: ignore[arg-type]

        def penalty(x: Params) -> Array:
            apart = (x["D"] - x["Q"]) ** 2
            return (config["rap.sparsity"] * jnp.abs(x["Q"]) - config["rap.difference"] * apart).mean(axis=1)

        optimizers = {
            "p": sgd(config["client.lr"], config["private.weight_decay"]),
            "Q": sgd(config["rap.table_lr"], config["rap.weight_decay"]),
            "D": sgd(config["rap.table_lr"] * config["rap.private_scale"], config["rap.weight_decay"]),
        }
        if config["rap.penalty"] == "batch":
            local = client.train(params, optimizers, sample_penalty=penalty)
        else:
            ramp = jnp.tanh((client.round + 1) / 10)
            local = client.train(params, optimizers, penalty=lambda x: ramp * penalty(x).mean())
        return local, {"Q": local["Q"] - params["Q"]}

    def upload_rates(self) -> dict[str, ArrayLike]:
        return {"Q": self.config["rap.table_lr"] * self.config["client.epochs"]}
