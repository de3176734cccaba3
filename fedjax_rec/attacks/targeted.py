"""What the attacks that promote one item share."""

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from fedjax_rec.engine import Client, Method, Parameters, Params, only, stepped_names
from fedjax_rec.errors import InputError

from .attack import Attack


class Targeted(Attack):
    """An attack on the item `attack.target`, whose row is the first of its `width` rows. A subclass writes
    `changes`.

    Examples:
        >>> class Copy(fr.attacks.Targeted):
        ...     def changes(self, method, params, state, client):
        ...         return {"Q": self.server.shared["Q"][:1] - params["Q"]}, state
        >>> fr.run("fedmf", data, {"attack.name": Copy}, rounds=2).test["er@10"]
    """

    width = 1
    keeps_guarantee = True

    def parameters(self, messages: Parameters) -> Parameters:
        if "Q" not in messages:
            raise InputError(f"{self.name} forges changes to the item table Q, which this method does not upload.")
        return {}

    def changes(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params]:
        """The changes to some of the shared parameters that it uploads, before `attack.scale`; and its new state."""
        raise NotImplementedError

    def forge(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params, Params]:
        changes, state = self.changes(method, params, state, client)
        nothing = {
            name: jnp.zeros((len(client.ids), *x.shape[1:])) if name in self.server.tables else tree.zeros_like(x)
            for name, x in self.server.messages.items()
        }
        return params, nothing | jax.tree.map(lambda x: self.config["attack.scale"] * x, changes), state

    def query_length(self, params: Params) -> int:
        """The length of p. A method that makes p from the history has none stored, and scores Q against it."""
        return len(params.get("p", params["Q"][0]))

    def promotion(self, method: Method, params: Params, users: Array, weights: Array) -> Params:
        """What an honest client would upload for the target with label 1, summed over these `[users, dim]` vectors."""

        def loss(shared: Params) -> Array:
            return weights @ jax.vmap(lambda p: jax.nn.softplus(-method.score(params | shared | {"p": p})[0]))(users)

        gradient = jax.grad(loss)(only(stepped_names(method), params))
        rates = method.upload_rates()
        return {name: tree.scale(-1.0 * rates[name], x) for name, x in gradient.items()}
