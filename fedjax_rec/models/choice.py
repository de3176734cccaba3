"""From the `model.*` keys to a flax module, and the checks on a user's own."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.errors import InputError
from fedjax_rec.models.dot import Dot
from fedjax_rec.models.mlp import MLP, NeuMF

MODEL_KEYS = ("model.lr_scale", "model.layers", "model.mlp_dim")
_KEYS_OF = {"dot": (), "mlp": MODEL_KEYS[:2], "neumf": MODEL_KEYS}
MODELS = tuple(_KEYS_OF)
_ROWS = 3


def keys_of(model: nn.Module | str) -> tuple[str, ...]:
    """Which of `MODEL_KEYS` apply."""
    return _KEYS_OF[model] if isinstance(model, str) else MODEL_KEYS[:1]


def make_model(config: Mapping[str, Any]) -> nn.Module:
    if config["model.name"] == "dot":
        return Dot()
    if not re.fullmatch(r"[1-9][0-9]{0,5}(-[1-9][0-9]{0,5})*", config["model.layers"]):
        raise InputError(f"model.layers must be widths between hyphens, such as 64-32, not {config['model.layers']!r}.")
    layers = tuple(map(int, config["model.layers"].split("-")))
    return MLP(layers) if config["model.name"] == "mlp" else NeuMF(layers, config["model.mlp_dim"])


def vector_length(config: Mapping[str, Any]) -> int:
    """The length of p and of a row of Q."""
    return config["model.dim"] + config.get("model.mlp_dim", 0)


def start_weights(model: nn.Module, length: int, key: Array) -> Any:
    return model.init(key, jnp.zeros(length), jnp.zeros((_ROWS, length)))


@cache
def has_weights(model: nn.Module, length: int) -> bool:
    return bool(jax.eval_shape(lambda: start_weights(model, length, jax.random.key(0))))


def check_model(model: nn.Module, config: Mapping[str, Any]) -> None:
    length, name = vector_length(config), type(model).__name__
    user, items = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((length,), (_ROWS, length)))
    contract = f"A model is called with a user [{length}] and items [rows, {length}], and returns [rows] scores"
    try:
        hash(model)
    except TypeError as error:
        raise InputError(f"{name} must be hashable to be compiled: give its fields tuples, not lists.") from error
    try:
        weights = jax.eval_shape(lambda: start_weights(model, length, jax.random.key(0)))
        scores = jax.eval_shape(model.apply, weights, user, items)
    except Exception as error:
        raise InputError(f"{contract}, but {name} raised {type(error).__name__}: {error}") from error
    if getattr(scores, "shape", None) != (_ROWS,):
        raise InputError(f"{contract}, but for {_ROWS} rows {name} returned {jax.tree.map(jnp.shape, scores)}.")
    for collection in weights.keys() - {"params"}:
        raise InputError(f"{name} has {collection!r} beside its 'params', and only those can be federated.")
