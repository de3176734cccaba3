"""One round, as one device runs it:

cohort → broadcast → for each chunk (download, update, upload transforms, add) → merge → conclude → server_update
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from optax import tree

from ..arrays import Params, add_rows, call, only, put, without
from ..batching.cohort import for_chunks
from ..batching.size_classes import SizeClass
from ..interface import COHORT_RULE, COUNTS, Aggregator, Probe, check_alike, check_shapes, pair, with_measures
from ..machine.devices import AXIS
from ..plans.plan import Plan
from .clients import Outcome, update_client
from .cohorts import cohorts
from .norms import NORM, count_norms, no_norms, norm_quantiles
from .opening import Round
from .probing import run_probes
from .state import RULE, ClientState, LocalCopy, State


class Totals(NamedTuple):
    """What all chunks add to."""

    aggregator: Any
    arrived: Array
    norms: Array  # a histogram of the uploads' norms before the clip
    counts: Array | None  # [items], of the histories of those who were heard, if the sampler asks


class Collected(NamedTuple):
    state: State  # with the clients' and the parts' new state
    aggregate: Params
    ready: Array  # whether the server is to step
    metrics: Params


def run_round(
    plan: Plan, classes: Sequence[SizeClass], state: State, probes: Sequence[Probe]
) -> tuple[State, Params, Params]:
    """The new state, the metrics, and the probes' values by user."""
    round = Round(plan, state, classes)
    collected = collect(round)
    shared, optimizer = _server_step(round, collected)
    after = replace(
        collected.state,
        round=state.round + 1,
        shared=shared,
        optimizer=optimizer,
        old_tables={name: x.at[state.round % len(x)].set(state.shared[name]) for name, x in state.old_tables.items()},
        past=jax.tree.map(lambda x: x[:-1], state.with_past()),
    )
    measured = plan.method.measure_server(state.shared, shared)
    metrics = with_measures(collected.metrics, f"{plan.method.name}'s measure_server", measured)
    after, metrics, by_user = run_probes(round, probes, after, metrics)
    check_alike("What the parts and probes keep on the server", (after.kept, after.probes), (state.kept, state.probes))
    chex.assert_trees_all_equal_shapes_and_dtypes(after, state)
    return after, metrics, by_user


def _server_step(round: Round, collected: Collected) -> tuple[Params, Any]:
    """The server's new parameters and state. Unless the aggregator is ready, they stay."""
    name = round.method.name
    before = round.state.shared, round.state.optimizer
    result = round.method.server_update(round.plan.with_given(before[0]), before[1], collected.aggregate)
    shared, optimizer = pair(f"{name}'s server_update", result, "the shared parameters and the server's state")
    stepped = without(round.storage.given, shared) if isinstance(shared, dict) else shared, optimizer
    check_shapes(f"What {name}'s server_update returns as its parameters", stepped[0], before[0])
    check_alike(f"{name}'s server state", stepped[1], before[1])
    after = tree.where(collected.ready, stepped, before)
    check_alike(f"What {name} shares", after[0], before[0])
    return after


def collect(round: Round) -> Collected:
    """All of a round that comes before the server's step."""
    state = round.state
    aggregator = round.aggregator()
    no_counts = jnp.zeros(round.plan.items, jnp.int32) if round.plan.sampler.needs_counts else None
    totals = Totals(aggregator=aggregator.zero(), arrived=jnp.zeros((), int), norms=no_norms(), counts=no_counts)
    clients = []
    of_users = []  # for each size class: how many were chosen, and the sums of their measures and side values
    for group, chosen, own in zip(round.classes, cohorts(round), state.clients, strict=True):
        own, totals, sums = _size_class(round, aggregator, group, chosen, own, totals)
        clients.append(own)
        if not group.guests:
            of_users.append((chosen.sum(), sums))
    summed = jax.tree.map(lambda *xs: sum(xs), *of_users), totals.arrived, totals.norms, totals.counts
    (cohort, (measures, side)), arrived, norms, counts = jax.lax.psum(summed, AXIS)

    aggregate, rule_state = aggregator.conclude(aggregator.merge(totals.aggregator), state.kept[RULE])
    aggregate = _checked(round, aggregator, aggregate, arrived)
    kept = state.kept | {RULE: rule_state} | _kept(round, side, counts)

    metrics = {name: x / jnp.maximum(cohort, 1) for name, x in measures.items()}
    if NORM in measures:
        metrics = with_measures(metrics, "The clip", norm_quantiles(norms))
    metrics |= {"cohort": cohort, "arrived": arrived}
    ready = aggregator.ready(arrived, rule_state)
    if type(aggregator).ready is not Aggregator.ready:
        metrics = with_measures(metrics, aggregator.name, {"stepped": jnp.asarray(ready, int)})
    return Collected(replace(state, clients=tuple(clients), kept=kept), aggregate, ready, metrics)


