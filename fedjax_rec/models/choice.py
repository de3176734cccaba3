"""From the `model.*` keys to a flax module, and the checks on a user's own."""

import re
from dataclasses import fields
from functools import cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, Keys, KeyValues

from .dot import Dot
from .mlp import MLP, NeuMF

LAYER_RATE = {"model.lr_scale": Key(1.0, "the learning rate of a model's layers, as a multiple of `client.lr`")}
_TOWER = {"model.layers": Key("32-16", "widths of the hidden layers of `mlp` and `neumf`")}
_BRANCH = {"model.mlp_dim": Key(16, "length of the vectors that `neumf` adds for its MLP branch", least=1)}
# The keys of each model. A user's own module has `LAYER_RATE`.
MODELS: dict[str, Keys] = {"dot": {}, "mlp": LAYER_RATE | _TOWER, "neumf": LAYER_RATE | _TOWER | _BRANCH}
MODEL = Key("dot", "the scorer; `model` for short. In Python, a flax module too", choices=tuple(MODELS))
_ROWS = 3


def make_model(config: KeyValues) -> nn.Module:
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
    return MODEL.check("model.name", model)


def vector_length(config: KeyValues) -> int:
    """The length of p and of a row of Q."""
    return config["model.dim"] + config.get("model.mlp_dim", 0)


def initial_weights(model: nn.Module, length: int, rng: Array) -> Any:
    return model.init(rng, jnp.zeros(length), jnp.zeros((_ROWS, length)))


@cache
def has_weights(model: nn.Module, length: int) -> bool:
    return bool(jax.eval_shape(lambda: initial_weights(model, length, jax.random.key(0))))


def check_model(model: nn.Module, config: KeyValues) -> None:
    length = vector_length(config)
    name = type(model).__name__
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
    if others := weights.keys() - {"params"}:
        raise InputError(f"{name} has {min(others)!r} beside its 'params', and only those can be federated.")
