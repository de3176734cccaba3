"""The transforms that give a run its ε: damping, the clip, and noise."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from optax import tree

from fedjax_rec.engine import (
    NORM,
    Client,
    Outer,
    Params,
    Stream,
    Upload,
    UploadTransform,
    factored,
    is_outer,
    may_be_on,
    scaled,
)
from fedjax_rec.engine.interface import with_measures
from fedjax_rec.key import Key, KeyValues
from fedjax_rec.noise.accounting import DEFAULT_MECHANISM, mechanism_of
from fedjax_rec.noise.clipping import damp, mean_direction, shrinkage
from fedjax_rec.noise.mechanisms import MECHANISMS
from fedjax_rec.noise.privunit import DRAWS, along

_GROWTH = "clip growth"
_CLIP_RATE = 0.2


class Damp(UploadTransform):
    """Remove `privacy.damping` of each row's part along the mean row of the server's table."""

    keys = {
        "privacy.damping": Key(
            0.0,
            "share of an upload's part along the table's mean row to remove before the clip",
            most=1,
            off_at_zero=True,
        )
    }
    keeps_guarantee = True

    def active(self) -> bool:
        return may_be_on(self.config["privacy.damping"])

    def begin(self) -> None:
        shared = self.server.shared
        self._directions = {name: mean_direction(shared[name]) for name in self.server.tables if name in shared}

    @factored
    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        def damped(rows: Any, direction: Array) -> Any:
            if is_outer(rows):
                return Outer(rows.column, damped(rows.vector[None], direction)[0])
            return damp(rows, direction, self.config["privacy.damping"])

        tables = {name: damped(upload.values[name], direction) for name, direction in self._directions.items()}
        return upload._replace(values=upload.values | tables), state


class Clip(UploadTransform):
    """Scale the whole upload to a norm of at most `privacy.clip`, and measure the norm that it had.

    With `privacy.clip_quantile`, each client also sends a bit: whether its norm was within the clip. From their
    noisy share b, the server multiplies the clip, and the noise with it, by exp(-0.2(b - the quantile)).
    """

    keys = {
        "privacy.clip": Key(0.0, "bound C on an upload's norm, L1 for `laplace` and otherwise L2; 0 is none"),
        "privacy.clip_quantile": Key(
            0.0,
            "let the clip follow this quantile of the uploads' norms, from `privacy.clip` on; 0 is a fixed clip",
            most=0.999,
            off_at_zero=True,
        ),
    }
    keeps_guarantee = True

    def server_state(self) -> Params:
        return {_GROWTH: jnp.ones(())} if may_be_on(self.config["privacy.clip_quantile"]) else {}

    def server_update(self, sums: Params) -> Params:
        if _GROWTH not in self.server.kept:
            return {}
        mechanism = mechanism_of(self.config)
        noise = self.config.get("privacy.noise", 0.0)
        quantile = self.config["privacy.clip_quantile"]
        count = jnp.maximum(sums["arrived"], 1)
        ratio = mechanism.span * self.config["privacy.clip"] / jnp.where(noise > 0, noise, 1)
        rng = _secret(self, self.server.stream("bits")).rng()
        bits = sums["within"] + jnp.where(noise > 0, mechanism.bit_noise(rng, ratio, count), 0)
        error = jnp.clip(0.5 + bits / count, 0, 1) - quantile
        moves = (sums["arrived"] > 0) & (quantile > 0)
        return {_GROWTH: self.server.kept[_GROWTH] * jnp.exp(-_CLIP_RATE * jnp.where(moves, error, 0))}

    @factored
    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        bound = self.config["privacy.clip"] * self.server.kept.get(_GROWTH, 1)
        norm = self._norm(upload.values)
        measures = {NORM: norm, "clipped": (bound > 0) & (norm > bound)}
        if _GROWTH in self.server.kept:
            measures["clip"] = bound
            upload = upload._replace(side=upload.side | {"within": (norm <= bound) - 0.5})
        client.measures = with_measures(measures, "client.measures", client.measures)
        return upload._replace(values=scaled(upload.values, shrinkage(norm, bound))), state

    def _norm(self, values: Any) -> Array:
        """Under either norm ‖c vᵀ‖ = ‖c‖‖v‖, so ‖v‖c stands in for a product."""
        values = jax.tree.map(lambda x: x.column * self._norm(x.vector) if is_outer(x) else x, values, is_leaf=is_outer)
        return mechanism_of(self.config).clip(values, 0)[1]


class Noise(UploadTransform):
    """The noise of `privacy.mechanism`, on every coordinate. A round draws the whole cohort's at once."""

    keys = {
        "privacy.mechanism": Key(DEFAULT_MECHANISM, "the noise, and who adds it", choices=tuple(MECHANISMS)),
        "privacy.noise": Key(
            0.0, "Laplace scale λ, Gaussian σ, or the deviation of PrivUnitG's isotropic part; 0 is none"
        ),
        "privacy.epsilon": Key(1.0, "ε a round, which sets the noise", positive=True, optional=True),
        "privacy.epsilon_total": Key(1.0, "ε for the whole run, which sets the noise", positive=True, optional=True),
        "privacy.noise_from": Key(
            "data",
            "the noise follows from the seed and the training `data`, or from the `seed` alone",
            choices=("data", "seed"),
        ),
        "privacy.accountant": Key(
            "prv",
            "for an amplified ε: `prv` is tight and the default, and `rdp` is the looser Rényi bound",
            choices=("prv", "rdp"),
            optional=True,
        ),
        "privacy.redrawn": Key(
            "", "the rounds, from 0 and between commas, from which the noise is another", optional=True
        ),
    }
    keeps_guarantee = after_clip = True
    remembered = False

    def check(self) -> None:
        _redrawn_from(self.config)

    def active(self) -> bool:
        return "privacy.noise" in self.config

    def against_noise(self) -> None:
        return None

    @factored
    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        if self.config["privacy.mechanism"] != "privunit":
            return upload, state
        noise = self.config["privacy.noise"]
        uniform = _secret(self, self.server.stream("privunit", client.user)).uniform(jnp.arange(DRAWS))
        scale = jnp.where(noise > 0, along(uniform, self.config["privacy.clip"] / jnp.where(noise > 0, noise, 1)), 1)
        return upload._replace(values=scaled(upload.values, scale)), state

    def _scale(self) -> Array:
        return self.config["privacy.noise"] * self.server.kept.get(_GROWTH, 1)

    def pooled(self, sums: Params, count: Array, number: Array | None = None) -> Params:
        stream = self.server.streams.noise if number is None else self.server.stream("noise", number)
        scale = self._scale()
        rng = _secret(self, stream).rng()

        def noisy(sums: Params) -> Params:
            flat, unflatten = ravel_pytree(sums)
            # Drawn at scale 1, so that a gradient need not go through the draw's loop.
            return unflatten(flat + scale * mechanism_of(self.config).pooled_noise(rng, flat.shape, 1.0, count))

        return jax.lax.cond(scale > 0, noisy, lambda sums: sums, sums)

    def observed(self, values: Params, user: Array) -> Params:
        flat, unflatten = ravel_pytree(values)
        mechanism = mechanism_of(self.config)
        rng = _secret(self, self.server.streams.noise).fold(user).rng()
        return unflatten(flat + mechanism.noise(rng, flat.shape, self._scale())) if mechanism.local else values


def _redrawn_from(config: KeyValues) -> list[int]:
    rounds = config.get("privacy.redrawn", "")
    return [Key(0).check("Each of privacy.redrawn", x) for x in rounds.split(",")] if rounds else []


def _secret(part: UploadTransform, stream: Stream) -> Stream:
    """Two runs with the same noise would show, in their difference, the users that only one of them had."""
    stream = part.server.salted(stream)
    for number, first in enumerate(_redrawn_from(part.config), 1):
        stream = tree.where(part.server.round >= first, stream.named("redrawn").fold(number), stream)
    return stream
