"""The state before the first round."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from ..arrays import Params, for_each, only
from ..batching.size_classes import SizeClass
from ..interface import COHORT_RULE, COUNTS, Probe
from ..plans.plan import Plan
from .opening import Round
from .state import RULE, ClientState, LocalCopy, State, first_stream


def initial_state(
    plan: Plan, classes: Sequence[SizeClass], seed: Array, given: Params, probes: Sequence[Probe]
) -> State:
    """`given` are shared parameters that are not to be drawn."""
    storage = plan.storage
    stream = first_stream(seed)
    shared = {name: kind.first(stream, plan.items, given) for name, kind in storage.shared.items()}
    records = {
        name: for_each(plan.clients, kind.first(stream, plan.items, given)) for name, kind in storage.records.items()
    }
    delay = plan.config["network.delay"]
    tables = tree.zeros_like(only(storage.tables, shared))
    state = State(
        round=jnp.zeros((), jnp.int32),
        seed=seed,
        shared=shared | records,
        optimizer=plan.method.server_state(shared | records),
        old_tables=for_each(plan.old_tables, tables) if plan.old_tables else {},
        probes=tuple(probe.server_memory(plan.items) for probe in probes),
        clients=(),
        past=for_each(delay, shared) if delay else {},
        kept=_kept(plan),
    )
    round = Round(plan, state)
    everyone = [group.data for group in classes]
    private = {name: kind.initial(stream, plan.items, everyone, given) for name, kind in storage.private.items()}

    def clients(i: int, group: SizeClass) -> ClientState:
        own = {name: values[i] for name, values in private.items()}
        for name, kind in storage.of_populations[group.population].items():
            [own[name]] = kind.initial(stream, plan.items, [group.data], given)
        has_copy = (plan.old_tables or probes) and not group.guests
        each = ClientState(
            private={},
            rounds=jnp.zeros((), jnp.int32),
            last_round=jnp.full((), -1, jnp.int32),
            copy=_blank_copy(round, group, shared, bool(probes)) if has_copy else None,
            probes=tuple(probe.client_memory(group.data.longest) for probe in probes),
        )
        return replace(for_each(group.slots, each), private=own | group.fitted)

    kept = state.kept | {RULE: round.aggregator().init()}
    return replace(state, clients=tuple(clients(*pair) for pair in enumerate(classes)), kept=kept)


def _kept(plan: Plan) -> Params:
    """What the parts keep on the server at the start, but for the aggregator."""
    kept = {name: x for transform in plan.transforms for name, x in transform.server_state().items()}
    kept[COHORT_RULE] = plan.cohort.server_state(tree.zeros_like(plan.storage.report))
    if plan.sampler.needs_counts:
        kept[COUNTS] = jnp.zeros(plan.items)
    return kept


def _blank_copy(round: Round, group: SizeClass, shared: Params, with_samples: bool) -> LocalCopy:
    samples = tree.zeros_like(round.sample_shapes(group))
    params = tree.zeros_like(only(shared, jax.eval_shape(round.download, jnp.int32(0), samples.ids)))
    return LocalCopy(ids=samples.ids, params=params, samples=samples if with_samples else None)