def _kept(round: Round, side: Params, counts: Array | None) -> Params:
    """The new state of the cohort's rule, of the sampler and of the transforms."""
    server = round.server
    kept = {COHORT_RULE: round.cohort.server_update(side.get(COHORT_RULE, {}))}
    if counts is not None:
        kept[COUNTS] = server.kept[COUNTS] + counts
    if server.secret:
        side = side | {"arrived": round.plan.config["participation"] * server.clients}
    for transform in round.transforms:
        kept |= transform.server_update(side)
    return kept


def _checked(round: Round, aggregator: Aggregator, aggregate: Params, arrived: Array) -> Params:
    """The aggregate has every message, unless it is for `per_client` parameters. It may have more."""
    expected = round.server.messages
    if round.storage.records and isinstance(aggregate, dict):
        expected = only(aggregate, expected)
    check_shapes(f"{aggregator.name}'s result", aggregate, expected, others=True)
    if round.server.secret and aggregator.divides_by_expected:
        return aggregate
    over_cohort = [name for name in expected if round.storage.messages[name].declared.over_cohort]
    return aggregate | tree.scale(arrived / round.server.cohort, only(over_cohort, aggregate))


def _size_class(
    round: Round, aggregator: Aggregator, group: SizeClass, chosen: Array, own: ClientState, totals: Totals
) -> tuple[ClientState, Totals, Any]:
    """The new state of the `chosen`, the totals with their uploads, and the sums of their measures and side values."""
    streams = round.server.streams.clients.fold(group.data.number)
    # Under jit the clients' update is traced once, for its shapes and for the loop.
    update = jax.jit(jax.vmap(partial(update_client, round, group, streams), in_axes=(None, 0)))

    def visit(slots: Array, carry: tuple[ClientState, Totals, Array]) -> tuple[ClientState, Totals, Array]:
        own, totals, sums = carry
        outcome = update(own.private, slots)
        uploads = outcome.upload
        chex.assert_shape([uploads.weight, uploads.user], slots.shape)
        chex.assert_equal_shape([uploads.ids, uploads.touched, outcome.samples.ids])
        totals = Totals(
            aggregator=call(aggregator, "add", totals.aggregator, uploads),
            arrived=totals.arrived + (uploads.weight > 0).sum(),
            norms=count_norms(totals.norms, outcome.measures.get(NORM), uploads.user >= 0),
            counts=None if totals.counts is None else _counted(totals.counts, outcome),
        )
        return _stored(round, own, slots, outcome), totals, sums + _in_one_array((outcome.measures, uploads.side))

    example = update.eval_shape(own.private, group.data.number[: group.chunk])
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), (example.measures, example.upload.side))
    zeros, unpack = ravel_pytree(blank)
    start = own, totals, jnp.zeros((group.chunk, len(zeros)), zeros.dtype)
    own, totals, sums = for_chunks(chosen, group.chunk, visit, start, round.plan.config["engine.static_loops"])
    own = replace(own, last_round=jnp.where(chosen, round.state.round, own.last_round))
    return own, totals, unpack(sums.sum(axis=0))


def _counted(counts: Array, outcome: Outcome) -> Array:
    heard = jax.vmap(lambda samples: samples.positive)(outcome.samples) & (outcome.upload.weight > 0)[:, None]
    return add_rows(counts, outcome.samples.ids, heard.astype(counts.dtype))


def _in_one_array(values: Any) -> Array:
    """`[clients, numbers]`, so that one kernel adds them all."""
    return jax.vmap(lambda x: ravel_pytree(x)[0])(values)


def _stored(round: Round, own: ClientState, slots: Array, outcome: Outcome) -> ClientState:
    """A size class's state, with what a chunk of its clients have learnt."""
    samples = outcome.samples
    copy = own.copy
    if copy is not None:
        new = LocalCopy(ids=samples.ids, params=only(copy.params, outcome.params), samples=copy.samples and samples)
        copy = put(copy, slots, new)
    private = round.storage.scatter(own.private, slots, samples.ids, outcome.params)
    rounds = add_rows(own.rounds, slots, (outcome.upload.weight > 0).astype(own.rounds.dtype))
    return replace(own, private=private, rounds=rounds, copy=copy)
