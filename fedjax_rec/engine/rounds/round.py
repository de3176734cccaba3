"""One round, as one device runs it:

cohort → broadcast → for each chunk (download, update, upload transforms, add) → merge → finish → server_update
"""

from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fedjax_rec.engine.batching.cohort import PARTICIPATION, in_cohort
from fedjax_rec.engine.batching.size_classes import SizeClass, honest
from fedjax_rec.engine.interface.contracts import check_shapes, scalars
from fedjax_rec.engine.interface.method import Method, Params
from fedjax_rec.engine.interface.parts import Upload
from fedjax_rec.engine.interface.probe import Probe
from fedjax_rec.engine.machine.devices import AXIS
from fedjax_rec.engine.network import SHARE, fake_clients
from fedjax_rec.engine.rounds.clients import ClientUpdate, Metrics, with_past
from fedjax_rec.engine.rounds.norms import QUANTILES, count_norms, no_norms, norm_quantiles
from fedjax_rec.engine.rounds.probing import merged, run_probes
from fedjax_rec.engine.rounds.state import COHORT, State


class Totals(NamedTuple):
    aggregator: Any
    arrived: Array
    norms: Array  # a histogram of the uploads' norms before the clip


def run_round(
    method: Method, classes: tuple[SizeClass, ...], state: State, probes: tuple[Probe, ...], clients: int, items: int
) -> tuple[State, Metrics]:
    update = ClientUpdate.of(method, classes, clients, items, state)
    after, aggregate, metrics = collect(update, classes)
    stepped = method.server_update(state.shared, state.optimizer, aggregate)
    check_shapes(f"{method.name}'s new shared parameter", stepped[0], state.shared)
    shared, optimizer = jax.tree.map(
        lambda new, old: jnp.where(metrics["arrived"] > 0, new, old), tuple(stepped), (state.shared, state.optimizer)
    )
    tables = {name: x.at[state.round % len(x)].set(state.shared[name]) for name, x in state.tables.items()}
    past = jax.tree.map(lambda x: x[:-1], with_past(state))
    after = replace(after, round=state.round + 1, shared=shared, optimizer=optimizer, tables=tables, past=past)
    after, probed = run_probes(update, probes, classes, after)
    measured = scalars(f"{method.name}'s measure_server", method.measure_server(state.shared, shared))
    return after, merged(merged(metrics, measured), probed)


def collect(update: ClientUpdate, classes: tuple[SizeClass, ...]) -> tuple[State, Params, Metrics]:
    """The state with the clients' new parts, the aggregate of the uploads, and the cohort's measures."""
    state, server, rule = update.state, update.server, update.layout.aggregator
    cohorts = _cohorts(update, classes)

    def add(totals: Totals, uploads: Upload, measures: Metrics) -> Totals:
        norms = measures.get("upload_norm")
        real = (uploads.user >= 0) & (uploads.user < server.clients)
        histogram = totals.norms if norms is None else count_norms(totals.norms, norms, real)
        return Totals(rule.add(totals.aggregator, uploads), totals.arrived + (uploads.weight > 0).sum(), histogram)

    totals, measures, clients = Totals(rule.zero(), jnp.zeros((), int), no_norms()), [], []
    for group, chosen, own in zip(classes, cohorts, state.clients, strict=True):
        own, totals, sums = update.size_class(group, chosen, own, totals, add)
        clients.append(own)
        measures.append(sums)
    names, count = list(measures[0]), len(honest(classes))
    stacked = sum(jnp.stack([part[name] for name in names]) for part in measures[:count])
    drawn = sum(mask.sum() for mask in cohorts[:count])
    summed, chosen, arrived, norms = jax.lax.psum((stacked, drawn, totals.arrived, totals.norms), AXIS)
    aggregate = rule.finish(rule.merge(totals.aggregator))
    check_shapes(f"{rule.name}'s result", update.layout.of(server.messages, aggregate), server.messages)

    for name, kind in update.layout.messages.items():
        if kind.declared.over_cohort:
            aggregate = aggregate | {name: optax.tree.scale(arrived / server.cohort, aggregate[name])}

    sums = dict(zip(names, summed, strict=True))
    kept = {name: x for transform in update.layout.transforms for name, x in transform.server_update(sums).items()}
    metrics = {"cohort": chosen} | {
        name: x / jnp.maximum(chosen, 1) for name, x in sums.items() if not name.startswith("_")
    }
    if "upload_norm" in names:
        metrics |= {f"upload_norm_q{q}": x for q, x in zip(QUANTILES, norm_quantiles(norms), strict=True)}
    return replace(state, clients=tuple(clients), parts=state.parts | kept), aggregate, metrics | {"arrived": arrived}


def _cohorts(update: ClientUpdate, classes: tuple[SizeClass, ...]) -> list[Array]:
    """Who of each size class takes part. Fake clients are chosen apart, so the honest cohort is the plain run's."""
    server, config = update.server, update.layout.config
    users = [group.users for group in honest(classes)]
    cohort = in_cohort(update.state.stream(COHORT), jnp.concatenate(users), server.cohort, server.clients)
    masks = jnp.split(cohort, list(accumulate(map(len, users[:-1]))))
    for i, group in enumerate(classes):
        if group.fake:
            count, number = fake_clients(SHARE(config), server.clients), group.users - server.clients
            size = jnp.round(PARTICIPATION(config) * count)
            masks.append(in_cohort(server.stream("fake clients"), number, size, count) & (number < count))
        elif group.chances is not None:
            masks[i] &= server.stream("chances").uniform(group.users) < group.chances
    return masks
