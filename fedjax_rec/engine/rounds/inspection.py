"""One client's next update, run eagerly on plain arrays with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import Params, dense
from ..batching.roster import Roster
from ..interface import Client, Upload, is_silo
from ..local.negatives import Samples
from ..machine.devices import AXIS
from ..machine.hardware import exact_products
from ..plans.plan import Plan
from .broadcast import broadcast
from .clients import Start, clip_and_send, start_client, train_locally
from .opening import Round
from .state import State


@dataclass(frozen=True, repr=False, eq=False)
class Inspection:
    """What `sim.inspect` returns. Item rows are those of the client's working set, whose items are `client.ids`.

    Attributes:
        params: what `update` was given.
        client: the `fr.Client`, with this round's samples.
        local: the parameters that `update` returned.
        upload: the upload that it returned, with the method's `statistics`.
        sent: the `Upload` that reaches the server, after the transforms. Noise that is pooled on the sum is not in it.

    Examples:
        >>> seen = sim.inspect(state, 3)
        >>> seen.client.loss(seen.params), seen.client.loss(seen.local), seen.upload["Q"].shape
    """

    params: Params
    client: Client
    local: Params
    upload: Params
    sent: Upload

    def __repr__(self) -> str:
        client = self.client
        sizes = f"{client.history_rows} items in its history, and {len(client.ids)} rows"
        lines = [f"Client {client.user} in round {client.round + 1}: {sizes}."]
        for kind in ("params", "local", "upload"):
            for path, x in jax.tree.leaves_with_path(getattr(self, kind)):
                name = kind + jax.tree_util.keystr(path)
                lines.append(f"{name}: {list(np.shape(x))}, largest {np.abs(x).max(initial=0):.3g}")
        return "\n".join(lines)


def start_of(plan: Plan, rosters: Sequence[Roster], state: State, user: Array) -> tuple[Start, Array]:
    """How `user` starts the round, from each device; and the weight of all clients.

    Only one device holds the user. The others give a client with another number.
    """
    round = Round(plan, state, rosters)
    slot = jnp.argmax(rosters[0].data.number == user)
    stream = round.server.streams.clients.fold(user)
    start = start_client(round, rosters[0].classes[-1], state.clients.private, slot, stream)
    return jax.lax.all_gather(start, AXIS), round.server.population


def inspect(plan: Plan, state: State, starts: Start, population: Array, user: int) -> Inspection:
    """`starts` and `population` are what `start_of` gave. All arrays are on the host."""
    start = jax.tree.map(itemgetter(np.argmax(starts.data.number == user)), starts)
    start, state = jax.tree.map(jnp.asarray, (_unpadded(plan, start), state))
    with jax.disable_jit(), exact_products():
        round = Round(replace(plan, probed=False, old_tables=0), state, population=population)  # it stores no copy
        trained = train_locally(round, broadcast(plan, round.server), start)
        return Inspection(
            params=trained.given,
            client=trained.client,
            local=dense(trained.params),
            upload=dense(trained.upload),
            sent=dense(clip_and_send(round, trained).upload),
        )


def _unpadded(plan: Plan, start: Start) -> Start:
    data = start.data
    samples = start.samples
    if is_silo(data):
        return start
    real = samples.ids < plan.items
    rows = np.flatnonzero(real)
    places = np.concatenate([np.cumsum(real) - 1, [len(rows)]])  # each row's new number, and then padding's
    size = int(data.size)
    return replace(
        start,
        data=replace(data, items=data.items[:size], events={name: x[:size] for name, x in data.events.items()}),
        samples=Samples(
            ids=samples.ids[rows],
            row=places[samples.row[: size * (1 + plan.task.negatives)]].astype(np.int32),
            counts=samples.counts[rows],
            positives=samples.positives,
            total=samples.total,
        ),
        stored={name: x[rows] if plan.storage[name].by_item else x for name, x in start.stored.items()},
    )
