"""The probes' visit to the cohort, on the local copies that the round has just stored."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import HISTORY, Params, add_rows, for_each, is_ragged, leading, only, put, take
from ..batching.roster import Group, Roster, first_slots, slot_of
from ..interface import Probe, Survey, Values, View, runs_on_tiles, with_measures
from ..machine.devices import AXIS
from .broadcast import Broadcast, broadcast
from .clients import Start, start_chunk
from .local_copies import PARAMS, with_copy
from .opening import Round
from .state import State

_COLUMNS = ("round", "user", "history")  # that the clients' table begins with


def first_memory(probe: Probe, roster: Roster) -> Params:
    """A probe's memory on all clients. An array with a row for each item of the history is stored `Ragged`."""
    longest = roster.classes[-1].history_rows

    def stored(x: Array, longer: Array) -> Any:
        if x.shape[:1] != longer.shape[:1] and x.shape[1:] == longer.shape[1:]:
            return roster.spans[HISTORY].filled(HISTORY, x)
        return for_each(roster.slots, x)

    return jax.tree.map(stored, probe.client_memory(longest), probe.client_memory(longest + 1))


def run_probes(round: Round, probes: Sequence[Probe], after: State, metrics: Values) -> tuple[State, Values, Values]:
    """`after` with the probes' new memory, `metrics` with their scalars, and their `[clients]` values by user."""
    numbers = round.rosters[0].data.number
    on_clients = list(after.clients.probes)
    on_server = list(after.probes)
    by_user: Values = {}

    def of_users(x: Array) -> Array:
        return jnp.where(leading(numbers >= 0, x), x, jnp.nan)

    # Probes that look at the same rounds share one visit.
    for every in sorted({probe.every for probe in probes}):
        due = {i: probe for i, probe in enumerate(probes) if probe.every == every}
        chosen = (after.clients.last_round == round.state.round) & (after.round % every == 0)
        values, by_item, memory = _visit(round, due, after, chosen)
        for i, probe in due.items():
            on_clients[i] = memory[i]
            remembered = {name: of_users(x) for name, x in memory[i].items() if isinstance(x, Array)}
            survey = Survey(round.method, round.state.shared, after.shared, values[i], remembered, by_item[i])
            scalars, on_server[i] = probe.summarise(survey, on_server[i])
            metrics = with_measures(metrics, "A probe", scalars)
            users = jax.lax.all_gather(numbers, AXIS, tiled=True)
            for name in [name for name, x in values[i].items() if getattr(x, "ndim", None) == 1]:
                by_user[_unused(name, by_user)] = put(
                    jnp.full(round.plan.clients, jnp.nan), users, survey.clients(name)
                )
    clients = replace(after.clients, probes=tuple(on_clients))
    return replace(after, clients=clients, probes=tuple(on_server)), metrics, by_user


def _unused(name: str, known: Values) -> str:
    """`name`, with a number after it if a column of the clients' table has it already."""
    names = (name, *(f"{name}_{i}" for i in range(2, len(known) + 3)))
    return next(x for x in names if x not in known and x not in _COLUMNS)


def _visit(round: Round, probes: dict[int, Probe], after: State, chosen: Array) -> Any:
    """For each probe: its values by slot, the sums by item of its values for history rows, and its new memory."""
    roster = round.rosters[0]
    old = broadcast(round.plan, round.server)
    new = Broadcast(round.plan, after.shared)

    def look(group: Group, memory: Any, start: Start) -> tuple[Any, Any, Array]:
        client = round.client(start.data, start.samples, start.stream)
        own = only(round.storage.own, start.stored)
        view = View(
            method=round.method,
            client=client,
            local=own | with_copy(old.download(client.user, client.ids), start.stored[PARAMS]),
            server=own | new.download(client.user, client.ids),
            history_rows=start.data.longest,
        )
        values, remembered = {}, {}
        for i, probe in probes.items():
            seen, after = probe.look(view, _cropped(group.read(memory[i], start.place), probe, view.history_rows))
            values[i] = jax.tree.map(lambda x: jnp.asarray(x, float), seen)
            remembered[i] = jax.tree.map(_padded, memory[i], after, is_leaf=is_ragged)
        return values, remembered, start.data.items

    def look_at_chunk(group: Group, memory: Any, places: Any) -> tuple[Any, Any, Array]:
        # The clients draw the samples that they trained on again.
        streams = round.server.streams.clients.fold(take(roster.data.number, slot_of(places)))
        return jax.vmap(partial(look, group, memory))(start_chunk(round, group, after.clients.private, places, streams))

    def one_chunk(group: Group, places: Any, carry: Any) -> Any:
        # It reads the old memory and writes a new one, or else XLA would copy the whole of it for each chunk.
        by_slot, by_item, new_memory = carry
        values, remembered, items = looks[group.longest](memory, places)
        by_slot = {i: put(own, first_slots(roster, places), only(own, values[i])) for i, own in by_slot.items()}
        by_item = {
            i: {name: add_rows(x, items, jnp.nan_to_num(values[i][name], posinf=jnp.inf)) for name, x in own.items()}
            for i, own in by_item.items()
        }
        return by_slot, by_item, group.write(new_memory, places, remembered)

    groups = roster.groups if all(map(runs_on_tiles, probes.values())) else roster.classes
    looks = {group.longest: jax.jit(partial(look_at_chunk, group)) for group in groups}
    memory = {i: after.clients.probes[i] for i in probes}
    examples = [looks[group.longest].eval_shape(memory, group.no_places) for group in groups]
    by_slot: Any = {i: {} for i in probes}
    by_item: Any = {i: {} for i in probes}
    for i, first in examples[0][0].items():
        for name, x in first.items():
            if all(getattr(values[i][name], "shape", None) == items.shape for values, _, items in examples):
                by_item[i][name] = jnp.zeros(round.plan.items)
            if len({str(jax.tree.map(lambda x: x.shape[1:], values[i][name])) for values, *_ in examples}) == 1:
                by_slot[i][name] = jax.tree.map(lambda x: jnp.full((roster.slots, *x.shape[1:]), jnp.nan), x)
    return roster.visit(groups, chosen, one_chunk, (by_slot, by_item, memory))


def _cropped(memory: Params, probe: Probe, rows: int) -> Params:
    """Memory whose shape follows the history in another way than by rows is stored at its largest."""
    return jax.tree.map(lambda x, like: x[tuple(map(slice, like.shape))], memory, probe.client_memory(rows))


def _padded(stored: Any, x: Array) -> Array:
    x = jnp.asarray(x)
    return x if is_ragged(stored) else jnp.zeros(stored.shape[1:], x.dtype).at[tuple(map(slice, x.shape))].set(x)
