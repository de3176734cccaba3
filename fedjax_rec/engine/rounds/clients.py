"""The clients' half of a round: download, update, and the chain of upload transforms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine.arrays.blocks import add_rows, masked, put, take
from fedjax_rec.engine.arrays.loops import STATIC
from fedjax_rec.engine.arrays.random import Stream
from fedjax_rec.engine.batching.cohort import PARTICIPATION, cohort_size, for_chunks, room_for
from fedjax_rec.engine.batching.size_classes import SizeClass
from fedjax_rec.engine.interface.client import SAMPLES, Client
from fedjax_rec.engine.interface.contracts import check_shapes, scalars
from fedjax_rec.engine.interface.method import Method, Params
from fedjax_rec.engine.interface.parts import Server, Upload, UploadTransform
from fedjax_rec.engine.interface.server_step import weight
from fedjax_rec.engine.local.negatives import NEGATIVES, Samples, draw_samples, with_extra_rows, with_other_rows
from fedjax_rec.engine.machine.devices import AXIS
from fedjax_rec.engine.network import DELAY, SHARE, fake_clients
from fedjax_rec.engine.plans.storage import Layout
from fedjax_rec.engine.rounds.state import NAMED, NOISE, ClientState, LocalCopy, State
from fedjax_rec.errors import InputError

Metrics = dict[str, Array]
Add = Callable[[Any, Upload, Metrics], Any]  # from a total, a chunk's uploads and its measures, the new total
Chain = list[tuple[UploadTransform, dict[str, str]]]  # each transform, and the stored names of its state


def with_past(state: State) -> Params:
    """The shared parameters of this round and of those before, the latest first."""
    return jax.tree.map(
        lambda now, past: jnp.concatenate([now[None], past]), Layout.of(state.past, state.shared), state.past
    )


def _attack_state(private: Params) -> Params:
    return {name.removeprefix("attack: "): x for name, x in private.items() if name.startswith("attack: ")}


@dataclass(frozen=True)
class ClientUpdate:
    """What every client of a round starts from."""

    layout: Layout
    server: Server
    state: State
    sent: Params  # the broadcast
    stream: Stream
    history: Params | None  # with a delay, the broadcasts of this round and of those before

    @classmethod
    def of(cls, method: Method, classes: tuple[SizeClass, ...], clients: int, items: int, state: State) -> Self:
        """`classes` are this device's. Without any, no aggregator can run."""
        layout, config = Layout(method), method.config

        def noisy(sums: Params, count: Array, number: Array | None = None) -> Params:
            for transform in layout.transforms:
                sums = transform.pooled(sums, count, number)
            return sums

        everyone = clients + (fake_clients(SHARE(config), clients) if any(group.fake for group in classes) else 0)
        weights = [
            weight(config, group.sizes, (group.users >= 0) & (group.users < everyone)).sum() for group in classes
        ]
        server = Server(
            round=state.round,
            items=items,
            clients=clients,
            cohort=cohort_size(PARTICIPATION(config), clients),
            population=jax.lax.psum(sum(weights), AXIS) if classes else jnp.zeros(()),
            shared=state.shared,
            messages={name: kind.shapes(items) for name, kind in layout.messages.items()},
            tables=layout.sent_tables,
            room=(0, 0),
            noisy=noisy,
            kept=state.parts,
            _stream=state.stream(NAMED),
            _noise=state.stream(NOISE),
        )
        history = jax.vmap(layout.broadcast)(with_past(state)) if state.past else None
        update = cls(layout, server, state, layout.broadcast(state.shared), state.client_stream(method), history)
        if layout.aggregator.keeps_uploads and classes:
            rooms = [-(-room_for(len(g.users), PARTICIPATION(config)) // g.chunk) * g.chunk for g in classes]
            rows = sum(room * update.width(group) for room, group in zip(rooms, classes, strict=True))
            update = replace(update, server=replace(server, room=(sum(rooms), rows)))
        for part in (*layout.transforms, *([layout.aggregator] if classes else []), *filter(None, [layout.attack])):
            part.server = update.server
            part.begin()
        return update

    def size_class(
        self, group: SizeClass, chosen: Array, own: ClientState, total: Any, add: Add
    ) -> tuple[ClientState, Any, Metrics]:
        """The new state of the `chosen`, the total with their uploads, and the sums of their measures."""
        # Under jit the clients' update is traced once, for its shapes and for the loop.
        update = jax.jit(jax.vmap(partial(self.client, group, self.stream.fold(group.users)), in_axes=(None, 0)))

        def chunk(slots: Array, carry: tuple[ClientState, Any, Array]) -> tuple[ClientState, Any, Array]:
            own, total, sums = carry
            samples, params, uploads, measures = update(own.private, slots)
            own = replace(own, private=self.layout.scatter(own.private, slots, samples.ids, params))
            own = replace(own, rounds=add_rows(own.rounds, slots, (uploads.weight > 0).astype(own.rounds.dtype)))
            if own.copy is not None:
                copy = LocalCopy(samples.ids, Layout.of(own.copy.params, params), own.copy.samples and samples)
                own = replace(own, copy=put(own.copy, slots, copy))
            return own, add(total, uploads, measures), sums + jnp.stack([measures[name] for name in names], axis=1)

        names = update.eval_shape(own.private, group.users[: group.chunk])[-1]
        start = own, total, jnp.zeros((group.chunk, len(names)))
        own, total, sums = for_chunks(chosen, group.chunk, chunk, start, STATIC(self.layout.config))
        own = replace(own, last_round=jnp.where(chosen, self.state.round, own.last_round))
        return own, total, dict(zip(names, sums.sum(axis=0), strict=True))

    def samples(self, group: SizeClass, stream: Stream, slot: Array) -> tuple[Samples, Array]:
        """The working set of the client in `slot`, and its number. A slot past the end is padding, with number -1."""
        method, real, items = self.layout.method, slot < len(group.users), self.server.items
        history, size, avoid, user = take((group.history, group.sizes, group.avoid, group.users), slot)
        negatives, user = NEGATIVES(method.config), jnp.where(real, user, -1)
        samples = draw_samples(stream.branch(SAMPLES), history, size * real, avoid, negatives, items, group.width)
        if method.whole_table:
            return with_other_rows(samples), user
        extra = jnp.asarray(
            method.extra_rows(Client(self.layout, self.server, samples, stream, user, take(group.ages, slot))),
            jnp.int32,
        )
        return with_extra_rows(samples, extra.ravel(), items) if extra.size else samples, user

    def width(self, group: SizeClass) -> int:
        """The rows of a working set."""
        if type(self.layout.method).extra_rows is Method.extra_rows or self._aims(group):
            return group.width
        return len(jax.eval_shape(lambda: self.samples(group, self.stream, jnp.int32(0)))[0].ids)

    def client(
        self, group: SizeClass, streams: Stream, private: Params, slot: Array
    ) -> tuple[Samples, Params, Upload, Metrics]:
        """One client's samples, new parameters, upload and measures."""
        layout, method, stream = self.layout, self.layout.method, take(streams, slot)
        samples, user = self._aimed(group, private, slot) if self._aims(group) else self.samples(group, stream, slot)
        stored = layout.gather(private, slot, samples.ids)
        arriving = partial(self._arriving, group.fake, stored)
        client = Client(layout, self.server, samples, stream, user, take(group.ages, slot), arriving)
        own = Layout.of(layout.own, stored)
        start = self._download(user, samples.ids) | own
        if group.fake and layout.attack:
            *result, state = layout.attack.forge(method, start, _attack_state(stored), client)
            stored = stored | {f"attack: {name}": x for name, x in state.items()}
        else:
            result = method.update(start, client)  # type: ignore[assignment]
        if not (isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(x, dict) for x in result)):
            raise InputError(f"{method.name}'s update must return two dictionaries: its parameters and its upload.")
        params, values = result[0], method.statistics(client) | result[1]
        expected = {name: kind.shapes(len(samples.ids)) for name, kind in layout.messages.items()}
        check_shapes(f"{method.name}'s parameter", Layout.of(own, params), own)
        check_shapes(f"{method.name}'s upload", values, expected)
        measured = {} if group.fake else scalars(f"{method.name}'s measure", method.measure(params, client))

        upload, stored = self._transformed(self._upload(client, values), stored, client, self._chain(group.fake))
        check_shapes("After the transforms, the upload", upload.values, expected)

        arrives = (user >= 0) & (upload.weight > 0)
        products = {name: client._factors(x) for name, x in upload.values.items() if layout.aggregator._takes_factors}
        values = upload.values | {name: (x.column, x.vector) for name, x in products.items() if x}
        dense = masked(arrives, {name: x for name, x in values.items() if name not in layout.sent_tables})
        ids = jnp.where(arrives & client.real, upload.ids, client.items)
        upload = Upload(
            values | dense, ids, upload.touched & (ids < client.items), masked(arrives, upload.weight), user
        )
        measures = (
            {"loss": jnp.zeros(()) if group.fake else client.loss(params)}
            | scalars("client.measures", client.measures)
            | measured
        )
        measures |= {"_arrived": arrives}
        measures = {name: x if name == "loss" else jax.lax.stop_gradient(x) for name, x in measures.items()}
        measures = {name: masked(arrives if name.startswith("_") else user >= 0, x) for name, x in measures.items()}
        return samples, stored | params, upload, measures

    def _download(self, user: Array, ids: Array) -> Params:
        if self.history is None:
            return self.layout.received(self.sent, self.state.shared, user, ids)
        lag = self.server.stream("delay").uniform(user) * (1 + DELAY(self.layout.config))
        return self.layout.received(self.history, self.state.shared, user, ids, lag.astype(jnp.int32))

    def _aims(self, group: SizeClass) -> bool:
        return bool(group.fake and self.layout.attack and self.layout.attack.width)

    def _aimed(self, group: SizeClass, private: Params, slot: Array) -> tuple[Samples, Array]:
        """The working set that a targeted attack names. Its one sample is the target."""
        (history, user, state), real = (
            take((group.history, group.users, _attack_state(private)), slot),
            slot < len(group.users),
        )
        ids = jnp.where(real, self.layout.attack.rows(history[0], state), self.server.items)  # type: ignore[union-attr]
        rows, one = jnp.zeros(1 + NEGATIVES(self.layout.config), jnp.int32), real.astype(jnp.int32)
        return Samples(ids.astype(jnp.int32), rows, 1.0 * (ids < self.server.items), one, one), jnp.where(
            real, user, -1
        )

    def _upload(self, client: Client, values: Params) -> Upload:
        tables = {name: client._scaled(jnp.asarray(values[name]), client.real) for name in self.layout.sent_tables}
        touched = client.counts > 0 if self.layout.whole_table else client.real
        return Upload(values | tables, client.ids, touched, client.weight, client.user)

    def _chain(self, fake: bool) -> Chain:
        """An attacker skips whatever runs on its own device."""
        chain = zip(self.layout.transforms, self.layout.states, strict=True)
        return [(transform, names) for transform, names in chain if transform.enforced or not fake]

    def _transformed(self, upload: Upload, stored: Params, client: Client, chain: Chain) -> tuple[Upload, Params]:
        """The upload after each `apply` and then each `decode`, and `stored` with the transforms' new state."""
        steps = [(x.apply, x, names) for x, names in chain] + [(x.decode, x, names) for x, names in chain[::-1]]
        for step, transform, names in steps:
            before = {name: stored[stored_as] for name, stored_as in names.items()}
            upload, state = step(upload, before, client)
            check_shapes(f"{transform.name}'s state", state, before)
            stored = stored | {stored_as: state[name] for name, stored_as in names.items()}
        return upload, stored

    def _arriving(self, fake: bool, stored: Params, client: Client, values: Params) -> Params:
        """A rehearsal of the transforms, which draw the same random numbers again for the real upload."""
        measures = dict(client.measures)
        chain = [(transform, names) for transform, names in self._chain(fake) if transform.remembered]
        upload = self._upload(client, self.layout.method.statistics(client) | values)
        upload, _ = self._transformed(upload, stored, client, chain)
        client.measures = measures
        return masked(upload.weight > 0, Layout.of(values, upload.values))
