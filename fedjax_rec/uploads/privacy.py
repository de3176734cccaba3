"""The transforms that give a run its ε: damping, the clip, and noise."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from fedjax_rec.engine.interface.client import Client, may_be_on
from fedjax_rec.engine.interface.method import Params
from fedjax_rec.engine.interface.parts import Upload, UploadTransform
from fedjax_rec.key import declare
from fedjax_rec.noise.accounting import CLIP, MECHANISM, NOISE, QUANTILE, mechanism_of
from fedjax_rec.noise.clipping import damp, mean_direction, shrinkage
from fedjax_rec.noise.privunit import DRAWS, along

DAMPING = declare(
    "privacy.damping",
    0.0,
    "share of an upload's part along the table's mean row to remove before the clip",
    "uploads",
    most=1,
    off_at_zero=True,
)
_GROWTH, _CLIP_RATE = "clip growth", 0.2


def _times(values: Params, scale: Array, client: Client) -> Params:
    products = {name: found for name, x in values.items() if (found := client._factors(x))}
    scaled = {name: client.outer(x.column * scale, x.vector) for name, x in products.items()}
    return jax.tree.map(lambda x: x * scale, values) | scaled


class Damp(UploadTransform):
    """Remove `privacy.damping` of each row's part along the mean row of the server's table."""

    keeps_guarantee = True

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
    """Scale the whole upload to a norm of at most `privacy.clip`, and measure the norm that it had.

    With `privacy.clip_quantile`, each client also sends a bit: whether its norm was within the clip. From their
    noisy share b, the server multiplies the clip, and the noise with it, by exp(-0.2(b - the quantile)).
    """

    keeps_guarantee = True

    def server_state(self) -> Params:
        return {_GROWTH: jnp.ones(())} if may_be_on(QUANTILE(self.config)) else {}

    def server_update(self, sums: Params) -> Params:
        if _GROWTH not in self.server.kept:
            return {}
        mechanism, noise, count = mechanism_of(self.config), NOISE(self.config), jnp.maximum(sums["_arrived"], 1)
        ratio = mechanism.span * CLIP(self.config) / jnp.where(noise > 0, noise, 1)
        bits = sums["_within"] + jnp.where(noise > 0, mechanism.bit_noise(self.server.key("bits"), ratio, count), 0)
        error = jnp.clip(0.5 + bits / count, 0, 1) - QUANTILE(self.config)
        moves = (sums["_arrived"] > 0) & (QUANTILE(self.config) > 0)
        return {_GROWTH: self.server.kept[_GROWTH] * jnp.exp(-_CLIP_RATE * jnp.where(moves, error, 0))}

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        bound, clip = CLIP(self.config) * self.server.kept.get(_GROWTH, 1), mechanism_of(self.config).clip
        products = {name: found for name, x in upload.values.items() if (found := client._factors(x))}
        # Under either norm ‖c vᵀ‖ = ‖c‖‖v‖, so ‖v‖c stands in for a product.
        norm = clip(upload.values | {name: x.column * clip(x.vector, 0)[1] for name, x in products.items()}, 0)[1]
        client.measures |= {"upload_norm": norm, "clipped": (bound > 0) & (norm > bound)}
        if _GROWTH in self.server.kept:
            client.measures |= {"clip": bound, "_within": (norm <= bound) - 0.5}
        return upload._replace(values=_times(upload.values, shrinkage(norm, bound), client)), state


class Noise(UploadTransform):
    """The noise of `privacy.mechanism`, on every coordinate. A round draws the whole cohort's at once."""

    keeps_guarantee = after_clip = True
    remembered = False

    def active(self) -> bool:
        return NOISE.name in self.config

    def against_noise(self) -> None:
        return None

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        if MECHANISM(self.config) != "privunit":
            return upload, state
        noise, uniform = NOISE(self.config), self.server.stream("privunit", client.user).uniform(jnp.arange(DRAWS))
        scale = jnp.where(noise > 0, along(uniform, CLIP(self.config) / jnp.where(noise > 0, noise, 1)), 1)
        return upload._replace(values=_times(upload.values, scale, client)), state

    def _scale(self) -> Array:
        return NOISE(self.config) * self.server.kept.get(_GROWTH, 1)

    def pooled(self, sums: Params, count: Array, number: Array | None = None) -> Params:
        stream = self.server._noise if number is None else self.server.stream("noise", number)
        scale, key = self._scale(), stream.key()

        def noisy(sums: Params) -> Params:
            flat, unflatten = ravel_pytree(sums)
            # Drawn at scale 1, so that a gradient need not go through the draw's loop.
            return unflatten(flat + scale * mechanism_of(self.config).pooled_noise(key, flat.shape, 1.0, count))

        return jax.lax.cond(scale > 0, noisy, lambda sums: sums, sums)

    def observed(self, values: Params, user: Array) -> Params:
        flat, unflatten = ravel_pytree(values)
        mechanism, key = mechanism_of(self.config), self.server._noise.fold(user).key()
        return unflatten(flat + mechanism.noise(key, flat.shape, self._scale())) if mechanism.local else values
