"""The optimiser that steps on the clients' aggregate."""

import optax

from fedjax_rec.errors import InputError

from ..local.optimizers import chosen_optimizer
from .server import Settings

_OPTIONS = {"b1": "server.beta1", "b2": "server.beta2", "eps": "server.epsilon"}
_TAKES = {"sgd": (), "momentum": ("b1",), "rmsprop": ("b2", "eps"), "fedadagrad": ("b1", "eps")}


def server_optimizer(config: Settings) -> optax.GradientTransformation:
    choice = config["server.optimizer"]
    named = isinstance(choice, str)
    options = {option: config[key] for option, key in _OPTIONS.items() if key in config}
    if unused := options.keys() - set(_TAKES.get(choice, _OPTIONS) if named else ()):
        raise InputError(
            f"{_OPTIONS[min(unused)]} does not apply to {choice if named else 'an optimiser of your own'}."
        )
    rate = config["server.lr"]
    return chosen_optimizer(choice, rate, config["server.weight_decay"], rate, config["engine.static_loops"], **options)
