"""The probes' visit to the cohort, on the local copies that the round has just stored."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import Params, only, put, take
from ..batching.cohort import for_chunks
from ..batching.size_classes import SizeClass, of_users
from ..interface import Probe, Survey, Values, View, with_measures
from ..machine.devices import AXIS
from .opening import Round
from .state import ClientState, State

Seen = tuple[list[Values], list[Values]]  # each probe's values, and its memory
_COLUMNS = ("round", "user", "history")  # that the clients' table begins with


def run_probes(round: Round, probes: Sequence[Probe], after: State, metrics: Values) -> tuple[State, Values, Values]:
    """`after` with the probes' new memory, `metrics` with their scalars, and their `[clients]` values by user."""
    classes = of_users(round.classes)
    owns = after.clients[: len(classes)]
    client_memory = [list(own.probes) for own in owns]
    server_memory = list(after.probes)
    by_user: Values = {}
    # Probes that look at the same rounds share one visit.
    for every in sorted({probe.every for probe in probes}):
        due = [i for i, probe in enumerate(probes) if probe.every == every]
        seen = []
        for group, own, memory in zip(classes, owns, client_memory, strict=True):
            look = partial(_look, round, [probes[i] for i in due], after.shared, group, own)
            chosen = (own.last_round == round.state.round) & (after.round % every == 0)
            values, remembered = _visit(look, chosen, group.chunk, [memory[i] for i in due])
            seen.append(dict(zip(due, values, strict=True)))
            for i, new in zip(due, remembered, strict=True):
                memory[i] = new
        for i in due:
            survey = Survey(
                round.method,
                round.state.shared,
                after.shared,
                [group.data for group in classes],
                [values[i] for values in seen],
                [memory[i] for memory in client_memory],
            )
            scalars, server_memory[i] = probes[i].summarise(survey, server_memory[i])
            metrics = with_measures(metrics, "A probe", scalars)
            for name, column in _by_user(survey, classes, seen[0][i], round.plan.clients).items():
                by_user[_unused(name, by_user)] = column
    users = tuple(replace(own, probes=tuple(memory)) for own, memory in zip(owns, client_memory, strict=True))
    return replace(after, clients=users + after.clients[len(users) :], probes=tuple(server_memory)), metrics, by_user


def _by_user(survey: Survey, classes: Sequence[SizeClass], example: Values, clients: int) -> Values:
    """Of a probe's values, those that are one number for each client."""
    users = jax.lax.all_gather(jnp.concatenate([group.data.number for group in classes]), AXIS, tiled=True)
    scalars = [name for name, x in example.items() if getattr(x, "ndim", None) == 1]
    return {name: put(jnp.full(clients, jnp.nan), users, survey.clients(name)) for name in scalars}


def _unused(name: str, known: Values) -> str:
    """`name`, with a number after it if a column of the clients' table has it already."""
    names = (name, *(f"{name}_{i}" for i in range(2, len(known) + 3)))
    return next(x for x in names if x not in known and x not in _COLUMNS)


def _visit(look: partial[Seen], chosen: Array, chunk: int, memory: list[Values]) -> Seen:
    look_at_chunk = jax.jit(jax.vmap(look))

    def visit(slots: Array, seen: Seen) -> Seen:
        return put(seen, slots, look_at_chunk(slots, take(seen[1], slots)))

    example = jnp.zeros(chunk, jnp.int32)
    shapes, _ = look_at_chunk.eval_shape(example, take(memory, example))
    unseen = jax.tree.map(lambda shape: jnp.full((len(chosen), *shape.shape[1:]), jnp.nan), shapes)
    return for_chunks(chosen, chunk, visit, (unseen, memory))


def _look(
    round: Round,
    probes: list[Probe],
    shared: Params,
    group: SizeClass,
    own: ClientState,
    slot: Array,
    memory: list[Values],
) -> Seen:
    data = take(group.data, slot)
    copy = take(own.copy, slot)
    private = round.storage.gather(only(round.storage.own, own.private), slot, copy.ids)
    view = View(
        method=round.method,
        client=round.client(data, copy.samples),
        local=private | round.download(data.number, copy.ids) | copy.params,
        server=private | round.download(data.number, copy.ids, shared),
        history_rows=data.longest,
    )
    seen = [probe.look(view, remembered) for probe, remembered in zip(probes, memory, strict=True)]
    values = jax.tree.map(lambda x: jnp.asarray(x, float), [values for values, _ in seen])
    return values, [remembered for _, remembered in seen]
