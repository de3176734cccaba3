"""The probes' visit to the cohort, on the local copies that the round has just stored."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine.arrays.blocks import put, take
from fedjax_rec.engine.batching.cohort import for_chunks
from fedjax_rec.engine.batching.size_classes import SizeClass, honest
from fedjax_rec.engine.interface.client import Client
from fedjax_rec.engine.interface.method import Params
from fedjax_rec.engine.interface.probe import Probe, Survey, Values, View
from fedjax_rec.engine.rounds.clients import ClientUpdate
from fedjax_rec.engine.rounds.state import ClientState, State
from fedjax_rec.errors import InputError

Seen = tuple[list[Values], list[Values]]  # each probe's values, and its memory


def run_probes(
    update: ClientUpdate, probes: Sequence[Probe], classes: Sequence[SizeClass], after: State
) -> tuple[State, Values]:
    """`after` with the probes' new memory, and their scalars."""
    method, before, items = update.layout.method, update.state, update.server.items
    classes = honest(classes)
    owns, fakes = after.clients[: len(classes)], after.clients[len(classes) :]
    client_memory = [list(own.probes) for own in owns]
    server_memory = list(after.probes)
    metrics: Values = {}
    # Probes that look at the same rounds share one visit.
    for every in sorted({probe.every for probe in probes}):
        due = [i for i, probe in enumerate(probes) if probe.every == every]
        seen = []
        for group, own, memory in zip(classes, owns, client_memory, strict=True):
            look = partial(_look, update, [probes[i] for i in due], after.shared, group, own)
            chosen = (own.last_round == before.round) & (after.round % every == 0)
            values, remembered = _visit(look, chosen, group.chunk, [memory[i] for i in due])
            seen.append(dict(zip(due, values, strict=True)))
            for i, new in zip(due, remembered, strict=True):
                memory[i] = new
        for i in due:
            found = [values[i] for values in seen], [memory[i] for memory in client_memory]
            survey = Survey(method, before.shared, after.shared, items, classes, *found)
            scalars, server_memory[i] = probes[i].summarise(survey, server_memory[i])
            metrics = merged(metrics, scalars)
    clients = tuple(replace(own, probes=tuple(m)) for own, m in zip(owns, client_memory, strict=True))
    return replace(after, clients=clients + fakes, probes=tuple(server_memory)), metrics


def merged(metrics: Values, more: Values) -> Values:
    for name in more.keys() & {"round", *metrics}:
        raise InputError(f"Two measures are both called {name!r}. Give yours another name.")
    return metrics | more


def _visit(look: partial[Seen], chosen: Array, chunk: int, memory: list[Values]) -> Seen:
    look_at_chunk = jax.jit(jax.vmap(look))

    def visit(slots: Array, seen: Seen) -> Seen:
        return put(seen, slots, look_at_chunk(slots, take(seen[1], slots)))

    example = jnp.zeros(chunk, jnp.int32)
    shapes, _ = look_at_chunk.eval_shape(example, take(memory, example))
    unseen = jax.tree.map(lambda shape: jnp.full((len(chosen), *shape.shape[1:]), jnp.nan), shapes)
    return for_chunks(chosen, chunk, visit, (unseen, memory))


def _look(
    update: ClientUpdate,
    probes: list[Probe],
    shared: Params,
    group: SizeClass,
    own: ClientState,
    slot: Array,
    memory: list[Values],
) -> Seen:
    layout, (copy, user) = update.layout, take((own.copy, group.users), slot)
    client = Client(layout, update.server, copy.samples, update.stream.fold(user), user, take(group.ages, slot))
    private = layout.gather(layout.of(layout.own, own.private), slot, copy.ids)
    local = layout.received(update.sent, update.state.shared, user, copy.ids) | copy.params
    server = layout.received(layout.broadcast(shared), shared, user, copy.ids)
    view = View(layout.method, client, private | local, private | server, group.history.shape[1])
    seen = [probe.look(view, remembered) for probe, remembered in zip(probes, memory, strict=True)]
    values = jax.tree.map(lambda x: jnp.asarray(x, float), [values for values, _ in seen])
    return values, [remembered for _, remembered in seen]
