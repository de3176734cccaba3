"""`fedmf` on ratings."""

from jax import Array

from fedjax_rec.engine import Params, Ratings, affine, rating_scale
from fedjax_rec.key import FromData

from .factorisation import plain_score
from .fedmf import PAPER_CLIENT, FedMF

_RIDGE = 14  # over the number of ratings, so that a row's penalty stays the same beside its ratings' errors


class RatedMF(FedMF):
    """FedMF's round on the squared error. The last number of p, and that of an item's row, are also their biases."""

    task = Ratings
    presets = {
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

    @affine
    def score(self, params: Params) -> Array:
        middle, unit = rating_scale(self.config)
        return middle + unit * (plain_score(self.model, params) + params["Q"][:, -1] + params["p"][-1])
