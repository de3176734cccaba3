"""All that changes from round to round."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fedjax_rec.engine.arrays.blocks import for_each
from fedjax_rec.engine.arrays.random import Stream
from fedjax_rec.engine.batching.size_classes import SizeClass
from fedjax_rec.engine.interface.method import Method, Params
from fedjax_rec.engine.interface.probe import Probe, Values
from fedjax_rec.engine.local.negatives import NEGATIVES, RESAMPLE, Samples
from fedjax_rec.engine.machine.devices import BY_CLIENT, EVERYWHERE
from fedjax_rec.engine.machine.pacing import wait_for
from fedjax_rec.engine.plans.storage import Layout

INITIAL, COHORT, CLIENTS, NOISE, NAMED = range(5)  # stored runs rely on the numbers of these streams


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
    rounds: Array  # in how many rounds its upload has arrived
    last_round: Array  # the latest in which it took part, or -1
    copy: LocalCopy | None
    probes: tuple[Values, ...]  # each probe's memory


@struct.dataclass
class State:
    """All that changes from round to round, as a pytree. `sim.private(state)` gathers the clients' own parameters.

    Attributes:
        round: the number of rounds so far.
        shared: the server's parameters by name, such as the item table `Q`, `[items, dim]`.
        optimizer: what the method's `server_state` gave.

    Examples:
        >>> state.round, state.shared["Q"].shape
    """

    round: Array
    key: Array  # uint32[2]
    shared: Params
    optimizer: Any
    tables: Params  # [kept, items, ...]: round t began with entry t mod kept
    probes: tuple[Values, ...]
    clients: tuple[ClientState, ...]
    past: Params  # [delay, ...]: the shared parameters of the rounds before, the latest first
    parts: Params  # what upload transforms keep on the server

    def __post_init__(self) -> None:
        # JAX passes over the hook of `pace_compiled_calls` for a program with a callback, such as `jax.debug.print`.
        wait_for(self.round)

    def stream(self, purpose: int) -> Stream:
        """The random numbers of the coming round."""
        return round_stream(self.key, purpose, self.round)

    def client_stream(self, method: Method) -> Stream:
        """What the clients draw their samples and batches from in the coming round."""
        return round_stream(self.key, CLIENTS, self.round * RESAMPLE(method.config))

    def without_probes(self, keep_copies: bool) -> "State":
        """The state that a simulator with no probes would have."""

        def stripped(own: ClientState) -> ClientState:
            return replace(own, probes=(), copy=replace(own.copy, samples=None) if own.copy and keep_copies else None)

        return replace(self, probes=(), clients=tuple(map(stripped, self.clients)))


_ALL: Any = EVERYWHERE
STATE_SPEC = State(_ALL, _ALL, _ALL, _ALL, _ALL, _ALL, BY_CLIENT, _ALL, _ALL)  # type: ignore[arg-type]


def initial_clients(
    layout: Layout, probes: tuple[Probe, ...], group: SizeClass, width: int, private: Params, copied: Params | None
) -> ClientState:
    """`copied` is the shared parameters, if the clients are to keep copies of them."""
    zero, longest, copy = jnp.zeros((), jnp.int32), group.history.shape[1], None
    if copied is not None:
        ids = jnp.zeros(width, jnp.int32)
        rows = jnp.zeros(longest * (1 + NEGATIVES(layout.config)), jnp.int32)
        block = jax.tree.map(jnp.zeros_like, layout.gather(copied, None, ids))
        copy = LocalCopy(ids, block, Samples(ids, rows, jnp.zeros(width), zero, zero) if probes else None)
    memory = tuple(probe.client_memory(longest) for probe in probes)
    return ClientState(private | group.fitted, *for_each(len(group.users), (zero, zero - 1, copy, memory)))
