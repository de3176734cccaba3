"""FedRecGEL: "Sharpness-Aware Minimization for Generalized Embedding Learning in Federated Recommendation",
WWW 2026."""

from jax.typing import ArrayLike

from fedjax_rec.engine import COPIES, OPTIMIZER, SAM, SERVER_STEP, VECTORS, WEIGHING

from .factorisation import embeddings_with_moments, gradient_round
from .fedmf import FedMF


class FedRecGEL(FedMF):
    """Upload a gradient, not a change.

    1. From one base gradient, take one SAM gradient for the shared parameters and another for p.
    2. Take one step on p, with optimiser state that persists from round to round.
    3. Upload minus the shared gradient. The server takes an Adam step on the mean.
    """

    name = "fedrecgel"
    source = "FedRecGEL, WWW 2026"
    tiled = True
    takes = (*VECTORS, *OPTIMIZER, "client.lr", "client.batch_size", *SAM, *SERVER_STEP, *WEIGHING, *COPIES)
    without = ("model.lr_scale",)  # the server alone steps on the layers
    against_silos = "its client takes one step a round, and keeps the state of one user's optimiser"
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
    parameters = embeddings_with_moments
    update = gradient_round

    def upload_rates(self) -> dict[str, ArrayLike]:
        return dict.fromkeys(self.messages(), 1.0)
