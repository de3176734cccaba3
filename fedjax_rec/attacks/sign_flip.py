"""An untargeted attack, which only harms accuracy."""

from optax import tree

from fedjax_rec.engine import Client, Method, Params

from .attack import Attack


class SignFlip(Attack):
    """Train on a copy of an honest client's history, and upload minus `attack.scale` times the result."""

    def forge(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params, Params]:
        params, upload = method.update(params, client)
        return params, tree.scale(-self.config["attack.scale"], upload), state
