"""All that changes from round to round."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ..arrays import Params, Stream, only
from ..interface import Streams
from ..local.negatives import Samples
from ..machine.devices import BY_CLIENT, EVERYWHERE
from ..machine.pacing import wait_for

RULE = "server.rule"  # the aggregator's entry in `State.kept`


def seed_of(rng: Array) -> Array:
    """The `seed` of a run's state, from the JAX key that the run was started with."""
    return jax.random.bits(rng, (2,), jnp.uint32)


def first_stream(seed: Array) -> Stream:
    """What draws the initial parameters."""
    return Stream(*seed).fold(0)


def round_streams(seed: Array, round: Any, resample: bool = True) -> Streams:
    """Without `resample`, clients draw the samples and batches of round 0 again."""
    rounds = round, round * resample, round, round
    return Streams(*(Stream(*seed).fold(purpose).fold(x) for purpose, x in enumerate(rounds, 1)))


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
    probes: tuple[Params, ...]  # each probe's memory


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
    seed: Array  # uint32[2], from which all random numbers follow
    shared: Params
    optimizer: Any
    old_tables: Params  # [n, items, ...]: round t began with entry t mod n
    probes: tuple[Params, ...]
    clients: tuple[ClientState, ...]
    past: Params  # [delay, ...]: the shared parameters of the rounds before, the latest first
    kept: Params  # what the parts keep on the server

    def __post_init__(self) -> None:
        # JAX passes over the hook of `pace_compiled_calls` for a program with a callback, such as `jax.debug.print`.
        wait_for(self.round)

    def with_past(self) -> Params:
        """The shared parameters of this round and of those before, the latest first."""
        return jax.tree.map(
            lambda now, past: jnp.concatenate([now[None], past]), only(self.past, self.shared), self.past
        )

    def without_probes(self, keep_copies: bool) -> "State":
        """The state that a simulator with no probes would have."""

        def stripped(own: ClientState) -> ClientState:
            copy = replace(own.copy, samples=None) if own.copy and keep_copies else None
            return replace(own, probes=(), copy=copy)

        return replace(self, probes=(), clients=tuple(map(stripped, self.clients)))


# Where each field lies among the devices.
_PLACES: Params = dict.fromkeys(State.__annotations__, EVERYWHERE) | {"clients": BY_CLIENT}
STATE_SPEC = State(**_PLACES)
