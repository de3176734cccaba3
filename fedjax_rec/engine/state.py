"""All that changes from round to round."""

import zlib
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from fedjax_rec.engine.batching.blocks import gather_shared
from fedjax_rec.engine.batching.devices import BY_CLIENT, EVERYWHERE
from fedjax_rec.engine.batching.size_classes import SizeClass
from fedjax_rec.engine.interface.method import Method, Parameter, Params
from fedjax_rec.engine.local.negatives import Samples
from fedjax_rec.engine.local.random import Stream
from fedjax_rec.engine.probes.probe import Probe, Values

START, COHORT, CLIENTS, NOISE = range(4)


def key_words(key: Array) -> Array:
    """The `key` of a run's state, from the one that it was started with."""
    return jax.random.bits(key, (2,), jnp.uint32)


def round_stream(words: Array, purpose: int, round: Array) -> Stream:
    return Stream(*words).fold(purpose).fold(round)


@struct.dataclass
class LocalCopy:
    """A client's last trained copy of the shared parameters: its working set, over the table it began with."""

    ids: Array  # [rows]
    params: Params
    samples: Samples | None  # what it was trained on, if probes ask


@struct.dataclass
class ClientState:
    """The clients of one size class. Every leaf has a first axis over them."""

    private: Params
    rounds: Array  # how many rounds each has taken part in
    last_round: Array  # the latest of them, or -1
    copy: LocalCopy | None
    probes: tuple[Values, ...]  # each probe's memory


@struct.dataclass
class State:
    """`shared` holds the server's parameters; `sim.private(state)` gathers the clients' own."""

    round: Array  # rounds done
    key: Array  # uint32[2]
    shared: Params
    optimizer: Any
    tables: Params  # [kept, items, ...]: round t began with entry t mod kept
    probes: tuple[Values, ...]
    clients: tuple[ClientState, ...]

    def stream(self, purpose: int) -> Stream:
        """The random numbers of the coming round."""
        return round_stream(self.key, purpose, self.round)

    def client_stream(self, method: Method) -> Stream:
        """What the clients draw their samples and batches from in the coming round."""
        return round_stream(self.key, CLIENTS, self.round * method.config["client.resample"])

    def without_probes(self, keep_copies: bool) -> "State":
        """The state that a simulator with no probes would have."""

        def stripped(own: ClientState) -> ClientState:
            return replace(own, probes=(), copy=replace(own.copy, samples=None) if own.copy and keep_copies else None)

        return replace(self, probes=(), clients=tuple(map(stripped, self.clients)))


_ALL: Any = EVERYWHERE
STATE_SPEC = State(_ALL, _ALL, _ALL, _ALL, _ALL, _ALL, BY_CLIENT)  # type: ignore[arg-type]


def _start(stream: Stream, name: str, declared: Parameter, rows: int) -> Any:
    # A key by name gives a parameter the same start in every method that has it.
    key = stream.fold(np.uint32(zlib.crc32(name.encode()))).key()
    value = declared.init(key, (rows, *declared.shape) if declared.rows else declared.shape)
    # Under `jax_enable_x64` all weights are float64, though flax starts its own as float32.
    return jax.tree.map(lambda x: x.astype(float) if x.dtype == jnp.float32 else x, value)


def start_shared(method: Method, stream: Stream, items: int) -> Params:
    return {name: _start(stream, name, d, items) for name, d in method.parameters().items() if d.shared}


def start_private(method: Method, stream: Stream, items: int, classes: tuple[SizeClass, ...]) -> list[Params]:
    """The private parameters of each size class."""
    private: list[Params] = [{} for _ in classes]
    users = jnp.concatenate([group.users for group in classes])
    ends = np.cumsum([len(group.users) for group in classes])
    for name, declared in method.parameters().items():
        if declared.shared:
            continue
        start = partial(_start, name=declared.copy_of or name, declared=declared, rows=items)
        common = declared.rows or declared.copy_of or declared.common
        # One draw for all the classes compiles once.
        value = start(stream) if common else jax.vmap(start)(stream.fold(users))
        for own, group, end in zip(private, classes, ends, strict=True):
            if name in group.fitted:
                own[name] = group.fitted[name]
            elif declared.rows == "history":
                own[name] = value.at[group.history].get(mode="fill", fill_value=0)
            elif common:
                own[name] = _for_each(group, value)
            else:
                own[name] = jax.tree.map(itemgetter(slice(end - len(group.users), end)), value)
    return private


def start_clients(
    method: Method, probes: tuple[Probe, ...], group: SizeClass, private: Params, copied: Params | None
) -> ClientState:
    """`copied` is the shared parameters, if the clients are to keep copies of them."""
    zero, longest, copy = jnp.zeros((), jnp.int32), group.history.shape[1], None
    if copied is not None:
        ids = jnp.zeros(group.width, jnp.int32)
        rows = jnp.zeros(longest * (1 + method.config["client.negatives"]), jnp.int32)
        block = jax.tree.map(jnp.zeros_like, gather_shared(method.parameters(), copied, ids))
        copy = LocalCopy(ids, block, Samples(ids, rows, jnp.zeros(group.width), zero, zero) if probes else None)
    memory = tuple(probe.client_memory(longest) for probe in probes)
    return ClientState(private, *_for_each(group, (zero, zero - 1, copy, memory)))


def _for_each(group: SizeClass, tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (len(group.users), *x.shape)), tree)
