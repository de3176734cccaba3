"""`ials` on ratings: alternating least squares with biases, from summed statistics."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import normal

from fedjax_rec.engine import (
    VECTORS,
    Client,
    Method,
    Outer,
    Parameter,
    Parameters,
    Params,
    Ratings,
    affine,
    budgets,
    conjugate_gradients,
    factored,
    only,
    rating_scale,
)
from fedjax_rec.key import Key

from . import als

_PRESET = {"rounds": 15, "eval.every": 1, "model.dim": 16, "als.l2": 7.0, "als.l2_count": 0.05, "als.steps": 8}


class RatedALS(Method):
    """A rating is μ + p·q + the user's bias + the item's. Each bias is the last number of its vector.

    1. A client solves for p and its bias. With x = (p, 1), it uploads xxᵀ, and x times what is left of the rating
       after μ and its bias, for each item of its history. It also uploads its ratings' sum and their number.
    2. The server solves each item's ridge regression from the sums, and sets μ to the mean rating.
    """

    name = "ials"
    source = "biased ALS on ratings, from summed statistics"
    task = Ratings
    presets = dict.fromkeys(("paper", "tuned"), _PRESET)
    keys = only(("als.l2", "als.l2_count", "als.steps"), als.KEYS) | {
        "als.l2_bias": Key(5.0, "on ratings, the penalty on a bias's square", positive=True)
    }
    takes = (*VECTORS, "server.lr")
    without = als.Solving.without
    space = {"als.l2": (1.0, 100.0, "log"), "als.l2_count": (0.001, 0.3, "log"), "als.l2_bias": (0.5, 50.0, "log")}

    def parameters(self) -> Parameters:
        length = self.config["model.dim"] + 1
        return {
            "Q": Parameter(normal(self.config["model.init_scale"]), (length,), shared=True, rows="all"),
            "mean": Parameter(shared=True, trained=False),
            "p": Parameter(shape=(length,), common=True),
        }

    def messages(self) -> Parameters:
        length = self.config["model.dim"] + 1
        return {
            "A": Parameter(shape=(length * (length + 1) // 2,), rows="all"),
            "b": Parameter(shape=(length,), rows="all"),
            "totals": Parameter(shape=(2,)),
        }

    @affine
    def score(self, params: Params) -> Array:
        middle, unit = rating_scale(self.config)
        return middle + unit * (params["Q"] @ _with_one(params["p"]) + params["p"][-1] + params["mean"])

    def personalise(self, params: Params, client: Client) -> Params:
        own = client.counts
        rows = _with_one(params["Q"])
        targets = own * (self._scaled(client) - params["mean"] - params["Q"][:, -1])
        return {"p": self._solved(params["p"], lambda x: (own * (rows @ x)) @ rows, targets @ rows, own.sum())}

    @factored
    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        own = client.counts
        ratings = self._scaled(client)
        p = self.personalise(params, client)["p"]
        x = _with_one(p)
        upload = {
            "A": Outer(own, als.outer_triangle(x)),
            "b": Outer(own * (ratings - params["mean"] - p[-1]), x),
            "totals": jnp.stack([own @ ratings, own.sum()]),
        }
        return params | {"p": p}, upload

    def server_state(self, shared: Params) -> Any:
        return ()

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        """A cohort's sums stand for everyone's, and move the parameters by the cohort's share of the whole step."""
        clients = self.config["clients"]
        places = als.triangle_places(shared["Q"].shape[1])

        def solved(item: tuple[Array, Array, Array]) -> Array:
            q, triangle, b = item
            return self._solved(q, lambda x: triangle[places] @ x, b, triangle[-1])

        sums = shared["Q"], clients * aggregate["A"], clients * aggregate["b"]
        total, count = aggregate["totals"]
        aims = {
            "Q": jax.lax.map(solved, sums, batch_size=budgets().items_solved),
            "mean": jnp.clip(total / jnp.maximum(count, 1e-30), -2, 2),  # noise must not take it out of the range
        }
        share = self.config["server.lr"] * jnp.maximum(self.config["participation"], 1 / clients)
        return {name: shared[name] + share * (aim - shared[name]) for name, aim in aims.items()}, state

    def _scaled(self, client: Client) -> Array:
        middle, unit = rating_scale(self.config)
        return (client.ratings - middle) / unit

    def _solved(self, start: Array, gram_times: Any, moments: Array, count: Array) -> Array:
        """The ridge regression of a vector with `count` ratings, from the last solution."""
        config = self.config
        factors = config["als.l2"] + config["als.l2_count"] * jnp.maximum(count, 0)
        penalty = jnp.full(len(start), factors).at[-1].set(config["als.l2_bias"])
        residual = moments - gram_times(start) - penalty * start
        bound = jnp.zeros(len(start)).at[-1].set(100 * jnp.maximum(count, 0))  # the bias's curvature is known
        return start + conjugate_gradients(
            gram_times, residual, jnp.eye(len(start)), penalty, bound, config["als.steps"]
        )


def _with_one(vectors: Array) -> Array:
    """With 1 in place of the bias."""
    return vectors.at[..., -1].set(1)
