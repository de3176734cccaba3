"""One round of federated training, as each device runs it on its share of the clients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
from jax import Array
from optax import tree

from ..arrays import Params, only, without
from ..batching.roster import Roster
from ..interface import Probe, check_alike, check_shapes, overrides, pair, with_measures
from ..plans.plan import Plan
from .broadcast import broadcast
from .chunks import Collected, sum_over_cohort
from .clients import Sent, Start, clip_and_send, train_locally
from .cohorts import choose_cohort
from .opening import Round
from .probing import run_probes
from .state import State


class Played(NamedTuple):
    state: State
    metrics: Params
    by_user: Params  # the probes' values
    aggregate: Params  # all that a server sees if it sees no single upload


class Aggregated(NamedTuple):
    aggregate: Params  # for each message, something like its mean
    ready: Array  # whether the server is to step
    kept: Params  # the parts' new state


def run_round(plan: Plan, rosters: Sequence[Roster], state: State, probes: Sequence[Probe] = ()) -> Played:
    round = Round(plan, state, rosters)

    # 1. The server chooses the cohort, and broadcasts the shared parameters.
    cohort = choose_cohort(round)
    sent = broadcast(plan, round.server)

    def client_half(start: Start) -> Sent:
        # 2. Each client trains. By default it takes SAM steps on the item table, and then calibrates its buffer.
        trained = train_locally(round, sent, start)
        # 3. It clips its upload, and sends it.
        return clip_and_send(round, trained)

    collected = sum_over_cohort(round, cohort, client_half)

    # 4. Each upload has noise, by default Laplace. The noise of all is drawn at once, for their sum.
    total = round.privacy.add_noise(collected.total, collected.counts["honest"])

    # 5. The server aggregates the uploads, and steps on the shared parameters.
    aggregated = aggregate(round, total, collected)
    shared, optimizer = step_on_server(round, aggregated)

    after = replace(state, round=state.round + 1, shared=shared, optimizer=optimizer, kept=aggregated.kept)
    after = after.with_clients(*collected.populations)
    after, metrics, by_user = run_probes(round, probes, after, measure(round, collected, aggregated, shared))
    check_alike("What the parts and probes keep on the server", (after.kept, after.probes), (state.kept, state.probes))
    chex.assert_trees_all_equal_shapes_and_dtypes(after, state)
    return Played(after, metrics, by_user, aggregated.aggregate)


def aggregate(round: Round, total: Any, collected: Collected) -> Aggregated:
    """Each part updates its state from its sums, and the aggregator combines the uploads in its `total`."""
    kept = dict(round.state.kept)
    for part, sums in zip(round.parts, collected.sums, strict=True):
        kept |= part.as_kept(part.state if sums is None else part.update(sums))
    rule = round.aggregator
    combined, kept[rule.entry] = rule.conclude(total, kept[rule.entry])

    # The aggregate has every message, unless it is for `per_client` parameters. It may have more.
    expected = round.server.messages
    if round.storage.records and isinstance(combined, dict):
        expected = only(combined, expected)
    check_shapes(f"{rule.name}'s result", combined, expected, others=True)

    arrived = collected.counts["arrived"]
    if not (round.server.secret and rule.divides_by_expected):
        over_cohort = [name for name in expected if round.storage.messages[name].declared.over_cohort]
        combined = combined | tree.scale(arrived / round.server.cohort, only(over_cohort, combined))
    return Aggregated(combined, rule.ready(arrived, kept[rule.entry]), kept)


def step_on_server(round: Round, aggregated: Aggregated) -> tuple[Params, Any]:
    """The server's new parameters and optimiser state. Unless the aggregator is ready, they stay."""
    name = round.method.name
    before = round.state.shared, round.state.optimizer
    result = round.method.server_update(round.plan.with_given(before[0]), before[1], aggregated.aggregate)
    shared, optimizer = pair(f"{name}'s server_update", result, "the shared parameters and the server's state")
    stepped = without(round.storage.given, shared) if isinstance(shared, dict) else shared, optimizer
    check_shapes(f"What {name}'s server_update returns as its parameters", stepped[0], before[0])
    check_alike(f"{name}'s server state", stepped[1], before[1])
    after = tree.where(aggregated.ready, stepped, before)
    check_alike(f"What {name} shares", after[0], before[0])
    return after


def measure(round: Round, collected: Collected, aggregated: Aggregated, shared: Params) -> Params:
    """The round's row of the history. `shared` are the server's new parameters."""
    metrics = round.measures.columns(collected.counts)
    for part, sums in zip(round.parts, collected.sums, strict=True):
        metrics = with_measures(metrics, f"{part.name}'s metrics", {} if sums is None else part.metrics(sums))
    if overrides(round.aggregator, "ready"):
        metrics = with_measures(metrics, round.aggregator.name, {"stepped": jnp.asarray(aggregated.ready, int)})
    measured = round.method.measure_server(round.state.shared, shared)
    return with_measures(metrics, f"{round.method.name}'s measure_server", measured)
