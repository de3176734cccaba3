"""FedProx: Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020."""

from jax import Array

from fedjax_rec.engine import Client, Params
from fedjax_rec.key import Key

from .factorisation import change, on_silos, server_sgd
from .fedalt import PAPER_PARTIAL
from .fedmf import FedMF


class FedProx(FedMF):
    """FedMF, with μ(x - u) added to the gradient of the client's copy x of the shared parameters u."""

    name = "fedprox"
    source = "FedProx, as a baseline in FedAPM (KDD 2025)"
    tiled = True
    keys = {"prox.mu": Key(0.0, "μ, the pull of a client's copy towards the server's parameters")}
    presets = {
        "paper": PAPER_PARTIAL | {"prox.mu": 0.01},
        "tuned": FedMF.presets["tuned"] | {"prox.mu": 0.01, **server_sgd(200.0, 5e-5)},
    }
    silo_presets = on_silos({"prox.mu": 1e-4})

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        def pull(x: Params) -> Array:
            return self.config["prox.mu"] / 2 * client.squared_norm(change(self, params, x))

        local = client.train(params, self.shared_optimizers() | self.private_optimizers(), penalty=pull)
        return local, change(self, params, local)
