"""One client's half of a round: it draws its samples, trains on its download, and clips and sends its upload."""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ..arrays import Params, Stream, call, dense, for_each, masked, only, scaled_rows, take, without
from ..batching.roster import Group, SizeClass
from ..interface import Client, Outcome, Upload, UploadTransform, check_shapes, pair, with_measures
from ..local.negatives import Samples
from ..local.tasks import ClientData
from ..plans.storage import as_stored, shapes_of, state_of
from .broadcast import Broadcast
from .opening import Round


@struct.dataclass
class Start:
    """What one client starts a round with."""

    population: int = struct.field(pytree_node=False)
    place: Any  # its slot, or its tile
    data: ClientData
    stream: Stream
    samples: Samples
    stored: Params  # its private parameters and its parts' state, in the rows of its working set


class Trained(NamedTuple):
    """One client after the method's `update`."""

    start: Start
    client: Client
    given: Params  # what `update` was given
    params: Params  # and what it returned
    upload: Params
    stored: Params


class Sent(NamedTuple):
    """What one client's round leaves behind."""

    place: Any
    ids: Array  # its working set
    stored: Params
    upload: Upload
    emitted: dict[int, Any]  # by each part's place in the round


def start_chunk(round: Round, group: Group, private: Params, places: Any, streams: Stream) -> Start:
    """The clients in these `places` draw their samples, and read their `private` parameters for those items."""
    index = group.roster.population
    data = jax.vmap(group.client)(places)
    state = jax.vmap(partial(group.read, state_of(round.populations[index], private)))(places)
    samples = round.chunk_samples(group, places, data, streams, state)
    places = places if samples.tile.whole else samples.tile
    stored = jax.vmap(partial(round.read, group, private))(places, samples.ids)
    return Start(index, places, data, streams, samples, stored)


def start_client(round: Round, group: SizeClass, private: Params, slot: Array, stream: Stream) -> Start:
    """`start_chunk` for one whole client."""
    return take(start_chunk(round, group, private, *for_each(1, (slot, stream))), 0)


def train_locally(round: Round, sent: Broadcast, start: Start) -> Trained:
    """The client downloads the rows of its working set, and runs the method's `update` on them."""
    method = round.method
    population = round.populations[start.population]
    own = only(round.storage.own, start.stored)
    rehearsal = partial(_rehearsed, population.runs(round.transforms), start.stored)
    client = round.client(start.data, start.samples, start.stream, rehearsal)

    given = sent.download(client.user, client.ids) | own
    params, upload, state = population.train(method, dict(given), state_of(population, start.stored), client)

    check_shapes(f"What {method.name}'s update returns as its parameters", params, own, others=True)
    if isinstance(upload, dict):
        upload = method.statistics(client) | upload
    check_shapes(f"{method.name}'s upload", upload, shapes_of(round.storage.messages, len(client.ids)))
    stored = start.stored | as_stored(population, state) | dense(only(own, params))
    return Trained(start, client, given, params, upload, stored)


def clip_and_send(round: Round, trained: Trained) -> Sent:
    """The upload passes the transforms, of which the clip is one. Then each part emits what it wants summed."""
    client = trained.client
    population = round.populations[trained.start.population]
    chain = population.runs(round.transforms)
    upload, stored = _transformed(chain, trained.upload, trained.stored, client)
    sender = _views(chain, client)[-1]
    check_shapes("After the transforms, the upload", upload.values, shapes_of(round.storage.messages, len(sender.ids)))
    upload = _as_it_arrives(upload, sender)

    measures = _measures(client, trained.params) if population.measured else {}
    outcome = Outcome(client, without(round.storage.given, trained.params), upload, measures)
    emitted = {}
    for part in population.runs(round.parts):
        before = state_of(part, stored)
        values, state = pair(f"{part.name}'s emit", call(part, "emit", outcome, before), "its values and its state")
        check_shapes(f"{part.name}'s state", state, before)
        emitted[round.parts.index(part)] = jax.tree.map(jnp.asarray, values)
        stored = stored | as_stored(part, state)
    return Sent(trained.start.place, client.ids, stored, upload, emitted)


def _transformed(chain: list[UploadTransform], values: Params, stored: Params, client: Client) -> tuple[Upload, Params]:
    """The upload after each `apply` and then each `decode`, and `stored` with the transforms' new state."""
    tables = {name: scaled_rows(values[name], client.real) for name in client.server.tables}
    upload = Upload(
        values=values | tables,
        ids=client.ids,
        touched=client.touched,
        weight=client.weight,
        user=client.user,
        side={},
        first=client.tile.first,
    )
    steps = list(zip(chain, _views(chain, client), strict=False))
    for hook, in_order in (("apply", steps), ("decode", steps[::-1])):
        for transform, view in in_order:
            before = state_of(transform, stored)
            result = call(transform, hook, upload, before, view)
            upload, state = pair(f"{transform.name}'s {hook}", result, "the upload and its state")
            check_shapes(f"{transform.name}'s state", state, before)
            stored = stored | as_stored(transform, state)
    return upload, stored


def _views(chain: list[UploadTransform], client: Client) -> list[Client]:
    """The client as each transform sees it, and then as the server does."""
    return list(accumulate(chain, lambda view, transform: transform.hands_on(view), initial=client))


def _rehearsed(chain: list[UploadTransform], stored: Params, client: Client, values: Params) -> Params:
    """`client.clipped`. The transforms draw the same random numbers again for the real upload."""
    measures = dict(client.measures)
    remembered = [transform for transform in chain if client.server.privacy.rehearses(transform)]
    upload, _ = _transformed(remembered, client.method.statistics(client) | values, stored, client)
    client.measures = measures
    return masked(upload.weight > 0, dense(only(values, upload.values)))


def _as_it_arrives(upload: Upload, client: Client) -> Upload:
    """An upload that is lost, or that comes from padding, adds nothing to any sum."""
    arrives = (client.user >= 0) & (upload.weight > 0)
    whole = without(client.server.tables, upload.values)
    ids = jnp.where(arrives & client.real, upload.ids, client.items)
    return Upload(
        values=upload.values | masked(arrives, whole),
        ids=ids,
        touched=upload.touched & (ids < client.items),
        weight=masked(arrives, upload.weight),
        user=client.user,
        side=masked(arrives, jax.tree.map(lambda x: jnp.asarray(x, float), upload.side)),
        first=jnp.asarray(client.tile.first),
    )


def _measures(client: Client, params: Params) -> Params:
    """The client's scalars for the history. Only the loss has a gradient."""
    method = client.method
    measures = with_measures({}, "client.measures", client.measures)
    measures = with_measures(measures, f"{method.name}'s measure", call(method, "measure", params, client))
    measures = {name: jax.lax.stop_gradient(jnp.asarray(x, float)) for name, x in measures.items()}
    return measures | {"loss": call(method, "reported_loss", params, client)}
