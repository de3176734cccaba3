"""What `fcf` and `ials` share: iALS's loss, and a client that solves for its vector.

The loss is Σ (1 - p·qᵢ)² over the interactions, α Σ (p·qᵢ)² over all pairs, and (λ + νn)‖x‖² for each vector x
with n interactions. No negative is sampled. A function that is named like a hook of `Method` serves as that hook.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import normal, zeros

from fedjax_rec.engine import (
    RECENCY,
    VECTORS,
    Client,
    Method,
    Parameter,
    Parameters,
    Params,
    affine,
    conjugate_gradients,
    spectrum,
)
from fedjax_rec.key import Key

TAKES = (*VECTORS, *RECENCY, "server.lr")
KEYS = {
    "als.alpha": Key(0.15, "α, the weight of every (user, item) pair's pull towards a score of 0"),
    "als.l2": Key(3.0, "λ, the penalty on every vector's square"),
    "als.l2_count": Key(0.005, "ν, the further penalty for each of a vector's interactions"),
    "als.count_pairs": Key(False, "whether ν also counts α for each pair that a vector is in, as in iALS's paper"),
    "als.steps": Key(3, "steps of conjugate gradients in a solve, which starts from the last solution", least=1),
    "als.cohort": Key(0.0, "a cohort of so many clients takes the server's whole step; 0 asks for all of them"),
    "als.shrink": Key(
        1.0,
        "the p that a client is scored with has this multiple of the penalty; `auto` chooses on validation",
        positive=True,
        auto=(3.0, 10.0, 30.0, 100.0),
    ),
    "als.popularity": Key(
        0.0,
        "this times an item's share of the histories is added to its score; `auto` chooses on validation",
        auto=(0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0),
    ),
}
SPACE = {"als.alpha": (0.02, 2.0, "log"), "als.l2": (0.3, 100.0, "log"), "als.l2_count": (0.0005, 0.3, "log")}

_SCORING_STEPS = 10


def parameters(method: Method) -> Parameters:
    dim = method.config["model.dim"]
    return {
        "Q": Parameter(normal(method.config["model.init_scale"] / dim**0.5), (dim,), shared=True, rows="all"),
        "share": Parameter(zeros, shared=True, rows="all", trained=False),
        "p": Parameter(zeros, (dim,), common=True),
    }


def broadcast(method: Method, shared: Params) -> Params:
    """With QᵀQ, as its eigenvalues and eigenvectors."""
    values, vectors = spectrum(jnp.matmul(shared["Q"].T, shared["Q"]))
    return shared | {"values": values, "vectors": vectors}


@affine
def score(method: Method, params: Params) -> Array:
    return params["Q"] @ params["p"] + method.config["als.popularity"] * params["share"]


def solve(method: Method, params: Params, client: Client, weights: Array, steps: int, shrink: Any = 1) -> Array:
    """p = (Σ wqqᵀ + αQᵀQ + ρI)⁻¹ Σ wq, with the sums over the history."""
    Q = params["Q"]
    p = params["p"]
    V = params["vectors"]
    diagonal = method.config["als.alpha"] * params["values"] + shrink * penalty(method, weights.sum(), client.items)
    residual = (weights * (1 - Q @ p)) @ Q - V @ (diagonal * (p @ V))
    return p + conjugate_gradients(lambda x: (weights * (Q @ x)) @ Q, residual, V, diagonal, params["values"], steps)


def personalise(method: Method, params: Params, client: Client) -> Params:
    shrink = method.config["als.shrink"]
    weights = client.recency
    p = solve(method, params, client, weights, max(method.config["als.steps"], _SCORING_STEPS), shrink)
    # A larger penalty leaves only the chief directions of Q. The first keeps its size, beside the popularity's.
    first = method.config["als.alpha"] * params["values"].max()
    own = penalty(method, weights.sum(), client.items)
    return {"p": p * (first + shrink * own + 1e-30) / (first + own + 1e-30)}


def reported_loss(method: Method, params: Params, client: Client) -> Array:
    errors = client.counts @ (1 - params["Q"] @ params["p"]) ** 2
    everything = params["values"] @ (params["p"] @ params["vectors"]) ** 2
    return (errors + method.config["als.alpha"] * everything) / jnp.maximum(client.counts.sum(), 1)


def server_state(method: Method, shared: Params) -> Any:
    return ()


def server_step(method: Method, shared: Params, aggregate: Params, item_step: Callable[..., Array]) -> Params:
    """A cohort's sums stand for everyone's, and move Q by the cohort's share of the whole step."""
    clients = method.config["clients"]
    sums = {name: clients * mean for name, mean in aggregate.items()}
    enough = jnp.where(method.config["als.cohort"] > 0, jnp.minimum(method.config["als.cohort"], clients), clients)
    share = jnp.clip(method.config["participation"] * (clients / enough), 1 / clients, 1)
    # The shares are a running mean, which evens out both a small cohort and noise.
    noisy = method.config.get("privacy.noise", 0) > 0
    weight = jnp.maximum(jnp.where(noisy, 0, share), 1 / (1 + method.config["round"]))
    known = shared["share"] + weight * (aggregate["n"] - shared["share"])
    Q = shared["Q"] + method.config["server.lr"] * share * item_step(shared["Q"], sums, known)
    return {"Q": Q, "share": known}


def penalty(method: Method, interactions: Array, others: int) -> Array:
    pairs = method.config["als.alpha"] * others if method.config["als.count_pairs"] else 0
    return method.config["als.l2"] + method.config["als.l2_count"] * (jnp.maximum(interactions, 0) + pairs)


def triangle_places(length: int) -> np.ndarray:
    """`[length, length]`: where each entry of a symmetric matrix is in the list of its upper triangle."""
    places = np.zeros((length, length), np.int32)
    places[np.triu_indices(length)] = np.arange(length * (length + 1) // 2)
    return np.maximum(places, places.T)
