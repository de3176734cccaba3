"""All that changes from round to round."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ..arrays import Params, Stream
from ..interface import Streams
from ..machine.devices import BY_CLIENT, EVERYWHERE
from ..machine.private_jax import wait_for


def seed_of(rng: Array) -> Array:
    """The `seed` of a run's state, from the JAX key that the run was started with."""
    return jax.random.bits(rng, (2,), jnp.uint32)


def first_stream(seed: Array) -> Stream:
    """What draws the initial parameters."""
    return Stream(*seed).fold(0)


def round_streams(seed: Array, round: Any, resample: bool = True) -> Streams:
    """Without `resample`, clients draw the samples and batches of round 0 again."""
    rounds = round, round * resample, round, round, 0
    return Streams(*(Stream(*seed).fold(purpose).fold(x) for purpose, x in enumerate(rounds, 1)))


@struct.dataclass
class ClientState:
    """All clients of one population. Every leaf has a first axis over them, or is `Ragged`."""

    private: Params  # the method's private parameters, and each part's state under its `state_prefix`
    rounds: Array  # in how many rounds its upload has arrived
    last_round: Array  # the latest in which it took part, or -1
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
    probes: tuple[Params, ...]
    kept: Params  # the parts' state on the server
    clients: ClientState  # the data's users
    added: tuple[ClientState, ...]  # the other populations

    def __post_init__(self) -> None:
        # JAX passes over our hook after compiled calls for a program with a callback, such as `jax.debug.print`.
        wait_for(self.round)

    @property
    def populations(self) -> tuple[ClientState, ...]:
        return self.clients, *self.added

    def with_clients(self, users: Any = None, *added: ClientState) -> "State":
        """With these populations. With none, it is the server's part alone."""
        return replace(self, clients=users, added=added)


# Where each field lies among the devices.
_PLACES: Params = dict.fromkeys(State.__annotations__, EVERYWHERE) | {"clients": BY_CLIENT, "added": BY_CLIENT}
STATE_SPEC = State(**_PLACES)
