"""From the `model.*` keys to a flax module, and the checks on a user's own."""

import re
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.errors import InputError
from fedjax_rec.key import declare
from fedjax_rec.models.dot import Dot
from fedjax_rec.models.mlp import MLP, NeuMF

MODEL_KEYS = ("model.lr_scale", "model.layers", "model.mlp_dim")
_KEYS_OF = {"dot": (), "mlp": MODEL_KEYS[:2], "neumf": MODEL_KEYS}
MODEL = declare(
    "model.name",
    "dot",
    "the scorer; `model` for short. In Python, a flax module too",
    "preset",
    choices=tuple(_KEYS_OF),
)
DIM = declare("model.dim", 32, "length of the user and item vectors", least=1)
INIT_SCALE = declare("model.init_scale", 0.1, "standard deviation of the user and item vectors' initial values")
LAYERS = declare("model.layers", "32-16", "widths of the hidden layers of `mlp` and `neumf`", "preset")
MLP_DIM = declare("model.mlp_dim", 16, "length of the vectors that `neumf` adds for its MLP branch", "preset", least=1)
LR_SCALE = declare(
    "model.lr_scale", 1.0, "the learning rate of a model's layers, as a multiple of `client.lr`", "preset"
)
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


def label(model: nn.Module | str) -> str:
    """What stands for a model in a configuration. A module shows the fields that differ from its defaults."""
    if isinstance(model, str):
        return model
    own = {f.name: getattr(model, f.name) for f in fields(model) if f.name not in ("parent", "name")}
    changed = [f"{f.name}={own[f.name]!r}" for f in fields(model) if f.name in own and own[f.name] != f.default]
    arguments = re.sub(r" at 0x\w+|\s*\n\s*", "", f"({', '.join(changed)})") if changed else ""
    return f"<flax module {type(model).__name__}{arguments}>"


def chosen_model(model: Any) -> nn.Module | str:
    """A checked value of `model.name`."""
    if isinstance(model, nn.Module):
        return model
    if str(model).startswith("<flax module"):
        raise InputError(f"This configuration was made with {model}. Pass the module again, as model=.")
    if isinstance(model, type):
        raise InputError(f"model takes an instance of a flax module, not the class: write {model.__name__}().")
    return MODEL.check(MODEL.name, model)


def vector_length(config: Mapping[str, Any]) -> int:
    """The length of p and of a row of Q."""
    return config["model.dim"] + config.get("model.mlp_dim", 0)


def initial_weights(model: nn.Module, length: int, key: Array) -> Any:
    return model.init(key, jnp.zeros(length), jnp.zeros((_ROWS, length)))


@cache
def has_weights(model: nn.Module, length: int) -> bool:
    return bool(jax.eval_shape(lambda: initial_weights(model, length, jax.random.key(0))))


def check_model(model: nn.Module, config: Mapping[str, Any]) -> None:
    length, name = vector_length(config), type(model).__name__
    user, items = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((length,), (_ROWS, length)))
    contract = f"A model is called with a user [{length}] and items [rows, {length}], and returns [rows] scores"
    try:
        hash(model)
    except TypeError as error:
        raise InputError(f"{name} must be hashable to be compiled: give its fields tuples, not lists.") from error
    try:
        weights = jax.eval_shape(lambda: initial_weights(model, length, jax.random.key(0)))
        scores = jax.eval_shape(model.apply, weights, user, items)
    except Exception as error:
        raise InputError(f"{contract}, but {name} raised {type(error).__name__}: {error}") from error
    if getattr(scores, "shape", None) != (_ROWS,):
        raise InputError(f"{contract}, but for {_ROWS} rows {name} returned {jax.tree.map(jnp.shape, scores)}.")
    for collection in weights.keys() - {"params"}:
        raise InputError(f"{name} has {collection!r} beside its 'params', and only those can be federated.")
