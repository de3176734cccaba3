"""The loop over a cohort: run each chunk of clients, store what they learnt, and sum what they sent."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import Params, add_rows, call, over_chunk, take
from ..batching.roster import Group, Roster, first_slots, slot_of
from ..machine.devices import AXIS
from .clients import Sent, Start, start_chunk
from .opening import Round
from .state import ClientState
from .sums import Adder, joined

ClientHalf = Callable[[Start], Sent]


class Collected(NamedTuple):
    populations: list[ClientState]  # this device's clients, after the round
    total: Any  # the aggregator's, over all devices
    sums: list[Any]  # of what each of the round's parts emitted, over all devices
    counts: Params  # of the `cohort`, the uploads that `arrived`, and those of them that are `honest`


def sum_over_cohort(round: Round, cohort: list[Array], client_half: ClientHalf) -> Collected:
    """Run `client_half` on every client of the `cohort`, which has a mask for each roster."""
    total = round.aggregator.zero()
    populations = []
    emitted = []
    for roster, chosen, own in zip(round.rosters, cohort, round.state.populations, strict=True):
        own, total, sums = _sum_over_roster(round, roster, chosen, client_half, own, total)
        populations.append(own)
        emitted.append(sums)
    by_place = jax.lax.psum(reduce(joined, emitted), AXIS)
    sums = [by_place.get(place) for place in range(len(round.parts))]
    return Collected(populations, round.aggregator.merge(total), sums, sums[round.parts.index(round.measures)])


def _sum_over_roster(
    round: Round, roster: Roster, chosen: Array, client_half: ClientHalf, own: ClientState, total: Any
) -> tuple[ClientState, Any, Any]:
    streams = round.server.streams.clients.fold(roster.data.number)

    def run(group: Group, private: Params, places: Any) -> Sent:
        return over_chunk(client_half, start_chunk(round, group, private, places, take(streams, slot_of(places))))

    def one_chunk(group: Group, places: Any, carry: tuple[ClientState, Any, Any]) -> tuple[ClientState, Any, Any]:
        own, total, sums = carry
        sent = runs[group.longest](own.private, places)
        uploads = sent.upload
        chex.assert_shape([uploads.weight, uploads.user], (group.chunk,))
        chex.assert_equal_shape([uploads.ids, uploads.touched])
        own = replace(
            own,
            private=round.write(group, own.private, sent.place, sent.ids, sent.stored),
            rounds=add_rows(own.rounds, first_slots(roster, places), (uploads.weight > 0).astype(own.rounds.dtype)),
        )
        sums = adder.add(sums, sent.emitted, uploads.user >= 0, uploads.first)
        return own, call(round.aggregator, "add", total, uploads), sums

    groups = roster.groups
    runs = {group.longest: jax.jit(partial(run, group)) for group in groups}  # traced once, for shapes and for the loop
    adder = Adder(runs[groups[0].longest].eval_shape(own.private, groups[0].no_places).emitted)
    static = round.plan.config["engine.static_loops"]
    own, total, sums = roster.visit(groups, chosen, one_chunk, (own, total, adder.zero), static)
    return replace(own, last_round=jnp.where(chosen, round.state.round, own.last_round)), total, adder.result(sums)
