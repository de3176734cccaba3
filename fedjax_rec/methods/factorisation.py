"""The plain functions that methods are made of. Each takes the fastest path that the model allows.

Q is the item table, p the user's vector, W the model's layers, and AB a private low-rank buffer beside Q.
A `prior`, if a method has one, is a number for each item that is added to its score.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import optax
from jax import Array
from jax.nn.initializers import normal, zeros

from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import LR, Method, Parameter, Params
from fedjax_rec.engine.local.optimizers import Linear
from fedjax_rec.errors import InputError
from fedjax_rec.key import Scaled, Settings, declare
from fedjax_rec.models import Dot, buffer_ratio, calibrated_score
from fedjax_rec.models.choice import DIM, INIT_SCALE, has_weights, initial_weights, vector_length
from fedjax_rec.models.dot import change_of_items, is_dot

Optimizers = dict[str, optax.GradientTransformation]
USER_LR_SCALE = declare(
    "private.lr_scale", 1.0, "the user vector's learning rate, as a multiple of `client.lr`", "preset"
)
USER_DECAY = declare("private.weight_decay", 0.0, "this times the user vector is added to its gradient", "preset")
PRIVATE_EPOCHS = declare("private.epochs", 1, "passes of the personalising step", "preset")
RANK = declare("buffer.rank", 2, "rank of the buffer AB; 0 is no buffer", "preset")
BUFFER_ROWS = declare("buffer.rows", "history", "the items that have a row of A", "preset", choices=("history", "all"))
BUFFER_LR = declare("buffer.lr", 0.01, "learning rate of A and B", "preset")


def server_sgd(rate: float, weight_decay: float) -> dict[str, float]:
    """A preset's keys for plain SGD on the server. On small data the rate falls, and the decay of a step stays."""
    return {"server.lr": Scaled(rate), "server.weight_decay": Scaled(weight_decay, against="server.lr")}


def model_of(config: Settings) -> nn.Module:
    return config.get("model", Dot())


def embeddings(model: nn.Module, config: Settings) -> dict[str, Parameter]:
    """A shared Q, a private p, and a shared W if the model has layers."""
    init, length = normal(INIT_SCALE(config)), vector_length(config)
    declared = {"Q": Parameter(init, (length,), shared=True, rows="all"), "p": Parameter(init, (length,))}
    if has_weights(model, length):
        declared["W"] = Parameter(lambda key, _: initial_weights(model, length, key), shared=True)
    return declared


def low_rank_buffer(config: Settings) -> dict[str, Parameter]:
    """A and B, whose product starts at 0."""
    rank, length = RANK(config), vector_length(config)
    if rank > DIM(config):
        raise InputError(f"buffer.rank={rank} is above model.dim={DIM(config)}.")
    buffer = {"A": Parameter(zeros, (rank,), rows=BUFFER_ROWS(config)), "B": Parameter(normal(1.0), (rank, length))}
    return buffer if rank else {}


def linear_layer(dim: int) -> Parameter:
    """A private layer's weights, with its bias last. Every client has the same at first, drawn as in PyTorch."""
    return Parameter(lambda key, shape: jax.random.uniform(key, shape, minval=-1) / dim**0.5, (dim + 1,), common=True)


def plain_score(model: nn.Module, params: Params) -> Array:
    return _with_prior(model.apply(params.get("W", {}), params["p"], params["Q"]), params)


def _with_prior(scores: Any, params: Params) -> Array:
    return scores + params["prior"] if "prior" in params else scores


def buffered_score(model: nn.Module, params: Params) -> Array:
    """The score with Q + AB for Q."""
    if "A" not in params:
        return plain_score(model, params)
    if is_dot(model):
        return _with_prior(calibrated_score(params["p"], params["Q"], params["A"], params["B"]), params)
    return plain_score(model, params | {"Q": params["Q"] + params["A"] @ params["B"]})


def buffer_measures(params: Params, client: Client) -> dict[str, Array]:
    if "A" not in params:
        return {}
    return {"buffer_ratio": buffer_ratio(params["Q"], params["A"], params["B"], client.positive[: client.history_rows])}


def shared_part(params: Params) -> Params:
    return {name: params[name] for name in ("Q", "W") if name in params}


def change(before: Params, after: Params) -> Params:
    return optax.tree.sub(shared_part(after), shared_part(before))


def train_with_user_frozen(
    method: Method, model: nn.Module, optimizers: Optimizers, params: Params, client: Client
) -> tuple[Params, Params]:
    """Train the copy of the shared parameters, with no buffer in the score. Gives the copy, and its change."""
    score = partial(plain_score, model)
    if is_dot(model):
        optimizers = optimizers | {"Q": method.optimizer_along(LR(method.config), params["p"])}
    if not (is_dot(model) and isinstance(optimizers["Q"], Linear) and len(optimizers) == 1):
        local = client.train(params, optimizers, score=score)
        return local, change(params, local)

    def descend(start: Array, score_of: Callable[[Array], Array]) -> Array:
        return client.train({"Q": start}, optimizers, score=lambda x: score_of(x["Q"]))["Q"]

    step = client.outer(*change_of_items(params["p"], score(params), descend))
    return params | {"Q": params["Q"] + step}, {"Q": step}
