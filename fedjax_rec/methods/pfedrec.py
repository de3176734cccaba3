"""PFedRec: "Dual Personalization on Federated Recommendation", IJCAI 2023."""

from jax import Array
from jax.nn.initializers import normal
from jax.typing import ArrayLike

from fedjax_rec.engine import Client, Method, Parameter, Parameters, Params, affine
from fedjax_rec.key import Key

from .factorisation import linear_layer, server_sgd


class PFedRec(Method):
    """There is no user vector: the score is a private linear layer p on qᵢ, with its bias last.

    On each batch, step on the layer; then take a fresh gradient, and step on the copy of the table.
    """

    name = "pfedrec"
    source = "PFedRec, IJCAI 2023"
    tiled = True
    keys = {"table.lr_scale": Key(80.0, "the table's learning rate is `client.lr` × this × the number of items")}
    presets = {
        "paper": {
            "model.dim": 32,
            "model.init_scale": 1.0,
            "client.lr": 0.1,
            "client.batch_size": 256,
            "private.weight_decay": 0.0,
            "table.lr_scale": 80.0,
            "eval.table": "local",
        },
        "tuned": {
            "model.dim": 16,
            "client.lr": 3.0,
            "client.epochs": 2,
            "private.weight_decay": 0.01,
            "table.lr_scale": 0.001,
            **server_sgd(250.0, 1e-4),
            "eval.table": "local",
        },
    }

    def parameters(self) -> Parameters:
        dim = self.config["model.dim"]
        table = Parameter(normal(self.config["model.init_scale"]), (dim,), shared=True, rows="all")
        return {"Q": table, "p": linear_layer(dim)}

    @affine
    def score(self, params: Params) -> Array:
        return params["Q"] @ params["p"][:-1] + params["p"][-1]

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        rate = self.config["client.lr"]
        layer = self.optimizer(rate, self.config["private.weight_decay"])
        table = self.optimizer(self._table_rate())
        local = client.train(params, {"p": layer, "Q": table}, in_turn=True)
        return local, {"Q": local["Q"] - params["Q"]}

    def upload_rates(self) -> dict[str, ArrayLike]:
        return {"Q": self._table_rate() * self.config["client.epochs"]}

    def _table_rate(self) -> Array:
        return self.config["client.lr"] * self.config["table.lr_scale"] * self.config["items"]
