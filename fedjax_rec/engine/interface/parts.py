"""The protocol that all parts of a round follow, and two kinds of part: upload transforms and aggregators."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fedjax_rec.key import Keys
from fedjax_rec.noise.accounting import mechanism_of

from ..arrays import Params, factored, masked, only
from ..machine.devices import AXIS
from .client import Client
from .parameter import Parameters
from .server import Server, Settings
from .upload import Size, Upload


class Outcome(NamedTuple):
    """One client at the end of its round, as a part's `emit` sees it.

    Attributes:
        client: the `fr.Client`, with this round's samples.
        params: the parameters that its `update` returned.
        upload: its `Upload` as it reaches the server. The weight is 0 if it is lost.
        measures: its scalars for the history, such as `loss`.

    Examples:
        >>> def loss_if_heard(outcome):
        ...     return jnp.where(outcome.upload.weight > 0, outcome.measures["loss"], 0)
    """

    client: Client
    params: Params
    upload: Upload
    measures: Params


@struct.dataclass
class Tally:
    """A long vector with few entries, which a part may `emit` in place of the whole. The sum is a plain array.

    In a part that is `tiled`, the entries of all of a client's tiles are summed.

    Attributes:
        ids: the places of the entries. One that is `length` or more is ignored.
        values: the entries, in the shape of `ids`.
        length: of the vector.

    Examples:
        >>> def own_items(client):
        ...     return fr.Tally(client.ids, 1.0 * client.positive, client.items)
    """

    ids: Array
    values: Array
    length: int = struct.field(pytree_node=False)


class Part:
    """What every transform, aggregator, cohort rule, sampler and attack is. Pass the class, and not an instance.

    The engine makes a part anew in each round, so whatever must last is state:

    1. `init` gives its state on the server, and `parameters` declares its state on each client.
    2. Each client of the cohort runs `emit`, and the round sums the values.
    3. `update` makes the new state from the sums, and `metrics` makes columns of the history.

    `keys` declares its own keys, as a method's does, and `config` holds the values of all keys.
    A part that writes `emit`, `apply` or `add` moves the run to size classes, unless it sets `tiled` as a method may.
    A run has an ε only if every part sets `keeps_guarantee`, or sees nothing but uploads with their own noise. A
    subclass of a built-in part must set it anew.
    What a part emits has no clip and no noise, so a run in which a part of yours has `emit` and `update` has no ε.

    Examples:
        >>> class Unsampled(fr.Sampler):
        ...     def init(self):
        ...         return jnp.zeros(self.server.items)
        ...
        ...     def emit(self, outcome, state):
        ...         return fr.Tally(outcome.client.ids, outcome.client.counts, self.server.items), state
        ...
        ...     def update(self, sums):
        ...         return self.state + sums
        ...
        ...     def weights(self, counts):
        ...         return 1 / (1 + self.state)
        >>> fr.run("fedmf", data, {"client.sampler": Unsampled}, rounds=3)
    """

    keys: ClassVar[Keys] = {}
    keeps_guarantee: ClassVar[bool] = False
    enforced: ClassVar[bool] = False  # whether the server or the network sees to it, so that no client can skip it
    tiled: ClassVar[bool] = True  # as a method's. A class that writes a hook which sees rows must set it anew
    row_hooks: ClassVar[tuple[str, ...]] = ("emit", "apply", "decode", "zero", "add", "merge")
    # The name of its state in `server.kept`, which stored runs rely on. A dot sets it apart from a transform's names.
    entry: ClassVar[str] = ""

    def __init__(self, config: Settings) -> None:
        self.config = config
        self.server: Server = config.server  # None outside a round

    @property
    def name(self) -> str:
        """What messages call it."""
        return type(self).__name__

    @property
    def state_prefix(self) -> str:
        return f"{self.entry or type(self).__name__}: "  # of its state on a client; stored runs rely on it

    @property
    def state(self) -> Any:
        """Its state on the server, at the round's start."""
        return self.server.kept[self.entry]

    def as_kept(self, state: Any) -> Params:
        return {self.entry: state}

    def check(self) -> None:
        """Raise `InputError` if the keys do not go together. Here every value of `config` is a plain Python value."""

    def begin(self) -> None:
        """Compute what all clients of a round share, from `self.server`, and keep it on `self`."""

    def init(self) -> Any:
        """Its state on the server before the first round: a pytree of arrays."""
        return ()

    def parameters(self, messages: Parameters) -> Parameters:
        """Its own private state on each client, such as a carried error."""
        return {}

    def emit(self, outcome: Outcome, state: Params) -> tuple[Any, Params]:
        """One client's values to sum over the cohort, as a pytree; and the part's new `state` on that client."""
        return {}, state

    def update(self, sums: Any) -> Any:
        """Its new state on the server, from the sums of `emit`."""
        return self.state

    def metrics(self, sums: Any) -> Params:
        """Scalars for the history, from the sums of `emit`."""
        return {}

    def note(self) -> str | None:
        """What a result must say of it."""
        return None

    def against_noise(self) -> str | None:
        """Why a run with this part cannot have noise, if it cannot."""
        return None

    def against_pooling(self) -> str | None:
        """Why one draw of noise on the sum will not do, if so. Each client then draws its own local noise."""
        return None


