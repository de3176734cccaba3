"""One round, as one device runs it: its share of the cohort, a sum over devices, the server's step."""

from dataclasses import replace
from itertools import accumulate

import jax
import jax.numpy as jnp

from fedjax_rec.engine.batching.cohort import PARTICIPATION, cohort_size, in_cohort
from fedjax_rec.engine.batching.devices import AXIS
from fedjax_rec.engine.batching.size_classes import SizeClass
from fedjax_rec.engine.client_update import ClientUpdate, Metrics
from fedjax_rec.engine.interface.method import Method
from fedjax_rec.engine.norms import QUANTILES, norm_quantiles
from fedjax_rec.engine.probes.probe import Probe
from fedjax_rec.engine.probes.probing import merged, run_probes
from fedjax_rec.engine.server import AVERAGE, Totals, no_totals, server_step, weight, with_noise
from fedjax_rec.engine.state import COHORT, NOISE, ClientState, State


def run_round(
    method: Method, classes: tuple[SizeClass, ...], state: State, probes: tuple[Probe, ...], clients: int, items: int
) -> tuple[State, Metrics]:
    updated, totals, metrics = collect(method, classes, clients, items, state)
    shared, optimizer = server_step(method, state.shared, state.optimizer, totals)
    tables = {name: x.at[state.round % len(x)].set(state.shared[name]) for name, x in state.tables.items()}
    after = replace(state, round=state.round + 1, shared=shared, optimizer=optimizer, tables=tables, clients=updated)
    after, probed = run_probes(method, probes, classes, items, state, after)
    return after, merged(merged(metrics, method.measure_server(state.shared, shared)), probed)


def collect(
    method: Method, classes: tuple[SizeClass, ...], clients: int, items: int, state: State
) -> tuple[tuple[ClientState, ...], Totals, Metrics]:
    """The clients' new state, the noisy sum of the cohort's uploads, and the cohort's measures."""
    size = cohort_size(PARTICIPATION(method.config), clients)
    users = [group.users for group in classes]
    cohort = in_cohort(state.stream(COHORT), jnp.concatenate(users), size, clients)
    cohorts = jnp.split(cohort, list(accumulate(map(len, users[:-1]))))
    update = ClientUpdate.of(method, items, state)

    totals, measures, updated = no_totals(method, state.shared, items), [], []
    for group, chosen, own in zip(classes, cohorts, state.clients, strict=True):
        own, totals, sums = update.size_class(group, chosen, own, totals)
        updated.append(own)
        measures.append(sums)
    names = list(measures[0])
    totals, sums = jax.lax.psum((totals, sum(jnp.stack([part[name] for name in names]) for part in measures)), AXIS)
    if AVERAGE(method.config) == "population":
        everyone = sum(weight(method, group.sizes, group.users >= 0).sum() for group in classes)
        totals = replace(totals, weight=jax.lax.psum(everyone, AXIS))

    metrics = {"cohort": size} | dict(zip(names, sums / size, strict=True))
    if totals.norms is not None:
        metrics |= {f"upload_norm_q{q}": x for q, x in zip(QUANTILES, norm_quantiles(totals.norms), strict=True)}
    return tuple(updated), with_noise(method, totals, size, state.stream(NOISE).key()), metrics
