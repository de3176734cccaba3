"""The optimiser that steps on the clients' aggregate."""

import jax.numpy as jnp
import optax
from jax import Array

from fedjax_rec.errors import InputError

from ..local.optimizers import chosen_optimizer
from .server import Settings, may_be_on

_OPTIONS = {"b1": "server.beta1", "b2": "server.beta2", "eps": "server.epsilon"}
_LAST_SHARE = 0.05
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
    now = rate * _annealed(config) if may_be_on(config.get("server.anneal", 0)) else rate
    return chosen_optimizer(choice, now, config["server.weight_decay"], rate, config["engine.static_loops"], **options)


def _annealed(config: Settings) -> Array:
    """The share of the server's rate that is left in this round."""
    rounds = config["server.anneal"]
    done = jnp.where(rounds > 0, jnp.minimum(config["round"] / jnp.maximum(rounds, 1), 1), 0)
    return _LAST_SHARE + (1 - _LAST_SHARE) * (1 + jnp.cos(jnp.pi * done)) / 2
