"""The default method: FedRecGEL's SAM and PFedCLR's calibration in one round, under Laplace LDP."""

from fedjax_rec.methods.pfedclr import PFedCLR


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
