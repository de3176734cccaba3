"""The default method: FedRecGEL's SAM and PFedCLR's calibration in one round, under Laplace LDP."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import zeros

from fedjax_rec.engine import Client, Parameter, Parameters, Params, adam_rate, affine, factored
from fedjax_rec.key import FromData

from . import prior
from .factorisation import (
    buffer_measures,
    buffered_score,
    calibrate,
    embeddings,
    low_rank_buffer,
    on_silos,
    train_with_user_frozen,
)
from .fedmf import FedMF
from .pfedclr import PFedCLR

_COMMON = {
    "model.name": "dot",
    "client.lr": 1.0,
    "private.epochs": 2,
    "buffer.rank": 2,
    "buffer.rows": "history",
    "buffer.lr": 0.01,
    "sam.rho_shared": 0.05,
    "sam.rho_private": 0.2,
    "server.optimizer": "adam",
}
# Noise on every coordinate rewards a small table and few rounds. Every upload meets this clip, so all have one
# length, and more but lighter negatives and the damping leave most of that length to the user's own taste.
_UNDER_GAUSSIAN_NOISE = {
    "rounds": 50,
    "model.dim": FromData(8, lambda sizes: round(sizes.by_signal({0.15: 4, 0.9: 8, 2.7: 16}))),
    "model.init_scale": 0.04,
    "prior.weight": 0.0,
    "client.loss": "bce",
    "client.negatives": 8,
    "client.negative_weight": 0.4,
    "private.lr_scale": 7.0,
    "private.weight_decay": 0.012,
    "server.optimizer": "rmsprop",
    "server.lr": 0.1,
    "server.weight_decay": 6e-7,
    "privacy.clip": 0.001,
    "privacy.damping": 0.7,
}


class CalibratedSAM(FedMF):
    """SAM steps on the item table, then on the user's vector and a low-rank buffer, under Laplace LDP.

    The server holds the item table Q and a popularity prior b. A client holds its vector p and a buffer AB, and
    scores items by (Q + AB)p + b. The numbered comments give the steps of a round.
    """

    name = "calibrated-sam"
    source = "ours: FedRecGEL's SAM (WWW 2026) with PFedCLR's calibration"
    tiled = True
    keys = prior.PRIOR
    takes = PFedCLR.takes
    buffer = ("A", "B")
    measure = buffer_measures
    presets = {
        # It has no paper of its own: these are PFedCLR's settings with FedRecGEL's radii.
        "paper": PFedCLR.presets["paper"] | {"sam.rho_shared": 0.02, "sam.rho_private": 0.02},
        "tuned": _COMMON
        | {
            "model.dim": 16,
            "model.init_scale": 0.03,
            "prior.weight": 0.65,
            "client.loss": "softmax",
            "client.negative_weight": 16.0,
            "private.lr_scale": 0.4,
            "private.weight_decay": 0.115,
            "server.lr": 0.03,
            "server.weight_decay": 1e-5,
            "privacy.clip": 1.5,
            "privacy.epsilon": 10000.0,
        },
        # Longer vectors, which the noise would drown, so it is off.
        "catalogue": _COMMON
        | {
            "model.dim": 64,
            "client.loss": "softmax",
            "client.negative_weight": 25.0,
            "private.lr_scale": 0.45,
            "private.weight_decay": 0.11,
            "server.lr": 0.025,
            "server.weight_decay": 1.3e-5,
            "privacy.clip": 2.0,
            "eval.every": 20,
        },
    }
    # A few silos cannot average noise out, so it is off.
    silo_presets = on_silos(
        {"privacy.noise": 0.0, "privacy.clip": 0.0, "private.weight_decay": 0.1, "buffer.lr": adam_rate(0.003)}
    )
    mechanism_presets = {
        "gaussian": {"tuned": _UNDER_GAUSSIAN_NOISE},
        "privunit": {"tuned": _UNDER_GAUSSIAN_NOISE | {"privacy.epsilon": 32.0}},
        "central-gaussian": {"tuned": _UNDER_GAUSSIAN_NOISE | {"privacy.epsilon_total": 8.0}},
    }

    def parameters(self) -> Parameters:
        declared = embeddings(self.model, self.config) | low_rank_buffer(self.config)
        if self.config["prior.weight"]:
            declared["prior"] = Parameter(zeros, shared=True, rows="all", trained=False)
        return declared

    def messages(self) -> Parameters:
        return {"counts" if name == "prior" else name: x for name, x in super().messages().items()}

    @affine
    def score(self, params: Params) -> Array:
        return buffered_score(self.model, params)

    @factored
    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        # 1. With p frozen and no buffer, take SAM steps of radius `sam.rho_shared` on the copy of Q.
        #    The copy's change is the upload, so nothing that follows shows in it.
        local, upload = train_with_user_frozen(self, self.shared_optimizers(), params, client)

        # 2. Calibrate. With the copy frozen, take SAM steps of radius `sam.rho_private` on p, A and B.
        local = calibrate(self, local, client)
        return local, upload

    def statistics(self, client: Client) -> Params:
        # 3. The counts join the upload. It is clipped to the L1 norm `privacy.clip`, and gets Laplace noise.
        return {"counts": prior.counts(self.config, client)} if "counts" in client.server.messages else {}

    def server_state(self, shared: Params) -> Any:
        state = super().server_state(shared)
        return {"table": state, "counts": jnp.zeros_like(shared["prior"])} if "prior" in shared else state

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        if "prior" not in shared:
            return super().server_update(shared, state, aggregate)

        # 4. The prior follows the counts of all rounds so far.
        counts = state["counts"] + aggregate["counts"]
        shares = prior.shares(counts)

        # 5. Q takes one step of `server.optimizer`. A popular row decays more, or it would learn who lacks its item.
        decay = self.config["prior.weight_decay"] * shares[:, None] * shared["Q"]
        shared, table = super().server_update(shared, state["table"], aggregate | {"Q": aggregate["Q"] - decay})
        log_prior = prior.log_prior(self.config, shares).astype(shared["prior"].dtype)
        return shared | {"prior": log_prior}, {"table": table, "counts": counts}