class UploadTransform(Part):
    """A change to each upload, made on its client. List the classes in the key `upload.transforms`.

    It keeps the guarantee if it reads no other client's data, and its output's size shows nothing of this client's.
    One that is `after_clip` also comes after a client's local noise. It then gets a row for every item and none of the
    client's data, and so keeps the guarantee whatever it does. Only the data's users run it, unless it sets `enforced`.
    Its state on the server is a dictionary, whose entries join `self.server.kept`.

    Examples:
        >>> class Sign(fr.uploads.UploadTransform):
        ...     def apply(self, upload, state, client):
        ...         return upload._replace(values=jax.tree.map(jnp.sign, upload.values)), state
    """

    tiled = True
    after_clip: ClassVar[bool] = False  # whether it comes after the clip of `privacy.clip`, and not before
    remembered: ClassVar[bool] = True  # whether `client.clipped` applies it too

    @property
    def state(self) -> Params:
        return only(self.init(), self.server.kept)

    def as_kept(self, state: Params) -> Params:
        return state

    def active(self) -> bool:
        """False leaves it out of the program."""
        return True

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        """One client's new upload, and its new state. Rows of padding arrive as 0."""
        raise NotImplementedError

    @factored
    def decode(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        """If `apply` changed the shapes, change them back. After the last `apply`, these run in reverse order."""
        return upload, state

    def server_state(self) -> Params:
        """With `upload.side` and `server_update`, a short way to keep state on the server: this is `init`."""
        return {}

    def server_update(self, sums: Params) -> Params:
        """The new state. `sums` has each entry of `upload.side`, summed over the `sums["arrived"]` uploads."""
        return self.state

    def init(self) -> Params:
        return self.server_state()

    def emit(self, outcome: Outcome, state: Params) -> tuple[Any, Params]:
        sent = outcome.upload.side | {"arrived": jnp.ones(())} if self.state else {}
        return masked(self.server.honest(outcome.upload), sent), state

    def update(self, sums: Any) -> Params:
        if self.server.secret:
            sums = sums | {"arrived": self.config["participation"] * self.server.clients}
        return self.server_update(sums) if self.state else {}

    def size(self, size: Size) -> Size:
        """What a message of this size becomes."""
        return size

    def against_pooling(self) -> str | None:
        return f"{self.name} comes after the clip and is not linear in the noise" if self.after_clip else None

    def hands_on(self, client: Client) -> Client:
        # The client that the following transforms get.
        return client


class Aggregator(Part):
    """How the server combines a round's uploads. Name it, or pass the class, in the key `server.rule`.

    The round adds the noise to a total that is one sum of the messages, or that holds one as `sums` beside its
    `count`. A rule with other sums asks `server.noisy` for each. It may set `keeps_guarantee` if `add` is `server.add`,
    and `finish` reads no sum without its noise. Any other rule gets whole uploads that each have their own local
    noise, which is slower but keeps the ε too. It cannot have central noise.

    Examples:
        >>> class Sum(fr.aggregators.Aggregator):
        ...     def finish(self, total):
        ...         return total
    """

    entry = "server.rule"
    tiled = True
    robust: ClassVar[bool] = False  # whether it weighs an upload by how it compares with the others
    keeps_uploads: ClassVar[bool] = False  # whether it holds single uploads, so that the cohort's size is compiled in
    divides_by_expected: ClassVar[bool] = False  # whether its mean of a secret cohort is over the expected weight

    def zero(self) -> Any:
        """What it has accumulated before any upload: a pytree of arrays."""
        return self.server.zeros()

    @factored
    def add(self, total: Any, uploads: Upload) -> Any:
        """With one more chunk of uploads. Those of weight 0 must change nothing."""
        return self.server.add(total, uploads)

    def merge(self, total: Any) -> Any:
        """The total of all devices, from that of one."""
        return jax.lax.psum(total, AXIS)

    def finish(self, total: Any) -> Params:
        """What `Method.server_update` gets: for each message, something like its mean."""
        raise NotImplementedError

    def conclude(self, total: Any, state: Any) -> tuple[Params, Any]:
        """The aggregate and the new state. A rule whose state follows its total writes this for `finish`."""
        return self.finish(total), state

    def ready(self, arrived: Array, state: Any) -> Array:
        """Whether the server steps, after `conclude` gave that `state`. By default it does if an upload has arrived.

        It cannot tell that a secret cohort was empty, so under central noise it then steps on the noise.
        """
        if self.server.secret and not self.server.privacy.mechanism.local:
            return (arrived > 0) | (self.config.get("privacy.noise", 0) > 0)
        return arrived > 0

    def memory(self, cohort: float, rows: float, row_bytes: float, whole_bytes: float) -> float:
        """The bytes that it needs for a cohort with so many rows, where a whole upload has `whole_bytes`."""
        return 0

    def against_pooling(self) -> str | None:
        if self.keeps_uploads and mechanism_of(self.config).local:
            return f"{self.name} keeps single uploads"
        return None if vouched_for(self) else f"{self.name} does not set keeps_guarantee, to say that it is a noisy sum"


def is_ours(owner: type) -> bool:
    return owner.__module__.startswith("fedjax_rec.")


def own_members(owner: object) -> set[str]:
    """The names that a user's classes have written, among those of a method or a part."""
    return {name for cls in type(owner).__mro__[:-1] if not is_ours(cls) for name in vars(cls)}


def vouched_for(part: Part) -> bool:
    """Whether the part keeps the guarantee.

    A subclass must set `keeps_guarantee` itself, since it may have changed what its built-in parent does.
    """
    setter = next(owner for owner in type(part).__mro__ if "keeps_guarantee" in vars(owner))
    return part.keeps_guarantee and (is_ours(type(part)) or not is_ours(setter))


def overrides(owner: Any, hook: str) -> bool:
    """Whether a method's or a part's class has another `hook` than the default, which the engine can then skip."""
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    return sum(hook in vars(cls) for cls in classes) > 1


def runs_on_tiles(owner: Any) -> bool:
    """Whether a method or a part is `tiled`. The class that says so answers only for the `row_hooks` that it has."""
    classes = type(owner).__mro__
    answering = next(cls for cls in classes if "tiled" in vars(cls))
    return owner.tiled and all(cls in answering.__mro__ for cls in classes if vars(cls).keys() & set(owner.row_hooks))
