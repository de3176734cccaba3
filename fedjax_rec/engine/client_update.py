"""The clients' half of a round."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from fedjax_rec.engine.batching.blocks import masked, put, take
from fedjax_rec.engine.batching.cohort import for_chunks
from fedjax_rec.engine.batching.layout import Layout
from fedjax_rec.engine.batching.size_classes import SizeClass
from fedjax_rec.engine.interface.client import SAMPLES, Client, Product, may_be_on
from fedjax_rec.engine.interface.method import Method, Params
from fedjax_rec.engine.local.negatives import NEGATIVES, Samples, draw_samples, with_other_rows
from fedjax_rec.engine.local.random import Stream
from fedjax_rec.engine.server import Totals, add_uploads, weight
from fedjax_rec.engine.state import ClientState, LocalCopy, State
from fedjax_rec.errors import InputError
from fedjax_rec.key import declare
from fedjax_rec.privacy.accounting import CLIP, mechanism_of
from fedjax_rec.privacy.clipping import damp, mean_direction

DAMPING = declare(
    "privacy.damping",
    0.0,
    "share of an upload's part along the table's mean row to remove before the clip",
    "uploads",
    most=1,
    off_at_zero=True,
)
Metrics = dict[str, Array]


@dataclass(frozen=True)
class ClientUpdate:
    """What every client of a round starts from."""

    method: Method
    layout: Layout
    items: int
    state: State
    stream: Stream
    directions: Params  # what each table's uploads are damped along

    @classmethod
    def of(cls, method: Method, items: int, state: State) -> Self:
        layout, damped = Layout(method), may_be_on(DAMPING(method.config))
        directions = {name: mean_direction(state.shared[name]) for name in layout.tables if damped}
        return cls(method, layout, items, state, state.client_stream(method), directions)

    def size_class(
        self, group: SizeClass, chosen: Array, own: ClientState, totals: Totals
    ) -> tuple[ClientState, Totals, Metrics]:
        # Under jit the clients' update is traced once, for its shapes and for the loop.
        update = jax.jit(jax.vmap(partial(self.client, group, self.stream.fold(group.users)), in_axes=(None, 0)))

        def chunk(slots: Array, carry: tuple[ClientState, Totals, Array]) -> tuple[ClientState, Totals, Array]:
            own, totals, sums = carry
            samples, params, uploads, weights, measures = update(own.private, slots)
            own = replace(own, private=self.layout.scatter(own.private, slots, samples.ids, params))
            if own.copy is not None:
                copy = LocalCopy(
                    samples.ids, {name: params[name] for name in own.copy.params}, own.copy.samples and samples
                )
                own = replace(own, copy=put(own.copy, slots, copy))
            totals = add_uploads(self.method, totals, uploads, weights, samples, measures.get("upload_norm"))
            return own, totals, sums + jnp.stack([measures[name] for name in names], axis=1)

        names = update.eval_shape(own.private, group.users[: group.chunk])[-1]
        own, totals, sums = for_chunks(chosen, group.chunk, chunk, (own, totals, jnp.zeros((group.chunk, len(names)))))
        last_round = jnp.where(chosen, self.state.round, own.last_round)
        return (
            replace(own, rounds=own.rounds + chosen, last_round=last_round),
            totals,
            dict(zip(names, sums.sum(axis=0), strict=True)),
        )

    def client(
        self, group: SizeClass, streams: Stream, private: Params, slot: Array
    ) -> tuple[Samples, Params, Params, Array, Metrics]:
        """One client's samples, new parameters, clipped and weighted upload, weight and measures."""
        method, config = self.method, self.method.config
        real = slot < len(group.users)
        stream, history, size, avoid = take((streams, group.history, group.sizes, group.avoid), slot)
        samples = draw_samples(
            stream.branch(SAMPLES), history, size * real, avoid, NEGATIVES(config), self.items, group.width
        )
        samples = with_other_rows(samples) if method.whole_table else samples
        bounded = partial(self._bounded, samples.ids < self.items, real)
        client = Client(method, samples, stream, self.state.round, self.items, lambda upload: bounded(upload)[0])
        params, upload = method.update(self.layout.gather(self.state.shared | private, slot, samples.ids), client)
        if set(upload) != set(self.state.shared):
            raise InputError(
                f"{method.name} uploads {sorted(upload)}, but its shared parameters are {sorted(self.state.shared)}."
            )
        measures = {"loss": client.loss(params)} | client.measures | method.measure(params, client)

        share = weight(method, size, real)
        if upload:
            bound = CLIP(config)
            upload, norm = bounded(upload, share, client._products)
            measures |= {"upload_norm": norm, "clipped": (bound > 0) & (norm > bound)}
        return samples, params, upload, share, masked(real, measures)

    def _bounded(
        self, real_rows: Array, real: Array, upload: Params, share: ArrayLike = 1, products: Sequence[Product] = ()
    ) -> tuple[Params, Array]:
        """The upload without its padding, damped, clipped and times `share`; and its norm before the clip."""
        config, tables = self.method.config, self.layout.tables
        clip = mechanism_of(config).clip

        def damped(name: str, rows: Array) -> Array:
            return damp(rows, self.directions[name], DAMPING(config)) if name in self.directions else rows

        # Under either norm ‖c vᵀ‖ = ‖c‖‖v‖, so ‖v‖c stands in for a product until the end.
        parts, units = {}, {}
        for name, x in upload.items():
            product = next((p for p in products if p.rows is x and name in tables), None)
            if product:
                vector = damped(name, product.vector[None])[0]
                length = clip(vector, 0)[1]
                parts[name], units[name] = product.column * length, vector / jnp.where(length > 0, length, 1)
            else:
                parts[name] = damped(name, x)
        parts = {name: masked(real_rows if name in tables else real, x) for name, x in parts.items()}
        clipped, norm = clip(parts, CLIP(config))
        sent = optax.tree.scale(share, clipped)
        return sent | {name: jnp.outer(sent[name], unit) for name, unit in units.items()}, norm
