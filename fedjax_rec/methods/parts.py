"""Steps that methods share, each on the fastest path that the model allows."""

from collections.abc import Callable

from jax import Array

from fedjax_rec.engine.interface.client import Client, Score
from fedjax_rec.engine.interface.method import Params
from fedjax_rec.engine.local.optimizers import Linear
from fedjax_rec.methods.fedmf import FedMF, change
from fedjax_rec.models.dot import change_of_items, is_dot


def train_with_user_frozen(method: FedMF, params: Params, client: Client, score: Score) -> tuple[Params, Params]:
    """Train the copy of the shared parameters under the model's own `score`. Gives the copy, and its change."""
    optimizers = method.shared_optimizers()
    if is_dot(method.model):
        optimizers["Q"] = method.optimizer_along(method.config["client.lr"], params["p"])
    if not (is_dot(method.model) and isinstance(optimizers["Q"], Linear) and len(optimizers) == 1):
        local = client.train(params, optimizers, score=score)
        return local, change(params, local)

    def descend(start: Array, score_of: Callable[[Array], Array]) -> Array:
        return client.train({"Q": start}, optimizers, score=lambda x: score_of(x["Q"]))["Q"]

    step = client.outer(*change_of_items(params["p"], score(params), descend))
    return params | {"Q": params["Q"] + step}, {"Q": step}
