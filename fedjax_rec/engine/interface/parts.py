"""The parts of a round beside the method: upload transforms, the server's aggregator, and an attack."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_rec.engine.arrays.blocks import add_rows
from fedjax_rec.engine.arrays.random import Stream
from fedjax_rec.engine.machine.devices import AXIS
from fedjax_rec.key import Key, Settings

if TYPE_CHECKING:
    from fedjax_rec.engine.interface.client import Client
    from fedjax_rec.engine.interface.method import Method, Parameter, Params


class Upload(NamedTuple):
    """What one client sends. It is sparse: a table holds only the `[rows]` of the client's working set.

    An aggregator gets a chunk of clients at once, with a first axis `[clients]` on every field.

    Attributes:
        values: by the name of each message. A table is `[rows, ...]`.
        ids: `[rows]`, the item of each row. Padding is the catalogue's size.
        touched: `[rows]`, whether the client trained or changed the row.
        weight: the client's weight in the mean; 0 if nothing arrives.
        user: its number in the data set.

    Examples:
        >>> def halved(upload):
        ...     return upload._replace(values=jax.tree.map(lambda x: x / 2, upload.values))
    """

    values: Params
    ids: Array
    touched: Array
    weight: Array
    user: Array


class Size(NamedTuple):
    """One message as it travels. A message that is no table counts as one row.

    Attributes:
        table: whether the message has a row for each item.
        rows: how many travel.
        numbers: in a row.
        bits: of a number.
        extra: bytes beside the numbers, such as scales.
        indexed: whether its rows need their items' numbers, which all tables of an upload share.

    Examples:
        >>> fr.uploads.Size(table=True, rows=1000, numbers=16, bits=4).bytes
    """

    table: bool
    rows: float
    numbers: float
    bits: float
    extra: float = 0
    indexed: bool = False

    @property
    def bytes(self) -> float:
        return np.ceil(self.rows * self.numbers * self.bits / 8) + self.extra


@dataclass(frozen=True)
class Server:
    """What is public in one round. A part has it as `self.server`, and a client as `client.server`.

    Attributes:
        round: from 0.
        items: the catalogue's size.
        clients: the number of all clients.
        cohort: how many were chosen.
        population: the weight of all clients together.
        shared: the server's parameters at the round's start.
        messages: the shape of each message in full, as the sum over clients has it: `[items, ...]` for a table.
        tables: the names of the messages with a row for each item.
        noisy: from a sum and its number of honest uploads, the sum with their noise. Several sums each pass a
            number of their own.
        kept: what the transforms keep on the server.

    Examples:
        >>> class Plain(fr.aggregators.Aggregator):
        ...     def finish(self, total):
        ...         return jax.tree.map(lambda x: x / self.server.cohort, total)
    """

    round: Array
    items: int
    clients: int
    cohort: Array
    population: Array
    shared: Params
    messages: Params
    tables: tuple[str, ...]
    room: tuple[int, int]  # the most clients, and the most rows, that one device gives an aggregator
    noisy: Callable[..., Params]
    kept: Params
    _stream: Stream
    _noise: Stream

    def key(self, name: str, user: Array | None = None) -> Array:
        """A key for `jax.random`, new in each round and for each name. Without a `user` the whole cohort shares it."""
        return self.stream(name, user).key()

    def stream(self, name: str, user: Array | None = None) -> Stream:
        stream = self._stream.fold(np.uint32(zlib.crc32(name.encode())))
        return stream if user is None else stream.fold(user)

    def honest(self, uploads: Upload) -> Array:
        """`[clients]`: the uploads that arrived with their own noise, which an attacker does not add."""
        return (uploads.weight > 0) & (uploads.user < self.clients)

    def zeros(self) -> Params:
        """An empty sum of every message."""
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.messages)

    def add(self, sums: Params, uploads: Upload) -> Params:
        """`sums` plus a chunk's uploads, each times its weight."""

        def table(total: Array, x: Any) -> Array:
            if isinstance(x, tuple):  # the two factors of an outer product
                # With the weight on the vector, XLA forms the product inside a GPU's scatter, and never stores it.
                return add_rows(total, uploads.ids, x[0][..., None] * (x[1] * uploads.weight[:, None])[:, None])
            return add_rows(total, uploads.ids, x * jnp.expand_dims(uploads.weight, range(1, x.ndim)))

        def dense(total: Array, x: Any) -> Array:  # a product is faster on a CPU than a reduction
            if isinstance(x, tuple):
                return total + jnp.matmul((x[0] * uploads.weight[:, None]).T, x[1], precision="highest")
            return total + jnp.tensordot(uploads.weight.astype(x.dtype), x, 1, precision="highest")

        return {n: jax.tree.map(table if n in self.tables else dense, x, uploads.values[n]) for n, x in sums.items()}


class Part:
    """What transforms and aggregators share. Pass the class, not an instance: the engine makes one for each round.

    `keys` declares its own keys, as a method's does, and `config` holds the values of all keys.
    A run has an ε only if every part sets `keeps_guarantee`. A subclass of a built-in part must set it anew.
    """

    keys: ClassVar[dict[str, Key]] = {}
    keeps_guarantee: ClassVar[bool] = False
    server: Server  # during a round

    def __init__(self, config: Settings) -> None:
        self.config = config

    @property
    def name(self) -> str:
        """What messages call it."""
        return type(self).__name__

    def check(self) -> None:
        """Raise `InputError` if the keys do not go together. Here every value of `config` is a plain Python value."""

    def begin(self) -> None:
        """Compute what all clients of a round share, from `self.server`, and keep it on `self`."""

    def note(self) -> str | None:
        """What a result must say of it."""
        return None

    def against_noise(self) -> str | None:
        """Why a run with this part cannot have noise, if it cannot."""
        return None


