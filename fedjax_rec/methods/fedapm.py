"""FedAPM: "Federated Learning via ADMM with Partial Model Personalization", KDD 2025."""

from dataclasses import replace

from jax import Array
from optax import tree

from fedjax_rec.engine import (
    COPIES,
    OPTIMIZER,
    SAM,
    STEPS,
    VECTORS,
    Client,
    Parameters,
    Params,
    adam_rate,
    only,
    zeroed,
)
from fedjax_rec.key import Key, Scaled

from .factorisation import change, on_silos, shared_part
from .fedalt import PAPER_PARTIAL
from .fedmf import FedMF


class FedAPM(FedMF):
    """ADMM in scaled form, on the constraint that each client's copy x equals the shared parameters u.

    1. Train p, with the added gradient S(p - p at the round's start).
    2. Train x, starting from u, with the added gradient R(x - u + y).
    3. Add x - u to the dual y, and upload z = x + y.

    The server sets u to the mean of every client's latest z. So that it need store none of them, a client sends
    the change in its z, and the server adds the sum of those over the number of all clients. A client's z is what
    the server has got, so its next upload makes up for one that was clipped or lost.
    """

    name = "fedapm"
    source = "FedAPM, KDD 2025"
    whole_table = True
    tracks_uploads = True
    takes = (*VECTORS, *OPTIMIZER, *STEPS, *SAM, *COPIES)
    without = ("server.average",)  # the presets' mean over all clients is part of the method
    keys = {
        "admm.penalty": Key(0.2, "R, the weight of the constraint x = u", positive=True),
        "admm.proximity": Key(0.0, "S, the pull of p towards its value at the round's start"),
        "admm.weight_decay": Key(0.0, "this times x is added to x's gradient"),
    }
    presets = {
        "paper": PAPER_PARTIAL
        | {
            "private.epochs": 3,
            "admm.penalty": 0.2,
            "admm.proximity": 0.2,
            "admm.weight_decay": 0.01,
            "server.average": "population",
        },
        "tuned": {
            "model.name": "dot",
            "model.lr_scale": Scaled(0.001, against="client.lr"),
            "model.dim": 16,
            "client.lr": Scaled(300.0),
            "client.epochs": 2,
            "private.lr_scale": Scaled(0.01, against="client.lr"),
            "private.weight_decay": 0.01,
            "private.epochs": 2,
            "admm.penalty": Scaled(0.0005, against="client.lr"),
            "admm.proximity": 0.0,
            "admm.weight_decay": Scaled(1e-5, against="client.lr"),
            "server.average": "population",
        },
    }
    silo_presets = on_silos({"client.lr": adam_rate(0.025), "admm.penalty": 1e-4, "admm.weight_decay": 1e-5})

    def parameters(self) -> Parameters:
        declared = super().parameters()
        for name, shared in only(("Q", "W"), declared).items():
            own = replace(shared, shared=False, trained=False)
            declared[f"z {name}"] = replace(own, copy_of=name)
            declared[f"y {name}"] = zeroed(own)
        return declared

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        R, S, decay = (self.config[f"admm.{key}"] for key in ("penalty", "proximity", "weight_decay"))
        y, z = ({name: params[f"{kind} {name}"] for name in shared_part(self, params)} for kind in "yz")

        def proximity(x: Params) -> Array:
            return S / 2 * tree.norm(x["p"] - params["p"], squared=True)

        def augmented(x: Params) -> Array:
            constraint = tree.norm(tree.add(change(self, params, x), y), squared=True)
            return R / 2 * constraint + decay / 2 * tree.norm(shared_part(self, x), squared=True)

        local = client.train(params, self.private_optimizers(), self.config["private.epochs"], penalty=proximity)
        local = client.train(local, self.shared_optimizers(), penalty=augmented)
        residual = change(self, params, local)
        client.measures["primal_residual"] = tree.norm(residual)
        y = tree.add(y, residual)
        upload = tree.sub(tree.add(shared_part(self, local), y), z)
        z = tree.add(z, client.clipped(upload))
        return local | {f"y {name}": y[name] for name in y} | {f"z {name}": z[name] for name in z}, upload

    def measure_server(self, before: Params, after: Params) -> Params:
        return {"dual_residual": self.config["admm.penalty"] * tree.norm(change(self, before, after))}
