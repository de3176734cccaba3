"""FedDecomp: "Decoupling General and Personalized Knowledge in Federated Learning via Additive and Low-rank
Decomposition", ACM MM 2024."""

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.nn.initializers import zeros

from fedjax_rec.engine import Client, Parameter, Parameters, Params, adam_rate, affine
from fedjax_rec.errors import InputError

from .factorisation import (
    BUFFER,
    buffer_measures,
    buffered_score,
    change,
    low_rank_buffer,
    on_silos,
    server_sgd,
)
from .fedmf import FedMF


class FedDecomp(FedMF):
    """The table, and each matrix of the model, is a shared matrix plus a private AB/r. The factors go first.

    1. For `private.epochs` of the epochs, freeze the shared parameters and train the factors.
    2. For the others, freeze the factors and train the copy of the shared parameters. Upload its change.

    p trains throughout. The server's mean is over all clients, and an absent one counts as no change.
    """

    name = "feddecomp"
    source = "FedDecomp, ACM MM 2024"
    tiled = True
    takes = (*FedMF.takes, *BUFFER)
    buffer = ("A", "B", "factors")
    presets = {
        "paper": {
            "model.name": "dot",
            "model.dim": 16,
            "client.optimizer": "momentum",
            "client.lr": 0.1,
            "client.epochs": 5,
            "client.batch_size": 256,
            "private.lr_scale": 1.0,
            "private.weight_decay": 0.0,
            "private.epochs": 2,
            "buffer.rank": 2,
            "buffer.rows": "all",
            "buffer.lr": 0.1,
            "server.average": "population",
        },
        "tuned": {
            "model.name": "dot",
            "model.lr_scale": 0.001,
            "model.dim": 16,
            "client.lr": 3.0,
            "client.epochs": 3,
            "private.lr_scale": 1.0,
            "private.weight_decay": 0.01,
            "private.epochs": 1,
            "buffer.rank": 2,
            "buffer.rows": "all",
            "buffer.lr": 0.01,
            **server_sgd(600.0, 3e-5),
            "server.average": "population",
        },
    }
    silo_presets = on_silos({"client.epochs": 2, "buffer.lr": adam_rate(0.003)})

    def check(self) -> None:
        factors = self.config["private.epochs"]
        total = self.config["client.epochs"]
        if factors > total:
            raise InputError(f"private.epochs={factors} is above client.epochs={total}, of which it is a part.")

    def parameters(self) -> Parameters:
        declared = super().parameters() | low_rank_buffer(self.config)
        rank = self.config["buffer.rank"]

        def factors(rng: Array, shape: tuple[int, ...]) -> Params:
            """A at zero and a normal B for each matrix, of a rank that it has room for."""
            weights = flatten_dict(declared["W"].init(rng, shape), sep="/")
            shapes = {path: (*x.shape, min(rank, *x.shape)) for path, x in weights.items() if x.ndim == 2}
            return {
                path: {"A": zeros(rng, (rows, r)), "B": jax.random.normal(jax.random.fold_in(rng, i), (r, columns))}
                for i, (path, (rows, columns, r)) in enumerate(shapes.items())
            }

        return declared | ({"factors": Parameter(factors)} if rank and "W" in declared else {})

    @affine
    def score(self, params: Params) -> Array:
        return buffered_score(self.model, self._composed(params))

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        first = self.config["private.epochs"]
        local = client.train(params, self.private_optimizers(), first)
        shared = self.shared_optimizers() | {"p": self.user_optimizer()}
        local = client.train(local, shared, self.config["client.epochs"] - first)
        return local, change(self, params, local)

    def measure(self, params: Params, client: Client) -> Params:
        return buffer_measures(self, self._composed(params), client)

    def _composed(self, params: Params) -> Params:
        """The same model in PFedCLR's terms: 1/r is in B, and the layers' factors are in W."""
        if "factors" in params:
            weights = flatten_dict(params["W"], sep="/")
            weights |= {path: weights[path] + f["A"] @ f["B"] / len(f["B"]) for path, f in params["factors"].items()}
            params = params | {"W": unflatten_dict(weights, sep="/")}
        return params | {"B": params["B"] / len(params["B"])} if "B" in params else params