class UploadTransform(Part):
    """A change to each upload, made on its client. List the classes in the key `upload.transforms`.

    It keeps the guarantee if it reads no other client's data, and its output's size shows nothing of this client's.
    A fake client skips it, unless it sets `enforced`.

    Examples:
        >>> class Sign(fr.uploads.UploadTransform):
        ...     def apply(self, upload, state, client):
        ...         return upload._replace(values=jax.tree.map(jnp.sign, upload.values)), state
    """

    after_clip: ClassVar[bool] = False  # whether it comes after the clip of `privacy.clip`, and not before
    enforced: ClassVar[bool] = False  # whether the server or the network sees to it, so that it binds attackers too
    remembered: ClassVar[bool] = True  # whether `client.clipped` applies it too

    def active(self) -> bool:
        """False leaves it out of the program."""
        return True

    def parameters(self, messages: dict[str, Parameter]) -> dict[str, Parameter]:
        """Its own private state on each client, such as a carried error."""
        return {}

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        """One client's new upload, and its new state. Rows of padding arrive as 0."""
        raise NotImplementedError

    def decode(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        """If `apply` changed the shapes, change them back. After the last `apply`, these run in reverse order."""
        return upload, state

    def server_state(self) -> Params:
        """What it keeps on the server from round to round. It finds that in `self.server.kept`."""
        return {}

    def server_update(self, sums: Params) -> Params:
        """The new state. `sums` has each `client.measures` whose name starts with _, over the uploads that arrived."""
        return {}

    def size(self, size: Size) -> Size:
        """What a message of this size becomes."""
        return size

    def pooled(self, sums: Params, count: Array, number: Array | None = None) -> Params:
        """For noise on every coordinate, too costly to draw for each client: add that of `count` uploads at once."""
        return sums

    def observed(self, values: Params, user: Array) -> Params:
        """The same noise on one whole upload, as the audit's server sees it."""
        return values

    def against_noise(self) -> str | None:
        return f"{self.name} comes after the clip and is not linear in the noise" if self.after_clip else None


class Aggregator(Part):
    """How the server combines a round's uploads. Name it, or pass the class, in the key `server.rule`.

    It keeps the guarantee if `add` is `server.add`, and `finish` reads the sums only through `server.noisy`.

    Examples:
        >>> class Sum(fr.aggregators.Aggregator):
        ...     def finish(self, total):
        ...         return total
    """

    _takes_factors = False  # whether `add` gives the values to `server.add` alone, which needs no product formed
    robust: ClassVar[bool] = False  # whether it weighs an upload by how it compares with the others
    keeps_uploads: ClassVar[bool] = False  # whether it holds single uploads, so that the cohort's size is compiled in

    def zero(self) -> Any:
        """What it has accumulated before any upload: a pytree of arrays."""
        return self.server.zeros()

    def add(self, total: Any, uploads: Upload) -> Any:
        """With one more chunk of uploads. Those of weight 0 must change nothing."""
        return self.server.add(total, uploads)

    def merge(self, total: Any) -> Any:
        """The total of all devices, from that of one."""
        return jax.lax.psum(total, AXIS)

    def finish(self, total: Any) -> Params:
        """What `Method.server_update` gets: for each message, something like its mean."""
        raise NotImplementedError

    def memory(self, cohort: float, rows: float, row_bytes: float, whole_bytes: float) -> float:
        """The bytes that it needs for a cohort with so many rows, where a whole upload has `whole_bytes`."""
        return 0

    def against_noise(self) -> str | None:
        return None if vouched_for(self) else f"{self.name} does not keep the guarantee, as it is not a noisy sum"


class Attack(Part):
    """What fake clients upload. Name it, or pass the class, in the key `attack.name`.

    A fake client sees what any client does: `self.server.shared`, and the keys. Its upload passes only the
    transforms that are `enforced`. It keeps the guarantee if it has a `width`, and reads no honest client's data.

    Examples:
        >>> class Idle(fr.attacks.Attack):
        ...     def forge(self, method, params, state, client):
        ...         params, upload = method.update(params, client)
        ...         return params, jax.tree.map(jnp.zeros_like, upload), state
    """

    # 0 gives each fake client a copy of a random honest client's history. A targeted attack names so many rows.
    width: ClassVar[int] = 0

    def first_round(self) -> int:
        """The first round, from 0, in which it uploads anything. A run that ends before is refused."""
        return 0

    def parameters(self, messages: dict[str, Parameter]) -> dict[str, Parameter]:
        """Each fake client's own state, which has no rows."""
        return {}

    def rows(self, target: Array, state: Params) -> Array:
        """The `[width]` distinct items whose rows it uploads, the target first. Padding is the catalogue's size."""
        return target[None]

    def forge(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params, Params]:
        """One fake client's new parameters, its upload, and its new state."""
        raise NotImplementedError


def vouched_for(part: Part) -> bool:
    """Whether it keeps the guarantee. A user's class inherits no such word from one of ours."""
    ours = [owner.__module__.startswith("fedjax_rec.") for owner in type(part).__mro__]
    said = ["keeps_guarantee" in vars(owner) for owner in type(part).__mro__].index(True)
    return part.keeps_guarantee and (ours[0] or not ours[said])


class Parts(NamedTuple):
    """The classes of one run. They reach the round among its settings, as `parts`."""

    transforms: tuple[type[UploadTransform], ...]
    aggregator: type[Aggregator]
    attack: type[Attack] | None
