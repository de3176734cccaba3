"""The centralised reference that reads features alone."""

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Client, History, Method, Parameter, Parameters, Params, Task

from .feature_rows import number_weights


class _Profile(Task):
    """The history gives the query, and nothing is sampled."""

    encodes = True


class Content(Method):
    """An item's score is the cosine of its tf-idf vector with the sum of the history's, each of length 1.

    A listed feature weighs log(n/m) + 1, if m of the n items that are trained on have it.
    """

    name = "content"
    source = "reference: the cosine of an item's tf-idf features with the history's"
    uploads = False
    federated = False
    takes = ()
    task = _Profile
    presets = {"paper": {"rounds": 1}, "tuned": {"rounds": 1}}

    def parameters(self) -> Parameters:
        return {
            "items": Parameter(given="item_features"),
            "new": Parameter(given="new_items"),
            "weights": Parameter(shape=(self.config["item_features"],), shared=True, derived=True, trained=False),
            "scale": Parameter(shared=True, rows="all", derived=True, trained=False),
        }

    def messages(self) -> Parameters:
        return {}

    def broadcast(self, shared: Params) -> Params:
        items = shared["items"]
        known = 1.0 * ~shared["new"]
        holders = items.map(lambda x: 1.0 * (x != 0)).summed(known)
        weights = number_weights(items) * (jnp.log(known.sum() / jnp.maximum(holders, 1)) + 1)
        return {"weights": weights, "scale": _over_root(items.map(jnp.square) @ weights**2)}

    def encode(self, params: Params, history: History, key: Array | None) -> Array:
        profile = history.rows["items"].summed(history.rows["scale"]) * params["weights"]
        return profile * _over_root(profile @ profile)

    def score(self, params: Params) -> Array:
        return params["scale"] * (params["items"] @ (params["weights"] * params["p"]))

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        return params, {}

    def reported_loss(self, params: Params, client: Client) -> Array:
        return client.mean(1 - client.scores(params))


def _over_root(squares: Array) -> Array:
    """0 for an item, or a history, with no features."""
    return jnp.where(squares > 0, 1 / jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)
