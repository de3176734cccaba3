"""What the preset `tuned` becomes on silos: a silo takes an epoch of Adam on minibatches, and the server averages."""

from fedjax_rec.key import FromData, Sizes

_FEW_STEPS = 12  # in an epoch, as with 20 silos on ML-100K
_MANY_SILOS = 16


def _batch(sizes: Sizes) -> float:
    """A step moves the whole table, so the batch grows with the table."""
    return max(256, sizes.items // 4)


def adam_rate(rate: float) -> FromData:
    """It falls as an epoch gets more steps."""

    def rule(sizes: Sizes) -> float:
        steps = sizes.clients * sizes.histories.mean() / sizes.silos / _batch(sizes)
        return rate * min(1, _FEW_STEPS / steps) ** 0.5

    return FromData(rate, rule)


def by_silos(alone: float, many: float) -> FromData:
    """A value for one silo, whose round is plain central training, and one for many, whose changes partly cancel."""
    return FromData(many, lambda sizes: alone + (many - alone) * min(1, (sizes.silos - 1) / (_MANY_SILOS - 1)) ** 0.5)


ON_SILOS = {
    "rounds": 60,
    "eval.every": 2,
    "client.optimizer": "adam",
    "client.lr": adam_rate(0.05),
    "client.epochs": 1,
    "client.negatives": 8,
    "client.batch_size": FromData(256, _batch),
    "model.lr_scale": 1.0,
    "private.lr_scale": 1.0,
    "private.weight_decay": 0.01,
    "private.epochs": 1,
    "server.optimizer": "sgd",
    "server.lr": by_silos(1, 2),
    "server.weight_decay": by_silos(0, 0.02),
}
