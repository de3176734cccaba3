"""One client's half of a round: download, update, and the chain of upload transforms."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from optax import tree

from ..arrays import Params, Stream, call, dense, masked, only, scaled_rows, take, without
from ..batching.size_classes import SizeClass
from ..interface import COHORT_RULE, Client, Upload, UploadTransform, check_shapes, pair, with_measures
from ..local.negatives import Samples
from ..local.tasks import ClientData
from ..plans.storage import as_stored, shapes_of, state_of
from .opening import Round


@struct.dataclass
class Turn:
    """What one client starts a round with."""

    population: int = struct.field(pytree_node=False)
    data: ClientData
    stream: Stream
    samples: Samples
    stored: Params  # its private parameters and its parts' state, in the rows of its working set


class Trained(NamedTuple):
    """What a method's `update` was given, and what it gave."""

    client: Client
    params: Params
    local: Params
    upload: Params


class Outcome(NamedTuple):
    samples: Samples
    params: Params  # all that it stores, and its copy of the shared parameters
    upload: Upload
    measures: Params


def update_client(round: Round, group: SizeClass, streams: Stream, private: Params, slot: Array) -> Outcome:
    """The round of the client in `slot`. `streams` and `private` are those of its whole size class."""
    return finish_turn(round, begin_turn(round, group, streams, private, slot))[1]


def begin_turn(round: Round, group: SizeClass, streams: Stream, private: Params, slot: Array) -> Turn:
    """The client draws its samples, and gets the rows of those items."""
    population = round.populations[group.population]
    data = group.client(slot)
    stream = take(streams, slot)
    state = take(state_of(population, private), slot)
    samples = population.samples(data, state) if population.width else round.samples(group, data, stream)
    stored = round.storage.gather(private, slot, samples.ids)
    return Turn(group.population, data, stream, samples, stored | as_stored(population, state))


def finish_turn(round: Round, turn: Turn) -> tuple[Trained, Outcome]:
    """The client trains, and its upload passes the transforms."""
    method = round.method
    population = round.populations[turn.population]
    guest = turn.population > 0
    chain = [transform for transform in round.transforms if transform.enforced or not guest]
    ids = turn.samples.ids
    own = only(round.storage.own, turn.stored)
    client = round.client(turn.data, turn.samples, turn.stream, partial(_arriving, chain, turn.stored))

    given = round.late_download(turn.data.number, ids) | own
    params, values, state = population.update(method, dict(given), state_of(population, turn.stored), client)
    check_shapes(f"What {method.name}'s update returns as its parameters", params, own, others=True)
    statistics = method.statistics(client)
    expected = shapes_of(round.storage.messages, len(ids))
    check_shapes(f"{method.name}'s upload", statistics | values if isinstance(values, dict) else values, expected)
    measured = {} if guest else call(method, "measure", params, client)

    upload, stored = _transformed(chain, statistics | values, turn.stored | as_stored(population, state), client)
    check_shapes("After the transforms, the upload", upload.values, expected)
    measures = {} if guest else _measures(client, params, measured)
    if round.storage.report and not guest:
        upload, stored = _reported(round, dense(params) | only(["loss"], measures), upload, stored)
    trained = Trained(client, given, params, statistics | values)
    learnt = stored | dense(without(round.storage.given, params))
    return trained, Outcome(turn.samples, learnt, _as_it_arrives(upload, client), measures)


def _transformed(chain: list[UploadTransform], values: Params, stored: Params, client: Client) -> tuple[Upload, Params]:
    """The upload after each `apply` and then each `decode`, and `stored` with the transforms' new state."""
    tables = {name: scaled_rows(values[name], client.real) for name in client.server.tables}
    upload = Upload(
        values=values | tables,
        ids=client.ids,
        touched=client.counts > 0 if client.method.whole_table else client.real,
        weight=client.weight,
        user=client.user,
        side={},
    )
    for hook, transforms in (("apply", chain), ("decode", chain[::-1])):
        for transform in transforms:
            before = state_of(transform, stored)
            result = call(transform, hook, upload, before, client)
            upload, state = pair(f"{transform.name}'s {hook}", result, "the upload and its state")
            check_shapes(f"{transform.name}'s state", state, before)
            stored = stored | as_stored(transform, state)
    return upload, stored


def _reported(round: Round, values: Params, upload: Upload, stored: Params) -> tuple[Upload, Params]:
    """A report travels with the upload, and is lost with it. The server's notes lie beside the client's own state."""
    rule = round.cohort
    before = state_of(rule, stored)
    notes, sums = pair(f"{rule.name}'s hear", rule.hear(only(round.storage.report, values)), "its notes and its sums")
    check_shapes(f"What {rule.name}'s hear returns as its notes", notes, before)
    notes = tree.where(upload.weight > 0, notes, before)
    return upload._replace(side=upload.side | {COHORT_RULE: sums}), stored | as_stored(rule, notes)


def _arriving(chain: list[UploadTransform], stored: Params, client: Client, values: Params) -> Params:
    """`client.clipped`: a rehearsal of the transforms, which draw the same random numbers again for the real upload."""
    measures = dict(client.measures)
    remembered = [transform for transform in chain if transform.remembered]
    upload, _ = _transformed(remembered, client.method.statistics(client) | values, stored, client)
    client.measures = measures
    return masked(upload.weight > 0, dense(only(values, upload.values)))


def _as_it_arrives(upload: Upload, client: Client) -> Upload:
    """An upload that is lost, or that comes from padding, adds nothing to any sum."""
    arrives = (client.user >= 0) & (upload.weight > 0)
    whole = {name: x for name, x in upload.values.items() if name not in client.server.tables}
    ids = jnp.where(arrives & client.real, upload.ids, client.items)
    return Upload(
        values=upload.values | masked(arrives, whole),
        ids=ids,
        touched=upload.touched & (ids < client.items),
        weight=masked(arrives, upload.weight),
        user=client.user,
        side=masked(arrives, jax.tree.map(_number, upload.side | {"arrived": 1})),
    )


def _measures(client: Client, params: Params, measured: Params) -> Params:
    """Only the loss has a gradient. Padding measures 0."""
    measures = with_measures({}, "client.measures", client.measures)
    measures = with_measures(measures, f"{client.method.name}'s measure", measured)
    loss = call(client.method, "reported_loss", params, client)
    return masked(client.user >= 0, jax.tree.map(_number, measures) | {"loss": loss})


def _number(x: Array) -> Array:
    return jax.lax.stop_gradient(jnp.asarray(x, float))
