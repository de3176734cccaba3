"""What `fcf` and `ials` share: iALS's loss, and a client that solves for its vector.

The loss is Σ (1 - p·qᵢ)² over the interactions, α Σ (p·qᵢ)² over all pairs, and (λ + νn)‖x‖² for each vector x
with n interactions. No negative is sampled.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import normal, zeros

from fedjax_rec.engine.interface.client import HALF_LIFE, Client
from fedjax_rec.engine.interface.method import Method, Parameter, Params
from fedjax_rec.engine.local.solvers import conjugate_gradients, spectrum
from fedjax_rec.key import Key

COMMON = {"client.negatives": 0}
_SCORING_STEPS = 10


class ALS(Method):
    """A subclass says what a client uploads, and how the server moves Q."""

    without = (
        *("client.", "sam.", "eval.table", "privacy.damping"),
        *("server.optimizer", "server.weight", "server.beta", "server.epsilon", "server.average"),
    )
    keys = {
        "als.alpha": Key(0.15, "α, the weight of every (user, item) pair's pull towards a score of 0"),
        "als.l2": Key(3.0, "λ, the penalty on every vector's square"),
        "als.l2_count": Key(0.005, "ν, the further penalty for each of a vector's interactions"),
        "als.count_pairs": Key(False, "whether ν also counts α for each pair that a vector is in, as in iALS's paper"),
        "als.steps": Key(3, "steps of conjugate gradients in a solve, which starts from the last solution", least=1),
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
        HALF_LIFE.name: HALF_LIFE,
    }
    space = {"als.alpha": (0.02, 2.0, "log"), "als.l2": (0.3, 100.0, "log"), "als.l2_count": (0.0005, 0.3, "log")}

    def parameters(self) -> dict[str, Parameter]:
        dim = self.config["model.dim"]
        return {
            "Q": Parameter(normal(self.config["model.init_scale"] / dim**0.5), (dim,), shared=True, rows="all"),
            "share": Parameter(zeros, shared=True, rows="all", trained=False),
            "p": Parameter(zeros, (dim,), common=True),
        }

    def broadcast(self, shared: Params) -> Params:
        """With QᵀQ, as its eigenvalues and eigenvectors."""
        values, vectors = spectrum(jnp.matmul(shared["Q"].T, shared["Q"], precision="highest"))
        return shared | {"values": values, "vectors": vectors}

    def score(self, params: Params) -> Array:
        return params["Q"] @ params["p"] + self.config["als.popularity"] * params["share"]

    def solve(self, params: Params, client: Client, weights: Array, steps: int, shrink: Any = 1) -> Array:
        """p = (Σ wqqᵀ + αQᵀQ + ρI)⁻¹ Σ wq, with the sums over the history."""
        Q, p, V = params["Q"], params["p"], params["vectors"]
        diagonal = self.config["als.alpha"] * params["values"] + shrink * self.penalty(weights.sum(), client.items)
        residual = (weights * (1 - Q @ p)) @ Q - V @ (diagonal * (p @ V))
        return p + conjugate_gradients(
            lambda x: (weights * (Q @ x)) @ Q, residual, V, diagonal, params["values"], steps
        )

    def personalise(self, params: Params, client: Client) -> Params:
        shrink, weights = self.config["als.shrink"], client.recency
        p = self.solve(params, client, weights, max(self.config["als.steps"], _SCORING_STEPS), shrink)
        # A larger penalty leaves only the chief directions of Q. The first keeps its size, beside the popularity's.
        first, penalty = self.config["als.alpha"] * params["values"].max(), self.penalty(weights.sum(), client.items)
        return {"p": p * (first + shrink * penalty + 1e-30) / (first + penalty + 1e-30)}

    def measure(self, params: Params, client: Client) -> dict[str, Array]:
        errors = client.counts @ (1 - params["Q"] @ params["p"]) ** 2
        everything = params["values"] @ (params["p"] @ params["vectors"]) ** 2
        return {"loss": (errors + self.config["als.alpha"] * everything) / jnp.maximum(client.counts.sum(), 1)}

    def server_state(self, shared: Params) -> Any:
        return ()

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        """A cohort's sums stand for everyone's, and move Q by the cohort's share of the whole step."""
        clients = self.config["clients"]
        sums = {name: clients * mean for name, mean in aggregate.items()}
        share = jnp.maximum(self.config["participation"], 1 / clients)
        # The shares are a running mean, which evens out both a small cohort and noise.
        noisy = self.config.get("privacy.noise", 0) > 0
        weight = jnp.maximum(jnp.where(noisy, 0, share), 1 / (1 + self.config["round"]))
        known = shared["share"] + weight * (aggregate["n"] - shared["share"])
        Q = shared["Q"] + self.config["server.lr"] * share * self.item_step(shared["Q"], sums, known)
        return {"Q": Q, "share": known}, state

    def item_step(self, Q: Array, sums: Params, shares: Array) -> Array:
        raise NotImplementedError

    def penalty(self, interactions: Array, others: int) -> Array:
        pairs = self.config["als.alpha"] * others if self.config["als.count_pairs"] else 0
        return self.config["als.l2"] + self.config["als.l2_count"] * (jnp.maximum(interactions, 0) + pairs)
