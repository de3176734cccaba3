"""Find why a run diverged, by taking its last round again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.data import Dataset
from fedjax_rec.engine import BY_CLIENT, STATE_SPEC, Hyper, Simulator, State, jit_by_work, row_bytes
from fedjax_rec.engine.arrays import not_finite
from fedjax_rec.engine.watching import faults

from ..results.divergence import Divergence
from .programs import Advance, on_host, stretches

_GROWTH = 1e4  # a largest value that is this many times the start's has grown
_LOWEST_POWER = -128.0  # of 2, by which the rates are scaled
_BISECTIONS = 10
copied = jax.jit(lambda state: jax.tree.map(jnp.copy, state))


def state_before(round: int, advance: Advance, at_once: int, first: State, best: State | None) -> State:
    """The state with which that round began: from the `best` state if that is earlier, or else from the `first`."""
    state = first
    if best is not None and int(best.round) < round:
        # A best state has no probes, and nothing that the probes hold changes a parameter.
        clients = replace(
            best.clients, private=first.clients.private | best.clients.private, probes=first.clients.probes
        )
        state = copied(replace(best, clients=clients, probes=first.probes))
    for later, *_ in stretches(advance, state, int(state.round), round - 1, at_once):
        state = later
    return state


def diagnose(sim: Simulator, data: Dataset, advance: Advance, before: State, at_first: float) -> Divergence:
    """The round from `before` diverges. `at_first` is the `largest` value of the run's first state."""
    after, _ = advance(copied(before), 1)
    threshold = _GROWTH * max(at_first, 1)
    reached = largest(before)
    on_server = [name for name, x in after.shared.items() if not_finite(x) > not_finite(before.shared[name])]
    if reached < threshold:
        reached = max(reached, _largest_before_overflow(advance, before, sim.hyper))
    found = Divergence(
        round=int(before.round) + 1,
        stage="server" if on_server else "score",
        parameter=", ".join(on_server),
        grew_to=reached if reached >= threshold else None,
    )
    diverged = list(_diverged_clients(sim, before))
    if not diverged:
        return found
    number, stage, parameter = min(diverged)
    ids = sim.plan.clients_of(data).user_ids
    user = str(ids[number]) if number < len(ids) else None
    return replace(found, stage=stage, parameter=parameter, user=user, number=number, clients=len(diverged))


def largest(state: State) -> float:
    """The largest size of a finite number among the parameters."""
    return float(jit_by_work(_largest, 0)((state.shared, [own.private for own in state.populations])))


def _largest(tree: Any) -> jax.Array:
    leaves = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.array([0, *(jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(initial=0) for x in leaves)]).max()


def _largest_before_overflow(advance: Advance, before: State, hyper: Hyper) -> float:
    """Values can grow and overflow within one round. The highest rates that leave it finite then give huge values."""
    low = _LOWEST_POWER
    high = 0.0
    found = 0.0
    for _ in range(_BISECTIONS):
        power = (low + high) / 2
        lower = {name: x * 2**power for name, x in hyper.items() if name.endswith(".lr")}
        after, seen = advance(copied(before), 1, hyper | lower)
        seen = on_host(seen)
        if seen.spoilt[0] or not np.isfinite(seen.metrics["loss"][0]):
            high = power
        else:
            low = power
            found = max(found, largest(after))
    return found


def _diverged_clients(sim: Simulator, before: State) -> Iterator[tuple[int, str, str]]:
    """For each client with a number that is not finite: the client's number, the first such stage, and its names."""
    work = sim.rows * row_bytes(sim.plan.storage)
    numbers = [roster.data.number for roster in sim.rosters]
    flags, numbers = process_allgather((jit_by_work(_faults, work)(sim, before), numbers), tiled=True)
    for stages, users in zip(flags, numbers, strict=True):
        for slot in np.flatnonzero(np.any(jax.tree.leaves(stages), axis=0)):
            stage = next(x for x in ("local", "upload", "sent", "loss") if any(y[slot] for y in stages[x].values()))
            yield int(users[slot]), stage, ", ".join(name for name, x in stages[stage].items() if x[slot])


def _faults(sim: Simulator, state: State) -> Any:
    return sim.on_devices(faults, [STATE_SPEC], BY_CLIENT, sim.hyper, state)
