"""What `fcf` and `ials` share: iALS's loss, and a client that solves for its vector.

The loss is Σ (1 - p·qᵢ)² over the interactions, α Σ (p·qᵢ)² over all pairs, and (λ + νn)‖x‖² for each vector x
with n interactions. No negative is sampled.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import normal
from optax import tree

from fedjax_rec.engine import (
    RECENCY,
    VECTORS,
    Client,
    Method,
    Parameter,
    Parameters,
    Params,
    Task,
    affine,
    conjugate_gradients,
    spectrum,
)
from fedjax_rec.key import Key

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
_SCORING_STEPS = 10


class Solving(Method):
    """A method whose clients solve for p. A subclass writes `messages`, `update` and `item_step`."""

    keys = KEYS
    takes = (*VECTORS, *RECENCY, "server.lr")
    without = ("privacy.damping",)  # it acts on changes to a table, and these uploads are none
    task = Task
    space = {"als.alpha": (0.02, 2.0, "log"), "als.l2": (0.3, 100.0, "log"), "als.l2_count": (0.0005, 0.3, "log")}

    def parameters(self) -> Parameters:
        dim = self.config["model.dim"]
        return {
            "Q": Parameter(normal(self.config["model.init_scale"] / dim**0.5), (dim,), shared=True, rows="all"),
            "share": Parameter(shared=True, rows="all", trained=False),
            "p": Parameter(shape=(dim,), common=True),
        }

    @affine
    def score(self, params: Params) -> Array:
        return params["Q"] @ params["p"] + self.config["als.popularity"] * params["share"]

    def broadcast(self, shared: Params) -> Params:
        # With QᵀQ, as its eigenvalues and eigenvectors.
        values, vectors = spectrum(shared["Q"].T @ shared["Q"])
        return shared | {"values": values, "vectors": vectors}

    def personalise(self, params: Params, client: Client) -> Params:
        shrink = self.config["als.shrink"]
        weights = client.recency
        p = self._solve(params, client, weights, max(self.config["als.steps"], _SCORING_STEPS), shrink)
        # A larger penalty leaves only the chief directions of Q. The first keeps its size, beside the popularity's.
        first = self.config["als.alpha"] * params["values"].max()
        own = self._penalty(client.total(weights.sum()), client.items)
        return {"p": p * (first + shrink * own + 1e-30) / (first + own + 1e-30)}

    def reported_loss(self, params: Params, client: Client) -> Array:
        errors = client.total(client.counts @ (1 - params["Q"] @ params["p"]) ** 2)
        everything = params["values"] @ (params["p"] @ params["vectors"]) ** 2
        return (errors + self.config["als.alpha"] * everything) / jnp.maximum(client.data.size, 1)

    def server_state(self, shared: Params) -> Any:
        return ()

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        # A cohort's sums stand for everyone's, and move Q by the cohort's share of the whole step.
        config = self.config
        clients = config["clients"]
        enough = jnp.where(config["als.cohort"] > 0, jnp.minimum(config["als.cohort"], clients), clients)
        share = jnp.clip(config["participation"] * (clients / enough), 1 / clients, 1)
        # The shares are a running mean, which evens out both a small cohort and noise.
        noisy = config.get("privacy.noise", 0) > 0
        weight = jnp.maximum(jnp.where(noisy, 0, share), 1 / (1 + config["round"]))
        known = shared["share"] + weight * (aggregate["n"] - shared["share"])
        step = self.item_step(shared["Q"], tree.scale(clients, aggregate), known)
        return {"Q": shared["Q"] + config["server.lr"] * share * step, "share": known}, state

    def item_step(self, Q: Array, sums: Params, shares: Array) -> Array:
        raise NotImplementedError

    def _solve(self, params: Params, client: Client, weights: Array, steps: int, shrink: Any = 1) -> Array:
        """p = (Σ wqqᵀ + αQᵀQ + ρI)⁻¹ Σ wq, with the sums over the history."""
        Q = params["Q"]
        p = params["p"]
        V = params["vectors"]
        penalty = self._penalty(client.total(weights.sum()), client.items)
        diagonal = self.config["als.alpha"] * params["values"] + shrink * penalty

        def summed(numbers: Array) -> Array:
            return client.total((weights * numbers) @ Q)

        residual = summed(1 - Q @ p) - V @ (diagonal * (p @ V))
        return p + conjugate_gradients(lambda x: summed(Q @ x), residual, V, diagonal, params["values"], steps)

    def _penalty(self, interactions: Array, others: int) -> Array:
        pairs = self.config["als.alpha"] * others if self.config["als.count_pairs"] else 0
        return self.config["als.l2"] + self.config["als.l2_count"] * (jnp.maximum(interactions, 0) + pairs)


def outer_triangle(x: Array) -> Array:
    """The upper triangle of xxᵀ, as a list."""
    rows, columns = np.triu_indices(len(x))
    return x[rows] * x[columns]


def triangle_places(length: int) -> np.ndarray:
    """`[length, length]`: where each entry of a symmetric matrix is in the list of its upper triangle."""
    places = np.zeros((length, length), np.int32)
    places[np.triu_indices(length)] = np.arange(length * (length + 1) // 2)
    return np.maximum(places, places.T)
