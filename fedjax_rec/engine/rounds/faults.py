"""Which clients of a round end with numbers that are not finite."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import Params, Stream, dense, masked, only
from ..batching.cohort import of_chosen
from ..batching.size_classes import SizeClass
from ..plans.plan import Plan
from .clients import begin_turn, finish_turn
from .cohorts import cohorts
from .opening import Round
from .state import State


def not_finite(tree: Any) -> Array:
    """How many of a pytree's numbers are NaN or infinite."""
    return sum(((~jnp.isfinite(x)).sum() for x in jax.tree.leaves(tree)), jnp.zeros((), int))


def faults(plan: Plan, classes: Sequence[SizeClass], state: State) -> list[dict[str, Params]]:
    """For each size class, `[clients]` flags by name in each stage: `local`, `upload`, `sent` and `loss`."""
    round = Round(plan, state, classes)
    found = []
    for group, chosen, own in zip(classes, cohorts(round), state.clients, strict=True):
        streams = round.server.streams.clients.fold(group.data.number)
        found.append(of_chosen(partial(_flags, round, group, streams, own.private), chosen, group.chunk))
    return found


def _flags(round: Round, group: SizeClass, streams: Stream, private: Params, slot: Array) -> dict[str, Params]:
    trained, outcome = finish_turn(round, begin_turn(round, group, streams, private, slot))
    storage = round.storage

    def spoilt(values: Params, kinds: Params) -> Params:
        """Padding may hold anything."""
        real = {name: masked(trained.client.real, x) if kinds[name].by_item else x for name, x in dense(values).items()}
        return {name: not_finite(x) > 0 for name, x in real.items()}

    return {
        "local": spoilt(only(storage.own, trained.local), storage),
        "upload": spoilt(trained.upload, storage.messages),
        "sent": spoilt(outcome.upload.values, storage.messages),
        "loss": {name: not_finite(x) > 0 for name, x in only(["loss"], outcome.measures).items()},
    }
