"""The privacy part: the clip, the noise, and the ε that they give."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from optax import tree

from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, KeyValues
from fedjax_rec.noise.accounting import DEFAULT_MECHANISM, account, mechanism_of
from fedjax_rec.noise.clipping import clip_l1, clip_l2, shrinkage
from fedjax_rec.noise.mechanisms import MECHANISMS

from ..arrays import Params, Stream, Tile, factored, is_outer, only, running_total, scaled
from .after_noise import AfterNoise
from .client import Client
from .contracts import check_alike, check_shapes, pair, with_measures
from .parameter import Parameter, Parameters
from .parts import Aggregator, Outcome, Part, Tally, UploadTransform
from .server import Settings, may_be_on
from .upload import Upload

NORM = "upload_norm"  # the measure whose quantiles are reported beside its mean
QUANTILES = (10, 50, 90)
_GROWTH = "clip growth"
_MEMORY = "noise"  # the name of the mechanism's state
_CLIP_RATE = 0.2
_DROPPED_BITS = 18  # a float32's exponent and the first five bits of its fraction name its bin of a histogram


class Privacy(UploadTransform):
    """It clips each upload, adds noise to an upload or to a sum, adapts the clip, and gives the run's ε."""

    keys = {
        "privacy.mechanism": Key(
            DEFAULT_MECHANISM, "the noise, and who adds it. In Python, a class too", choices=tuple(MECHANISMS)
        ),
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
    keeps_guarantee = after_clip = tiled = True
    remembered = False

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.mechanism = mechanism_of(config)
        self.by_each_client = config["own_noise"]  # or else the round draws the noise of the sum
        self._with_noise: list[Array] = []  # the sums that have had their noise in this round
        self._memory: Params = {}  # a central mechanism's state after this round's noise

    def check(self) -> None:
        self._redrawn_from()

    def against_noise(self) -> str | None:
        by_size = self.config["server.weights"] == "size"
        return "server.weights=size tells the server about each client's history" if by_size else None

    def against_pooling(self) -> str | None:
        pools = self.mechanism.has("pooled") and not self.mechanism.has_state
        return f"{self.mechanism.label} has no pooled noise" if self.mechanism.local and not pools else None

    def account(self, keys: KeyValues, most_rounds: int, **terms: Any) -> dict[str, Any]:
        """The ε of a run with these keys and this noise, and what it means."""
        return account(keys, self.config.get("privacy.noise", 0), most_rounds, **terms)

    # On a client.

    def clip(self, upload: Upload, client: Client) -> Upload:
        """The upload, scaled to a norm of at most `privacy.clip`. The norm that it had goes in `client.measures`."""
        bound = self.config["privacy.clip"] * self.state.get(_GROWTH, 1)
        norm = self._norm_of_upload(upload.values, client.tile)
        measures = {NORM: norm, "clipped": (bound > 0) & (norm > bound)}
        if _GROWTH in self.state:
            measures["clip"] = bound
        client.measures = with_measures(measures, "client.measures", client.measures)
        return upload._replace(values=scaled(upload.values, shrinkage(norm, bound)))

    def _norm_of_upload(self, values: Params, tile: Tile) -> Array:
        if tile.whole:
            return self._norm(values)
        if self.mechanism.norm == "L1":
            return tile.sum_by(self._norm, values, self.server.tables)
        return jnp.sqrt(tile.sum_by(lambda x: self._norm(x) ** 2, values, self.server.tables))

    def _norm(self, values: Any) -> Array:
        """Under either norm ‖c vᵀ‖ = ‖c‖‖v‖, so ‖v‖c stands in for a product."""
        values = jax.tree.map(lambda x: x.column * self._norm(x.vector) if is_outer(x) else x, values, is_leaf=is_outer)
        return (clip_l1 if self.mechanism.norm == "L1" else clip_l2)(values, 0)[1]

    @factored
    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        if self.by_each_client:
            return self._with_own_noise(upload, state)
        if "privacy.noise" not in self.config:
            return upload, state
        gain = self.mechanism.gain(self._secret(self.server.stream("privunit", client.user)))
        return upload if gain is None else upload._replace(values=scaled(upload.values, gain)), state

    def hands_on(self, client: Any) -> Any:
        return AfterNoise(client) if self.by_each_client else client

    def precedes(self, part: Part) -> bool:
        """Whether this part sees only uploads that have their own noise."""
        later = isinstance(part, Aggregator) or (isinstance(part, UploadTransform) and part.after_clip)
        return self.by_each_client and later and not isinstance(part, Privacy)

    def rehearses(self, transform: UploadTransform) -> bool:
        """Whether `client.clipped` applies it. That leaves out the noise, and so whatever depends on the noise."""
        return transform.remembered and not (self.precedes(transform) and transform.against_pooling())

    def _with_own_noise(self, upload: Upload, state: Params) -> tuple[Upload, Params]:
        """With a row for every item, in the catalogue's order, since any other choice would show the history."""
        server = self.server
        values = server.whole(upload)
        if state:
            values, memory = self._perturbed(self._key_of(upload.user), values, state[_MEMORY])
            state = {_MEMORY: memory}
        else:
            values = self.observed(values, upload.user)
        ids = jnp.arange(server.items, dtype=jnp.int32)
        return upload._replace(values=values, ids=ids, touched=jnp.ones(server.items, bool)), state

    def observed(self, values: Params, user: Array) -> Params:
        """One whole upload with its own client's noise."""
        return self._perturbed(self._key_of(user), values, ())[0]

    def _key_of(self, user: Array) -> Array:
        return self._secret(self.server.streams.noise).fold(user).fast_rng()

    def _perturbed(self, key: Array, values: Params, memory: Any) -> tuple[Params, Any]:
        flat, unflatten = ravel_pytree(values)
        subject = f"{self.mechanism.label}'s perturb"
        result = pair(subject, self.mechanism.perturb(key, flat, self._scale(), memory), "the values and its state")
        check_shapes(f"What {subject} returns", {"values": result[0]}, {"values": flat})
        check_alike(f"{self.mechanism.label}'s state", result[1], memory)
        return unflatten(result[0].astype(flat.dtype)), result[1]

    # On a sum.

    def add_noise(self, total: Any, uploads: Array) -> Any:
        """An aggregator's total of so many `uploads`, with their noise. See `Aggregator` for the totals it knows."""
        if jax.tree.map(jnp.shape, total) == jax.tree.map(jnp.shape, self.server.messages):
            return self.noisy(total, uploads, only_sum=True)
        if isinstance(total, dict) and "sums" in total and jnp.isscalar(total.get("count")):
            return total | {"sums": self.noisy(total["sums"], total["count"], only_sum=True)}
        return total

    def noisy(self, sums: Params, count: Array, number: Array | None = None, only_sum: bool = False) -> Params:
        """`sums` with the noise of `count` uploads, unless they have it already."""
        done = {id(x) for x in self._with_noise}
        if (
            self.by_each_client
            or "privacy.noise" not in self.config
            or all(id(x) in done for x in jax.tree.leaves(sums))
        ):
            return sums
        if self.mechanism.has_state and not only_sum:
            raise InputError(f"{self.mechanism.label} has state for one sum a round, so it needs server.rule=mean.")
        sums = self.pooled(sums, count, number)
        self._with_noise += jax.tree.leaves(sums)
        return sums

    def pooled(self, sums: Params, count: Array, number: Array | None = None) -> Params:
        """Add the noise of `count` uploads at once. Each `number` has other draws."""
        stream = self.server.streams.noise if number is None else self.server.stream("noise", number)
        rng = self._secret(stream).rng()
        scale = self._scale()

        def draw(sums: Params, memory: Any) -> tuple[Params, Any]:
            if not self.mechanism.local:
                return self._perturbed(rng, sums, memory)
            flat, unflatten = ravel_pytree(sums)
            # Drawn at scale 1, so that a gradient need not go through the draw's loop.
            return unflatten(flat + scale * self.mechanism.pooled(rng, flat.shape, count)), memory

        sums, memory = jax.lax.cond(scale > 0, draw, lambda *same: same, sums, self.state.get(_MEMORY, ()))
        self._memory = only(self.state, {_MEMORY: memory})
        return sums

    # Its state, which is the mechanism's and the adaptive clip's; and the norms in the history.

    def init(self) -> Params:
        return self.first_state(self.server.messages)

    def first_state(self, sums: Params) -> Params:
        state = {_GROWTH: jnp.ones(())} if may_be_on(self.config.get("privacy.clip_quantile", 0)) else {}
        if self._remembers and not self.mechanism.local:
            state[_MEMORY] = self._first_memory(sums)
        return state

    def parameters(self, messages: Parameters) -> Parameters:
        def first(key: Array, shape: tuple[int, ...]) -> Any:
            rows = {name: (self.config["items"],) if x.rows else () for name, x in messages.items()}
            return self._first_memory({name: x.init(key, (*rows[name], *x.shape)) for name, x in messages.items()})

        return {_MEMORY: Parameter(first, common=True)} if self._remembers and self.mechanism.local else {}

    @property
    def _remembers(self) -> bool:
        return self.mechanism.has_state and "privacy.noise" in self.config

    def _first_memory(self, upload: Params) -> Any:
        return jax.tree.map(jnp.asarray, self.mechanism.init(sum(x.size for x in jax.tree.leaves(upload))))

    def emit(self, outcome: Outcome, state: Params) -> tuple[Any, Params]:
        if NORM not in outcome.measures:
            return {}, state
        norm = outcome.measures[NORM]
        bin = jax.lax.bitcast_convert_type(jnp.abs(norm).astype(jnp.float32), jnp.int32) >> _DROPPED_BITS
        values: Params = {"norms": Tally(bin, jnp.int32(outcome.upload.first), 2 ** (31 - _DROPPED_BITS))}
        if _GROWTH in self.state:
            arrived = 1.0 * (outcome.upload.weight > 0)
            values |= {"arrived": arrived, "within": arrived * ((norm <= outcome.measures["clip"]) - 0.5)}
        return values, state

    def update(self, sums: Any) -> Params:
        if "within" not in sums:
            return self.state | self._memory
        arrived = self.config["participation"] * self.server.clients if self.server.secret else sums["arrived"]
        count = jnp.maximum(arrived, 1)
        rng = self._secret(self.server.stream("bits")).rng()
        noise = self.mechanism.bit_noise(rng, self._clip_over_noise(), count)
        bits = sums["within"] + jnp.where(self._scale() > 0, noise, 0)
        quantile = self.config["privacy.clip_quantile"]
        error = jnp.where((arrived > 0) & (quantile > 0), jnp.clip(0.5 + bits / count, 0, 1) - quantile, 0)
        return self._memory | {_GROWTH: self.state[_GROWTH] * jnp.exp(-_CLIP_RATE * error)}

    def metrics(self, sums: Any) -> Params:
        # Unlike a sort, a histogram can be summed over chunks and devices. Each quantile is within 1.6%.
        if "norms" not in sums:
            return {}
        below = running_total(sums["norms"]).astype(jnp.float32)
        short = below[None] < below[-1] * np.array(QUANTILES, np.float32)[:, None] / 100
        bins = (short.astype(jnp.float32) @ jnp.ones_like(below)).astype(jnp.int32)
        middles = (bins << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)
        norms = jnp.where(bins > 0, jax.lax.bitcast_convert_type(middles, jnp.float32), 0)
        return {f"{NORM}_q{q}": x for q, x in zip(QUANTILES, norms, strict=True)}

    def _scale(self) -> Array:
        return self.config.get("privacy.noise", 0.0) * self.state.get(_GROWTH, 1)

    def _clip_over_noise(self) -> Array:
        noise = self.config.get("privacy.noise", 0.0)
        return self.config["privacy.clip"] / jnp.where(noise > 0, noise, 1)

    def _redrawn_from(self) -> list[int]:
        rounds = self.config.get("privacy.redrawn", "")
        return [Key(0).check("Each of privacy.redrawn", x) for x in rounds.split(",")] if rounds else []

    def _secret(self, stream: Stream) -> Stream:
        """Two runs with the same noise would show, in their difference, the users that only one of them had."""
        stream = self.server.salted(stream)
        for number, first in enumerate(self._redrawn_from(), 1):
            stream = tree.where(self.server.round >= first, stream.named("redrawn").fold(number), stream)
        return stream
