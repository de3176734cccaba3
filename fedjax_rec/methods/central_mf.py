"""Matrix factorisation on the pooled data."""

from fedjax_rec.engine import OPTIMIZER, SERVER_STEP, VECTORS

from .factorisation import embeddings_with_moments, gradient_round
from .fedmf import FedMF
from .fedrecgel import FedRecGEL

_SETTINGS = {
    "model.name": "dot",
    "model.dim": 32,
    "client.optimizer": "adam",
    "client.lr": 0.1,
    "private.weight_decay": 0.02,
    "server.optimizer": "adam",
    "server.lr": 0.1,
    "server.weight_decay": 1e-5,
    "server.weights": "size",
}


class CentralMF(FedMF):
    """Full-batch Adam on the mean loss over all users' samples, with fresh negatives for each step.

    A round in which every client gives its plain gradient, weighted by its samples, is exactly one such step.
    """

    name = "central-mf"
    source = "reference: matrix factorisation on the pooled data"
    tiled = True
    federated = False
    takes = (*VECTORS, *OPTIMIZER, "client.lr", *SERVER_STEP, "server.weights")
    without = FedRecGEL.without
    presets = {"paper": _SETTINGS, "tuned": _SETTINGS}
    parameters = embeddings_with_moments
    update = gradient_round
