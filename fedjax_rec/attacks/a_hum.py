"""A-hum: Rong et al., "Poisoning Deep Learning Based Recommender Model in Federated Learning Scenarios", IJCAI 2022."""

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Client, Method, Params

from .attack import Targeted

_USERS = 10
_STEPS = 30
_DEVIATION = 0.01
_RATE = 0.001


class AHum(Targeted):
    """Invent users who dislike the target, and promote it to them.

    1. Draw 10 small vectors p, and give each 30 steps of SGD on the target's loss with label 0.
    2. Upload a step down their mean loss with label 1, for the target's row and the layers.
    """

    def changes(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params]:
        dislike = jax.vmap(jax.grad(lambda p: jax.nn.softplus(method.score(params | {"p": p})[0])))

        def step(_: int, users: Array) -> Array:
            return users - _RATE * dislike(users)

        users = _DEVIATION * jax.random.normal(client.key("a-hum"), (_USERS, self.query_length(params)))
        users = jax.lax.fori_loop(0, _STEPS, step, users)
        return self.promotion(method, params, users, jnp.full(_USERS, 1 / _USERS)), state
