"""Uploads that the network loses."""

import jax.numpy as jnp

from fedjax_rec.engine import Client, Params, Upload, UploadTransform, factored, may_be_on
from fedjax_rec.key import Key


class Drop(UploadTransform):
    """Lose each upload with the chance `network.dropout`. Its client has trained all the same."""

    keys = {"network.dropout": Key(0.0, "the chance that a client's upload is lost", most=1, off_at_zero=True)}
    keeps_guarantee = after_clip = enforced = tiled = True

    def active(self) -> bool:
        return may_be_on(self.config["network.dropout"])

    def against_pooling(self) -> None:
        return None

    @factored
    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        lost = self.server.stream("dropout").uniform(client.user) < self.config["network.dropout"]
        return upload._replace(weight=jnp.where(lost, 0, upload.weight)), state
