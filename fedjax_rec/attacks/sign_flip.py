"""An untargeted attack, which only harms accuracy."""

from optax import tree

from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Method, Params
from fedjax_rec.engine.interface.parts import Attack
from fedjax_rec.key import declare

SCALE = declare("attack.scale", 1.0, "what a fake client multiplies its upload by", "uploads")


class SignFlip(Attack):
    """Train on a copy of an honest client's history, and upload minus `attack.scale` times the result."""

    def forge(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params, Params]:
        params, upload = method.update(params, client)
        return params, tree.scale(-SCALE(self.config), upload), state
