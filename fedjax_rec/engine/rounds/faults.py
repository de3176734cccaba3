"""Which clients of a round end with numbers that are not finite."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import Params, dense, masked, only, take
from ..batching.roster import Roster, SizeClass
from ..plans.plan import Plan
from .broadcast import Broadcast, broadcast
from .clients import clip_and_send, start_client, train_locally
from .cohorts import choose_cohort
from .opening import Round
from .state import State


def not_finite(tree: Any) -> Array:
    """How many of a pytree's numbers are NaN or infinite."""
    return sum(((~jnp.isfinite(x)).sum() for x in jax.tree.leaves(tree)), jnp.zeros((), int))


def faults(plan: Plan, rosters: Sequence[Roster], state: State) -> list[dict[str, Params]]:
    """For each roster, `[slots]` flags by name in each stage: `local`, `upload`, `sent` and `loss`."""
    round = Round(plan, state, rosters)
    sent = broadcast(plan, round.server)
    return [
        roster.gather(chosen, partial(_flags, round, sent, own.private))
        for roster, chosen, own in zip(rosters, choose_cohort(round), state.populations, strict=True)
    ]


def _flags(round: Round, sent: Broadcast, private: Params, group: SizeClass, slot: Array) -> dict[str, Params]:
    stream = round.server.streams.clients.fold(take(group.roster.data.number, slot))
    trained = train_locally(round, sent, start_client(round, group, private, slot, stream))
    result = clip_and_send(round, trained)
    storage = round.storage

    def flagged(values: Params, kinds: Params) -> Params:
        """Padding may hold anything."""
        real = {name: masked(trained.client.real, x) if kinds[name].by_item else x for name, x in dense(values).items()}
        return {name: not_finite(x) > 0 for name, x in real.items()}

    return {
        "local": flagged(only(storage.own, trained.params), storage),
        "upload": flagged(trained.upload, storage.messages),
        "sent": flagged(result.upload.values, storage.messages),
        "loss": flagged(only(["loss"], result.emitted[round.parts.index(round.measures)]["means"]), storage),
    }
