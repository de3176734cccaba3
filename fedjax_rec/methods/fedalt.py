"""FedAlt and FedSim: Pillutla et al., "Federated Learning with Partial Model Personalization", ICML 2022."""

from fedjax_rec.engine import Client, Params

from .factorisation import change, server_sgd
from .fedmf import FedMF

# The epochs, the participation and the weight decay are those of FedAPM's public code.
PAPER_PARTIAL = {
    "participation": 0.3,
    "model.name": "dot",
    "model.dim": 16,
    "client.lr": 0.1,
    "client.epochs": 3,
    "client.batch_size": 256,
    "private.lr_scale": 1.0,
    "private.weight_decay": 0.01,
}


class FedAlt(FedMF):
    """Train p with the shared parameters frozen, and then their copy with p frozen."""

    name = "fedalt"
    source = "FedAlt, as a baseline in FedAPM (KDD 2025)"
    tiled = True
    presets = {
        "paper": PAPER_PARTIAL | {"private.epochs": 3},
        "tuned": FedMF.presets["tuned"] | {"private.epochs": 2, "client.epochs": 1, **server_sgd(1000.0, 2e-5)},
    }

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        local = client.train(params, self.private_optimizers(), self.config["private.epochs"])
        local = client.train(local, self.shared_optimizers())
        return local, change(self, params, local)


class FedSim(FedMF):
    """Update both parts in each step. With p as the private part, that is FedMF's rule with other settings."""

    name = "fedsim"
    source = "FedSim, as a baseline in FedAPM (KDD 2025)"
    presets = {
        "paper": PAPER_PARTIAL,
        "tuned": FedMF.presets["tuned"] | {"client.lr": 5.0, "client.epochs": 2, **server_sgd(250.0, 6e-5)},
    }
