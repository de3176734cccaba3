"""The transforms that give a run its ε: damping, the clip, and noise."""

import jax
from jax import Array
from jax.flatten_util import ravel_pytree

from fedjax_rec.engine.interface.client import Client, may_be_on
from fedjax_rec.engine.interface.method import Params
from fedjax_rec.engine.interface.protocols import Upload, UploadTransform
from fedjax_rec.key import declare
from fedjax_rec.privacy.accounting import CLIP, NOISE, mechanism_of
from fedjax_rec.privacy.clipping import damp, mean_direction, shrinkage

DAMPING = declare(
    "privacy.damping",
    0.0,
    "share of an upload's part along the table's mean row to remove before the clip",
    "uploads",
    most=1,
    off_at_zero=True,
)


class Damp(UploadTransform):
    """Remove `privacy.damping` of each row's part along the mean row of the server's table."""

    keeps_guarantee = remembered = True

    def active(self) -> bool:
        return may_be_on(DAMPING(self.config))

    def begin(self) -> None:
        shared = self.server.shared
        self._directions = {name: mean_direction(shared[name]) for name in self.server.tables if name in shared}

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        def damped(rows: Array, direction: Array) -> Array:
            if product := client._factors(rows):
                return client.outer(product.column, damp(product.vector[None], direction, DAMPING(self.config))[0])
            return damp(rows, direction, DAMPING(self.config))

        tables = {name: damped(upload.values[name], direction) for name, direction in self._directions.items()}
        return upload._replace(values=upload.values | tables), state


class Clip(UploadTransform):
    """Scale the whole upload to a norm of at most `privacy.clip`, and measure the norm that it had."""

    keeps_guarantee = remembered = True

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        bound, clip = CLIP(self.config), mechanism_of(self.config).clip
        products = {name: found for name, x in upload.values.items() if (found := client._factors(x))}
        # Under either norm ‖c vᵀ‖ = ‖c‖‖v‖, so ‖v‖c stands in for a product.
        norm = clip(upload.values | {name: x.column * clip(x.vector, 0)[1] for name, x in products.items()}, 0)[1]
        client.measures |= {"upload_norm": norm, "clipped": (bound > 0) & (norm > bound)}
        scale = shrinkage(norm, bound)
        values = jax.tree.map(lambda x: x * scale, upload.values)
        values |= {name: client.outer(x.column * scale, x.vector) for name, x in products.items()}
        return upload._replace(values=values), state


class Noise(UploadTransform):
    """The noise of `privacy.mechanism`, on every coordinate. A round draws the whole cohort's at once."""

    keeps_guarantee = after_clip = True

    def active(self) -> bool:
        return NOISE.name in self.config

    def against_noise(self) -> None:
        return None

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        return upload, state

    def pooled(self, sums: Params, count: Array) -> Params:
        scale, key = NOISE(self.config), self.server._noise.key()

        def noisy(sums: Params) -> Params:
            flat, unflatten = ravel_pytree(sums)
            # Drawn at scale 1, so that a gradient need not go through the draw's loop.
            return unflatten(flat + scale * mechanism_of(self.config).pooled_noise(key, flat.shape, 1.0, count))

        return jax.lax.cond(scale > 0, noisy, lambda sums: sums, sums)

    def observed(self, values: Params, user: Array) -> Params:
        flat, unflatten = ravel_pytree(values)
        mechanism, key = mechanism_of(self.config), self.server._noise.fold(user).key()
        return unflatten(flat + mechanism.noise(key, flat.shape, NOISE(self.config))) if mechanism.local else values
