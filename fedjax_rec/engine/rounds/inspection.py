"""One client's next update, run eagerly on plain arrays with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import Params, dense
from ..batching.size_classes import SizeClass, of_users
from ..interface import Client, Upload
from ..local.negatives import Samples
from ..machine.devices import AXIS
from ..machine.hardware import exact_products
from ..plans.plan import Plan
from .clients import Turn, begin_turn, finish_turn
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


def turns_of(plan: Plan, classes: Sequence[SizeClass], state: State, user: Array) -> tuple[list[Turn], Array]:
    """The start of `user`'s turn, from each shard of each size class; and the weight of all clients.

    Only one of these shards holds the user. The others give a client whose number is not the user's.
    """
    round = Round(plan, state, classes)
    turns = []
    for group, own in zip(of_users(classes), state.clients, strict=False):
        streams = round.server.streams.clients.fold(group.data.number)
        turn = begin_turn(round, group, streams, own.private, jnp.argmax(group.data.number == user))
        turns.append(jax.lax.all_gather(turn, AXIS))
    return turns, round.server.population


def inspect(plan: Plan, state: State, turns: Sequence[Turn], population: Array, user: int) -> Inspection:
    """`turns` and `population` are what `turns_of` gave. All arrays are on the host."""
    [turn] = [
        jax.tree.map(itemgetter(device), turn) for turn in turns for device in np.flatnonzero(turn.data.number == user)
    ]
    turn, state = jax.tree.map(jnp.asarray, (_unpadded(plan, turn), state))
    with jax.disable_jit(), exact_products():
        trained, outcome = finish_turn(Round(plan, state, population=population), turn)
        return Inspection(
            params=trained.params,
            client=trained.client,
            local=dense(trained.local),
            upload=dense(trained.upload),
            sent=dense(outcome.upload),
        )


def _unpadded(plan: Plan, turn: Turn) -> Turn:
    data = turn.data
    samples = turn.samples
    real = samples.ids < plan.items
    rows = np.flatnonzero(real)
    places = np.concatenate([np.cumsum(real) - 1, [len(rows)]])  # each row's new number, and then padding's
    size = int(data.size)
    return replace(
        turn,
        data=replace(data, items=data.items[:size], events={name: x[:size] for name, x in data.events.items()}),
        samples=Samples(
            ids=samples.ids[rows],
            row=places[samples.row[: size * (1 + plan.task.negatives)]].astype(np.int32),
            counts=samples.counts[rows],
            positives=samples.positives,
            total=samples.total,
        ),
        stored={name: x[rows] if plan.storage[name].by_item else x for name, x in turn.stored.items()},
    )
