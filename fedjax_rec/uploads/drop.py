"""Uploads that the network loses."""

import jax.numpy as jnp

from fedjax_rec.engine.interface.client import Client, may_be_on
from fedjax_rec.engine.interface.method import Params
from fedjax_rec.engine.interface.parts import Upload, UploadTransform
from fedjax_rec.key import declare

DROPOUT = declare(
    "network.dropout", 0.0, "the chance that a client's upload is lost", "uploads", most=1, off_at_zero=True
)


class Drop(UploadTransform):
    """Lose each upload with the chance `network.dropout`. Its client has trained all the same."""

    keeps_guarantee = after_clip = enforced = True

    def active(self) -> bool:
        return may_be_on(DROPOUT(self.config))

    def against_noise(self) -> None:
        return None

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        lost = self.server.stream("dropout").uniform(client.user) < DROPOUT(self.config)
        return upload._replace(weight=jnp.where(lost, 0, upload.weight)), state
