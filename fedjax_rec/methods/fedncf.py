"""Federated neural collaborative filtering."""

from .factorisation import on_silos
from .fedmf import FedMF


class FedNCF(FedMF):
    """FedMF's round, with a shared MLP on [p, qᵢ] as the score."""

    name = "fedncf"
    source = "fedmf with a shared MLP, and the settings of FedEM's public code"
    presets = {
        "paper": FedMF.presets["paper"] | {"model.name": "mlp", "model.layers": "32-16"},
        "tuned": {
            "model.name": "mlp",
            "model.layers": "32",
            "model.dim": 16,
            "client.lr": 1.0,
            "private.lr_scale": 3.0,
            "private.weight_decay": 0.0,
            "server.optimizer": "adam",
            "server.lr": 0.1,
        },
    }
    silo_presets = on_silos({"private.weight_decay": 0.001, "server.lr": 1.0, "server.weight_decay": 0.0})
