"""Score the whole catalogue for each client, a chunk of clients at a time, and rank the held-out items."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.engine.batching.blocks import take
from fedjax_rec.engine.batching.devices import BY_CLIENT, EVERYWHERE
from fedjax_rec.engine.batching.layout import Layout
from fedjax_rec.engine.batching.size_classes import SizeClass
from fedjax_rec.engine.interface.method import Method
from fedjax_rec.engine.local.loops import largest
from fedjax_rec.engine.ranking import count_ahead
from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.engine.state import STATE_SPEC, ClientState, State
from fedjax_rec.key import declare

TABLE = declare(
    "eval.table",
    "server",
    "score on the server's table or the client's own copy",
    "uploads",
    choices=("server", "local"),
)


def catalogue_scores(method: Method, items: int, state: State, own: ClientState, slot: Array) -> Array:
    """One client's `[items]` scores. They leave out `history` rows, whose items are never ranked."""
    layout = Layout(method)
    private = {name: layout.private[name].whole(x, slot, items) for name, x in own.private.items()}
    if TABLE(method.config) != "local":
        return method.score(state.shared | private)

    copy, last_round = take((own.copy, own.last_round), slot)
    kept = max((len(tables) for tables in state.tables.values()), default=None)
    # A client that never took part, or whose table is no longer kept, has only the server's.
    has_copy = (last_round >= 0) & (True if kept is None else state.round - last_round <= kept)
    began_with = {name: x[0] if kept == 1 else x[last_round % kept] for name, x in state.tables.items()}
    untrained = method.score(copy.params | began_with | private)
    trained = method.score(copy.params | layout.gather(own.private, slot, copy.ids))
    return jnp.where(has_copy, untrained.at[copy.ids].set(trained, mode="drop"), method.score(state.shared | private))


def user_scores(sim: Simulator, state: State, user: int) -> np.ndarray:
    """The `[items]` scores of one user of the data set."""
    for group, own in zip(sim.classes, state.clients, strict=True):
        if len(slots := np.flatnonzero(process_allgather(group.users, tiled=True) == user)):
            return np.asarray(_one_user(sim, state, own, slots[0]))
    raise IndexError(user)


@jax.jit
def _one_user(sim: Simulator, state: State, own: ClientState, slot: Array) -> Array:
    scores = catalogue_scores(sim.configured(sim.hyper), sim.items, state, own, slot)
    return jax.lax.with_sharding_constraint(scores, jax.NamedSharding(sim.mesh, EVERYWHERE))


@struct.dataclass
class Queries:
    """The evaluated clients of one size class, as `[chunks, chunk, ...]`."""

    slots: Array
    held_out: Array
    also_known: Array
    candidates: Array


@jax.jit
def rank_queries(sim: Simulator, state: State, queries: list[Queries]) -> list[tuple[Array, Array]]:
    def ranks(method: Method, classes: tuple[SizeClass, ...], state: State, queries: list[Queries]) -> list[Any]:
        def answer(group: SizeClass, own: ClientState, asked: Queries) -> tuple[Array, Array]:
            scores = catalogue_scores(method, sim.items, state, own, asked.slots)
            known = jnp.concatenate([take(group.history, asked.slots), asked.also_known])
            turns = largest((asked.held_out < sim.items).sum())
            return count_ahead(scores, asked.held_out, known, asked.candidates, turns)

        return [
            jax.lax.map(jax.vmap(partial(answer, group, own)), asked)
            for group, own, asked in zip(classes, state.clients, queries, strict=True)
        ]

    return sim._on_devices(ranks, [STATE_SPEC, BY_CLIENT], BY_CLIENT, sim.hyper, state, queries)
