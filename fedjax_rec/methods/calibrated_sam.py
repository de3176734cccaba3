"""The default method: FedRecGEL's SAM and PFedCLR's calibration in one round, under Laplace LDP."""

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
    """PFedCLR's two steps with every part of the engine turned on.

    1. With p frozen, take SAM steps on the copy of Q.
    2. Clip the change to L1 norm C, add Laplace(λ), and upload it.
    3. With the copy frozen, take SAM steps on p and the buffer A, B, scoring with Q + AB.
    4. The server averages the uploads and takes an Adam step. Clients are scored on its table.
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
    mechanism_presets = {
        "gaussian": {"tuned": _UNDER_GAUSSIAN_NOISE},
        "central-gaussian": {"tuned": _UNDER_GAUSSIAN_NOISE | {"privacy.epsilon_total": 8.0}},
    }
