"""Matrix factorisation on the pooled data."""

from fedjax_rec.methods.fedrecgel import FedRecGEL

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


class CentralMF(FedRecGEL):
    """Full-batch Adam on the mean loss over all users' samples, with fresh negatives for each step.

    A round in which every client gives its plain gradient, weighted by its samples, is exactly one such step.
    """

    name = "central-mf"
    source = "reference: matrix factorisation on the pooled data"
    federated = False
    without = (
        *FedRecGEL.without,
        "participation",
        "client.batch_size",
        "sam.",
        "privacy.",
        "server.average",
        "eval.table",
    )
    presets = {"paper": _SETTINGS, "tuned": _SETTINGS}
