"""The plain functions that methods are made of. Each takes the fastest path that the model allows.

Q is the item table, p the user's vector, W the model's layers, and AB a private low-rank buffer beside Q.
A `prior`, if a method has one, is a number for each item that is added to its score.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.nn.initializers import normal, zeros
from optax import tree

from fedjax_rec.engine import (
    Client,
    Linear,
    Method,
    Outer,
    Parameter,
    Parameters,
    Params,
    Settings,
    factored,
    only,
    own_members,
    stepped_names,
)
from fedjax_rec.engine.arrays import Shifted
from fedjax_rec.engine.interface import AFFINE
from fedjax_rec.engine.local.descent import Optimizers
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, Scaled
from fedjax_rec.models import buffer_ratio, calibrated_score
from fedjax_rec.models.choice import has_weights, initial_weights, vector_length
from fedjax_rec.models.dot import is_dot

KEYS = {
    "private.lr_scale": Key(1.0, "the user vector's learning rate, as a multiple of `client.lr`"),
    "private.weight_decay": Key(0.0, "this times the user vector is added to its gradient"),
    "private.epochs": Key(1, "passes of the personalising step"),
    "buffer.rank": Key(2, "rank of the buffer AB; 0 is no buffer"),
    "buffer.rows": Key("history", "the items that have a row of A", choices=("history", "all")),
    "buffer.lr": Key(0.01, "learning rate of A and B"),
}
BUFFER = ("buffer.rank", "buffer.rows", "buffer.lr")


def on_silos(changes: Params) -> dict[str, Params]:
    """A method's `silo_presets`, from the keys in which it differs from the others."""
    return {"tuned": Method.silo_presets["tuned"] | changes}


def server_sgd(rate: float, weight_decay: float) -> dict[str, float]:
    """A preset's keys for plain SGD on the server. On small data the rate falls, and the decay of a step stays."""
    return {"server.lr": Scaled(rate), "server.weight_decay": Scaled(weight_decay, against="server.lr")}


def embeddings(model: nn.Module, config: Settings) -> Parameters:
    """A shared Q, a private p, and a shared W if the model has layers."""
    init = normal(config["model.init_scale"])
    length = vector_length(config)
    declared = {"Q": Parameter(init, (length,), shared=True, rows="all"), "p": Parameter(init, (length,))}
    if has_weights(model, length):
        declared["W"] = Parameter(lambda rng, _: initial_weights(model, length, rng), shared=True)
    return declared


def low_rank_buffer(config: Settings) -> Parameters:
    """A and B, whose product starts at 0."""
    rank = config["buffer.rank"]
    length = vector_length(config)
    if rank > config["model.dim"]:
        raise InputError(f"buffer.rank={rank} is above model.dim={config['model.dim']}.")
    buffer = {"A": Parameter(zeros, (rank,), rows=config["buffer.rows"]), "B": Parameter(normal(1.0), (rank, length))}
    return buffer if rank else {}


def linear_layer(dim: int) -> Parameter:
    """A private layer's weights, with its bias last. Every client has the same at first, drawn as in PyTorch."""
    return Parameter(lambda rng, shape: jax.random.uniform(rng, shape, minval=-1) / dim**0.5, (dim + 1,), common=True)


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


@factored
def buffer_measures(method: Method, params: Params, client: Client) -> Params:
    if "A" not in params:
        return {}
    rows = client.positive[: client.history_rows]
    return {"buffer_ratio": buffer_ratio(params["Q"], params["A"], params["B"], rows, client.total)}


def shared_part(method: Method, params: Params) -> Params:
    """Those of `params` that clients train and upload."""
    return only(stepped_names(method), params)


def change(method: Method, before: Params, after: Params) -> Params:
    return tree.sub(shared_part(method, after), shared_part(method, before))


def train_with_user_frozen(
    method: Method, optimizers: Optimizers, params: Params, client: Client
) -> tuple[Params, Params]:
    """Train the copy of the shared parameters, with no buffer in the score. Gives the copy, and its change."""
    model = method.config.model

    def score(x: Params) -> Array:
        # Our own scores need not add a buffer of zeros, unless a further shared parameter is trained.
        plain = type(method).score in AFFINE and optimizers.keys() <= {"Q", "W"}
        return plain_score(model, x) if plain else method.score(x | tree.zeros_like(only(method.buffer, x)))

    own_steps = own_members(method) & {"shared_optimizers", "shared_rates", "optimizer"}
    one_user = params["p"].ndim == 1
    only_a_table = _has_our_dot_score(method) and len(optimizers) == 1 and one_user and not own_steps
    if only_a_table:
        optimizers = {"Q": method.optimizer_along(method.config["client.lr"], params["p"])}
    if not (only_a_table and isinstance(optimizers["Q"], Linear)):
        local = client.train(params, optimizers, score=score)
        return local, change(method, params, local)

    # While p is frozen, every row's gradient is a multiple of u = p/‖p‖, under SAM too. So the table's change is cuᵀ,
    # which adds cᵢ‖p‖ to a score, and the client trains the `[rows]` numbers c alone.
    square = params["p"] @ params["p"]
    length = jnp.sqrt(jnp.where(square > 0, square, 1))
    slope = length * (square > 0)
    scores = score(params)
    c = client.train({"Q": jnp.zeros_like(scores)}, optimizers, score=lambda x: scores + x["Q"] * slope)["Q"]
    step = Outer(c, params["p"] / length)
    return params | {"Q": Shifted(params["Q"], step)}, {"Q": step}


def calibrate(method: Any, params: Params, client: Client) -> Params:
    """Train p and the buffer, with the copy of Q frozen."""
    optimizers = method.private_optimizers()
    epochs = method.config["private.epochs"]
    if not ("A" in params and method.config["buffer.rows"] == "history" and _has_our_dot_score(method)):
        return client.train(params, optimizers, epochs)
    # Past the history A is 0, so those rows need no steps.
    local = client.train(params | {"A": params["A"][: client.history_rows]}, optimizers, epochs)
    return local | {"A": jnp.pad(local["A"], [(0, len(client.ids) - len(local["A"])), (0, 0)])}


def _has_our_dot_score(method: Method) -> bool:
    return type(method).score in AFFINE and is_dot(method.config.model)


def gradient_round(method: Any, params: Params, client: Client) -> tuple[Params, Params]:
    """One step on p, with the optimiser's state in `moments`. The upload is minus the shared gradient."""
    gradient = client.gradient(params, [*shared_part(method, params), "p"])
    step, moments = method.user_optimizer().update(gradient["p"], params["moments"], params["p"])
    local = params | {"p": optax.apply_updates(params["p"], step), "moments": moments}
    return local, tree.scale(-1, shared_part(method, gradient))


def embeddings_with_moments(method: Any) -> Parameters:
    """With the state of p's optimiser, which lasts from round to round."""
    declared = embeddings(method.model, method.config)
    moments = Parameter(
        lambda _, shape: method.user_optimizer().init(jnp.zeros(shape)), declared["p"].shape, trained=False
    )
    return declared | {"moments": moments}
