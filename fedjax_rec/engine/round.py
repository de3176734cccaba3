"""One round, as one device runs it: its share of the cohort, a sum over devices, the server's step."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine.blocks import gather_private, gather_shared, masked, put, scatter_private, take
from fedjax_rec.engine.client import NEGATIVES, Client
from fedjax_rec.engine.cohort import cohort_size, for_chunks, in_cohort
from fedjax_rec.engine.devices import AXIS
from fedjax_rec.engine.method import Method, Params
from fedjax_rec.engine.probes import Probe
from fedjax_rec.engine.probing import merged, run_probes
from fedjax_rec.engine.random import Stream
from fedjax_rec.engine.samples import Samples, draw_samples, with_other_rows
from fedjax_rec.engine.server import Totals, add_uploads, no_totals, server_step, weight
from fedjax_rec.engine.size_classes import SizeClass
from fedjax_rec.engine.state import COHORT, NOISE, ClientState, LocalCopy, State
from fedjax_rec.errors import InputError
from fedjax_rec.privacy import clip_l1

Metrics = dict[str, Array]


def run_round(
    method: Method, probes: tuple[Probe, ...], classes: tuple[SizeClass, ...], clients: int, items: int, state: State
) -> tuple[State, Metrics]:
    size = cohort_size(method.config["participation"], clients)
    users = [group.users for group in classes]
    cohort = in_cohort(state.stream(COHORT), jnp.concatenate(users), size, clients)
    cohorts = jnp.split(cohort, list(accumulate(map(len, users[:-1]))))
    visit = _Visit(method, items, state, state.client_stream(method))

    totals, measures, visited = no_totals(method, state.shared, items), [], []
    for group, chosen, own in zip(classes, cohorts, state.clients, strict=True):
        own, totals, sums = visit.size_class(group, chosen, own, totals)
        visited.append(own)
        measures.append(sums)
    totals, sums = jax.lax.psum((totals, jax.tree.map(lambda *parts: sum(parts), *measures)), AXIS)
    if method.config.get("server.average") == "population":
        everyone = sum(weight(method, group.sizes, group.users >= 0).sum() for group in classes)
        totals = replace(totals, weight=jax.lax.psum(everyone, AXIS))

    shared, optimizer = server_step(method, state.shared, state.optimizer, totals, size, state.stream(NOISE).key())
    tables = {name: x.at[state.round % len(x)].set(state.shared[name]) for name, x in state.tables.items()}
    after = replace(
        state, round=state.round + 1, shared=shared, optimizer=optimizer, tables=tables, clients=tuple(visited)
    )
    after, probed = run_probes(method, probes, classes, items, state, after)
    means = {"cohort": size} | {name: total / size for name, total in sums.items()}
    return after, merged(merged(means, method.measure_server(state.shared, shared)), probed)


@dataclass(frozen=True)
class _Visit:
    """The clients' half of a round."""

    method: Method
    items: int
    state: State
    stream: Stream

    def size_class(
        self, group: SizeClass, chosen: Array, own: ClientState, totals: Totals
    ) -> tuple[ClientState, Totals, Metrics]:
        declared = self.method.parameters()
        # Under jit the clients' update is traced once, for its shapes and for the loop.
        update = jax.jit(jax.vmap(partial(self.client, group, self.stream.fold(group.users)), in_axes=(None, 0)))

        def chunk(slots: Array, carry: tuple[ClientState, Totals, Array]) -> tuple[ClientState, Totals, Array]:
            own, totals, sums = carry
            samples, params, uploads, weights, measures = update(own.private, slots)
            own = replace(own, private=scatter_private(declared, own.private, slots, samples.ids, params))
            if own.copy is not None:
                copy = LocalCopy(
                    samples.ids, {name: params[name] for name in own.copy.params}, own.copy.samples and samples
                )
                own = replace(own, copy=put(own.copy, slots, copy))
            totals = add_uploads(self.method, totals, uploads, weights, samples)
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
        method, config, declared = self.method, self.method.config, self.method.parameters()
        real = slot < len(group.users)
        stream, history, size, avoid = take((streams, group.history, group.sizes, group.avoid), slot)
        samples = draw_samples(
            stream.branch(NEGATIVES),
            history,
            size * real,
            avoid,
            config["client.negatives"],
            self.items,
            group.width,
        )
        samples = with_other_rows(samples) if method.whole_table else samples
        client = Client(method, samples, stream, self.state.round, self.items)
        params = gather_shared(declared, self.state.shared, samples.ids)
        params, upload = method.update(params | gather_private(declared, private, slot, samples.ids), client)
        if set(upload) != set(self.state.shared):
            raise InputError(
                f"{method.name} uploads {sorted(upload)}, but its shared parameters are {sorted(self.state.shared)}."
            )
        measures = {"loss": client.loss(params)} | client.measures | method.measure(params, client)

        share = weight(method, size, real)
        if upload:
            bound = config["privacy.clip"]
            upload = {n: masked(samples.ids < self.items if declared[n].rows else real, x) for n, x in upload.items()}
            upload, norm = clip_l1(upload, bound)
            upload = jax.tree.map(lambda x: share * x, upload)
            measures |= {"upload_norm": norm, "clipped": (bound > 0) & (norm > bound)}
        return samples, params, upload, share, masked(real, measures)
