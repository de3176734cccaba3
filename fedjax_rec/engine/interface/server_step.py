"""The server's keys: how clients are weighed, and the optimiser that steps on their aggregate."""

import jax.numpy as jnp
import optax
from jax import Array

from fedjax_rec.engine.arrays.loops import STATIC
from fedjax_rec.engine.local.optimizers import OPTIMIZERS, SERVER_OPTIMIZERS, chosen_optimizer
from fedjax_rec.errors import InputError
from fedjax_rec.key import Settings, declare

OPTIMIZER = declare(
    "server.optimizer",
    "sgd",
    "the optimiser that steps on minus the mean upload. In Python, one of optax's too",
    "uploads",
    choices=(*OPTIMIZERS, *SERVER_OPTIMIZERS),
)
LR = declare("server.lr", 1.0, "the server's learning rate; SGD at 1 is plain averaging", "uploads")
WEIGHT_DECAY = declare("server.weight_decay", 0.0, "this times a shared parameter is added to its gradient", "uploads")
BETA1 = declare("server.beta1", 0.9, "decay of the server's momentum; by default 0.9", "uploads", most=1, optional=True)
BETA2 = declare(
    "server.beta2",
    0.999,
    "decay of the server's second moment; by default 0.999, and 0.99 for `fedadam` and `fedyogi`",
    "uploads",
    most=1,
    optional=True,
)
EPSILON = declare(
    "server.epsilon",
    1e-8,
    "added to the root of the server's second moment; by default 1e-8, and 1e-3 for the `fed` optimisers",
    "uploads",
    positive=True,
    optional=True,
)
WEIGHTS = declare(
    "server.weights",
    "equal",
    "clients weigh alike, or by their histories' lengths",
    "uploads",
    choices=("equal", "size"),
)
_OPTIONS = {"b1": BETA1, "b2": BETA2, "eps": EPSILON}
_TAKES = {"sgd": (), "momentum": ("b1",), "rmsprop": ("b2", "eps"), "fedadagrad": ("b1", "eps")}


def weight(config: Settings, history: Array, real: Array) -> Array:
    """A client's weight in the mean, from the length of its history. Padding has none."""
    return jnp.where(real, history if WEIGHTS(config) == "size" else 1, 0.0)


def server_optimizer(config: Settings) -> optax.GradientTransformation:
    if OPTIMIZER.name not in config:
        return optax.identity()
    choice, options = OPTIMIZER(config), {option: key(config) for option, key in _OPTIONS.items() if key.name in config}
    if unused := options.keys() - set(_TAKES.get(choice, _OPTIONS) if isinstance(choice, str) else ()):
        name = choice if isinstance(choice, str) else "an optimiser of your own"
        raise InputError(f"{_OPTIONS[min(unused)].name} does not apply to {name}.")
    return chosen_optimizer(choice, LR(config), WEIGHT_DECAY(config), LR(config), STATIC(config), **options)
