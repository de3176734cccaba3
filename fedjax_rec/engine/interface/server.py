"""What is public in one round, the settings that carry it to a part, and the server's optimiser."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import tree

from fedjax_rec.errors import InputError

from ..arrays import Params, Stream, add_rows, for_each, is_outer, leading
from ..local.optimizers import chosen_optimizer
from .upload import Upload

_OPTIONS = {"b1": "server.beta1", "b2": "server.beta2", "eps": "server.epsilon"}
_LAST_SHARE = 0.05
_TAKES = {"sgd": (), "momentum": ("b1",), "rmsprop": ("b2", "eps"), "fedadagrad": ("b1", "eps")}


class Streams(NamedTuple):
    """A round's random numbers, by purpose. Stored runs rely on this order."""

    cohort: Stream
    clients: Stream  # their samples and batches
    noise: Stream
    named: Stream
    run: Stream  # the same in every round


@dataclass(frozen=True)
class Server:
    """What is public in one round. A part has it as `self.server`, and a client as `client.server`.

    Attributes:
        round: from 0.
        items: the catalogue's size.
        clients: the number of all clients.
        cohort: how many were chosen, or under `cohort.rule=poisson` are expected.
        secret: whether who took part is to count as unknown, as under `poisson`.
        population: the weight of all clients together.
        shared: the server's parameters at the round's start.
        messages: the shape of each message in full, as the sum over clients has it: `[items, ...]` for a table.
        tables: the names of the messages with a row for each item.
        kept: what the parts keep on the server. The aggregator's is under `server.rule`.

    Examples:
        >>> class Plain(fr.aggregators.Aggregator):
        ...     def finish(self, total):
        ...         return jax.tree.map(lambda x: x / self.server.cohort, total)
    """

    round: Array
    items: int
    clients: int
    cohort: Array
    secret: bool
    population: Array
    shared: Params
    messages: Params
    tables: tuple[str, ...]
    room: tuple[int, int]  # the most clients, and the most rows, that one device gives an aggregator
    report: Params  # the shapes of what the cohort's rule asks of a client
    privacy: Any  # the round's `Privacy`, whose module imports this one
    kept: Params
    streams: Streams
    delay: int
    salt: Array | None  # uint32[2], from the training data

    def key(self, name: str, user: Array | None = None) -> Array:
        """A key for `jax.random`, new in each round and for each name. Without a `user` the whole cohort shares it."""
        return self.stream(name, user).rng()

    def stream(self, name: str, user: Array | None = None) -> Stream:
        stream = self.streams.named.named(name)
        return stream if user is None else stream.fold(user)

    def salted(self, stream: Stream) -> Stream:
        """For draws that an ε needs to be secret. On other training data they are others, whatever the seed."""
        return stream if self.salt is None else stream.fold(self.salt[0]).fold(self.salt[1])

    def noisy(self, sums: Params, count: Array | int, number: Array | None = None) -> Params:
        """A sum with the noise of its `count` uploads, which `honest` counts. Several sums each pass a `number`."""
        return self.privacy.noisy(sums, count, number)

    def lag(self, user: Array) -> Array:
        """By how many rounds the parameters that a client trains on are old, under `network.delay`."""
        return (self.stream("delay").uniform(user) * (1 + self.delay)).astype(jnp.int32)

    def honest(self, uploads: Upload) -> Array:
        """`[clients]`: the uploads that arrived from the data's users, who alone add their own noise."""
        return (uploads.weight > 0) & (uploads.user < self.clients) & uploads.first

    def zeros(self) -> Params:
        """An empty sum of every message."""
        return tree.zeros_like(self.messages)

    def whole(self, upload: Upload) -> Params:
        """One client's messages, with a row for every item."""
        return self.add(
            self.zeros(), for_each(1, upload._replace(weight=jnp.ones(()), first=jnp.ones((), bool), side={}))
        )

    def add(self, sums: Params, uploads: Upload) -> Params:
        """`sums` plus a chunk's uploads, each times its weight."""
        weight = uploads.weight
        once = weight * uploads.first

        def add_table(total: Array, x: Any) -> Array:
            if is_outer(x):
                # With the weight on the vector, XLA forms the product inside a GPU's scatter, and never stores it.
                return add_rows(total, uploads.ids, x.replace(vector=x.vector * weight[:, None]).dense())
            return add_rows(total, uploads.ids, x * leading(weight, x))

        def add_whole(total: Array, x: Any) -> Array:  # a product is faster on a CPU than a reduction
            if is_outer(x):
                return total + jnp.matmul((x.column * once[:, None]).T, x.vector)
            return total + jnp.tensordot(once.astype(x.dtype), x, 1)

        return {
            name: jax.tree.map(add_table if name in self.tables else add_whole, x, uploads.values[name])
            for name, x in sums.items()
        }


class Settings(dict[str, Any]):
    """What authors read as `self.config`: the value of each key, and `round`, `clients` and `items`.

    It brings a method its flax `model`, and inside a round it brings a part its `server`.
    """

    def __init__(self, values: Mapping[str, Any], model: Any, server: Any = None) -> None:
        super().__init__(values)
        self.model = model
        self.server = server


def weight_of(config: Settings, history: Array, real: Array) -> Array:
    """A client's weight in the mean, from the length of its history. Padding has none."""
    return jnp.where(real, history if config["server.weights"] == "size" else 1, 0.0)


def may_be_on(value: Any) -> bool:
    """For a key that is off at 0: it is traced, or above 0."""
    return isinstance(value, Array) or value > 0


def server_optimizer(config: Settings) -> optax.GradientTransformation:
    choice = config["server.optimizer"]
    named = isinstance(choice, str)
    options = {option: config[key] for option, key in _OPTIONS.items() if key in config}
    if unused := options.keys() - set(_TAKES.get(choice, _OPTIONS) if named else ()):
        raise InputError(
            f"{_OPTIONS[min(unused)]} does not apply to {choice if named else 'an optimiser of your own'}."
        )
    rate = config["server.lr"]
    now = rate * _annealed(config) if may_be_on(config.get("server.anneal", 0)) else rate
    return chosen_optimizer(choice, now, config["server.weight_decay"], rate, config["engine.static_loops"], **options)


def _annealed(config: Settings) -> Array:
    """The share of the server's rate that is left in this round."""
    rounds = config["server.anneal"]
    done = jnp.where(rounds > 0, jnp.minimum(config["round"] / jnp.maximum(rounds, 1), 1), 0)
    return _LAST_SHARE + (1 - _LAST_SHARE) * (1 + jnp.cos(jnp.pi * done)) / 2
