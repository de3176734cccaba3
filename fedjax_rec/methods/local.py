"""Matrix factorisation with no federation: the floor for every other method."""

from dataclasses import replace

from fedjax_rec.engine import Parameters, adam_rate

from .factorisation import on_silos
from .fedmf import PAPER_CLIENT, FedMF


class Local(FedMF):
    """FedMF's client, keeping a table of its own from a common start, and uploading nothing."""

    name = "local"
    source = "fedmf with no aggregation"
    uploads = False
    presets = {
        "paper": PAPER_CLIENT,
        "tuned": {
            "model.name": "dot",
            "model.lr_scale": 0.01,
            "model.dim": 8,
            "client.lr": 10.0,
            "private.lr_scale": 1.0,
            "private.weight_decay": 0.0,
        },
    }
    silo_presets = on_silos({"model.dim": 16, "client.lr": adam_rate(0.012), "private.weight_decay": 0.1})

    def parameters(self) -> Parameters:
        return {name: replace(declared, shared=False) for name, declared in super().parameters().items()}
