"""The default method: FedRecGEL's SAM and PFedCLR's calibration in one round, under Laplace LDP."""

from jax import Array

from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Parameter, Params
from fedjax_rec.methods import parts
from fedjax_rec.methods.pfedclr import PFedCLR

# Noise on every coordinate rewards a small table and few rounds. Every upload meets this clip, so all have one
# length, and more but lighter negatives and the damping leave most of that length to the user's own taste.
_UNDER_GAUSSIAN_NOISE = {
    "rounds": 50,
    "model.dim": 8,
    "model.init_scale": 0.04,
    "client.negatives": 8,
    "client.negative_weight": 0.4,
    "private.lr_scale": 7.0,
    "private.weight_decay": 0.012,
    "server.optimizer": "rmsprop",
    "server.weight_decay": 6e-7,
    "privacy.clip": 0.001,
    "privacy.damping": 0.7,
}


class CalibratedSAM(PFedCLR):
    """SAM steps on the item table, then on the user's vector and a low-rank buffer, under Laplace LDP.

    The server holds the item table Q. A client holds its vector p and a buffer AB, and scores items by (Q + AB)p.
    `update` is the client's half of a round. Its last comment gives the rest, which the preset's keys set.
    """

    name = "calibrated-sam"
    source = "ours: FedRecGEL's SAM (WWW 2026) with PFedCLR's calibration"
    presets = {
        # It has no paper of its own: these are PFedCLR's settings with FedRecGEL's radii.
        "paper": PFedCLR.presets["paper"] | {"sam.rho_shared": 0.02, "sam.rho_private": 0.02},
        "tuned": {
            "model.name": "dot",
            "model.dim": 16,
            "client.lr": 1.0,
            "private.lr_scale": 3.0,
            "private.weight_decay": 0.02,
            "private.epochs": 2,
            "buffer.rank": 2,
            "buffer.rows": "history",
            "buffer.lr": 0.01,
            "sam.rho_shared": 0.05,
            "sam.rho_private": 0.2,
            "server.optimizer": "adam",
            "server.lr": 0.1,
            "server.weight_decay": 1e-5,
            "privacy.clip": 1.5,
            "privacy.epsilon": 10000.0,
        },
    }
    # For the whole catalogue. Over a large one, the noise drowns the rows of rare items, so it is off.
    presets["catalogue"] = {key: x for key, x in presets["tuned"].items() if key != "privacy.epsilon"} | {
        "model.dim": 64,
        "client.loss": "softmax",
        "client.negative_weight": 25.0,
        "private.lr_scale": 0.45,
        "private.weight_decay": 0.11,
        "server.lr": 0.025,
        "server.weight_decay": 1.3e-5,
        "privacy.clip": 2.0,
        "eval.every": 20,
        "eval.select": "full_ndcg",
    }
    mechanism_presets = {
        "gaussian": {"tuned": _UNDER_GAUSSIAN_NOISE},
        "privunit": {"tuned": _UNDER_GAUSSIAN_NOISE | {"privacy.epsilon": 32.0}},
        "central-gaussian": {"tuned": _UNDER_GAUSSIAN_NOISE | {"privacy.epsilon_total": 8.0}},
    }

    def parameters(self) -> dict[str, Parameter]:
        return parts.embeddings(self.model, self.config) | parts.low_rank_buffer(self.config)

    def score(self, params: Params) -> Array:
        return parts.buffered_score(self.model, params)

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        # 1. With p frozen and no buffer, take SAM steps of radius `sam.rho_shared` on the copy of Q.
        #    The copy's change is the upload, so nothing that follows shows in it.
        local, upload = parts.train_with_user_frozen(self, self.model, self.shared_optimizers(), params, client)

        # 2. Calibrate. With the copy frozen, take SAM steps of radius `sam.rho_private` on p, A and B.
        local = client.train(local, self.private_optimizers(), self.config["private.epochs"])

        # 3. The upload is clipped to the L1 norm `privacy.clip`, and gets Laplace noise for `privacy.epsilon`.
        # 4. The server takes the mean of the noisy uploads, and one step of `server.optimizer` along it.
        return local, upload
