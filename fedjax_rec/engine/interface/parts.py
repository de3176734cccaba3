"""The parts of a round beside the method: upload transforms, and the server's aggregator."""

from typing import Any, ClassVar

import jax
from jax import Array

from fedjax_rec.key import Keys
from fedjax_rec.noise.accounting import mechanism_of

from ..arrays import Params, factored
from ..machine.devices import AXIS
from .client import Client
from .parameter import Parameters
from .server import Server, Settings
from .upload import Size, Upload


class Part:
    """What the parts of a round share. Pass the class, not an instance: the engine makes one for each round.

    `keys` declares its own keys, as a method's does, and `config` holds the values of all keys.
    A run has an ε only if every part sets `keeps_guarantee`. A subclass of a built-in part must set it anew.
    """

    keys: ClassVar[Keys] = {}
    keeps_guarantee: ClassVar[bool] = False

    def __init__(self, config: Settings) -> None:
        self.config = config
        self.server: Server = config.server  # None outside a round

    @property
    def name(self) -> str:
        """What messages call it."""
        return type(self).__name__

    @property
    def state_prefix(self) -> str:
        return f"{type(self).__name__}: "  # stored runs rely on it

    def check(self) -> None:
        """Raise `InputError` if the keys do not go together. Here every value of `config` is a plain Python value."""

    def begin(self) -> None:
        """Compute what all clients of a round share, from `self.server`, and keep it on `self`."""

    def parameters(self, messages: Parameters) -> Parameters:
        """Its own private state on each client, such as a carried error."""
        return {}

    def note(self) -> str | None:
        """What a result must say of it."""
        return None

    def against_noise(self) -> str | None:
        """Why a run with this part cannot have noise, if it cannot."""
        return None


class UploadTransform(Part):
    """A change to each upload, made on its client. List the classes in the key `upload.transforms`.

    It keeps the guarantee if it reads no other client's data, and its output's size shows nothing of this client's.
    Only the data's users run it, unless it sets `enforced`.

    Examples:
        >>> class Sign(fr.uploads.UploadTransform):
        ...     def apply(self, upload, state, client):
        ...         return upload._replace(values=jax.tree.map(jnp.sign, upload.values)), state
    """

    after_clip: ClassVar[bool] = False  # whether it comes after the clip of `privacy.clip`, and not before
    enforced: ClassVar[bool] = False  # whether the server or the network sees to it, so that no client can skip it
    remembered: ClassVar[bool] = True  # whether `client.clipped` applies it too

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
        """What it keeps on the server from round to round. It finds that in `self.server.kept`."""
        return {}

    def server_update(self, sums: Params) -> Params:
        """The new state. `sums` has each entry of `upload.side`, summed over the `sums["arrived"]` uploads."""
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

    robust: ClassVar[bool] = False  # whether it weighs an upload by how it compares with the others
    keeps_uploads: ClassVar[bool] = False  # whether it holds single uploads, so that the cohort's size is compiled in
    divides_by_expected: ClassVar[bool] = False  # whether its mean of a secret cohort is over the expected weight

    def init(self) -> Any:
        """What it keeps from round to round, at the start: a pytree of arrays."""
        return ()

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
        """The aggregate and the new state. A rule that has an `init` writes this in place of `finish`."""
        return self.finish(total), state

    def ready(self, arrived: Array, state: Any) -> Array:
        """Whether the server steps, after `conclude` gave that `state`. By default it does if an upload has arrived.

        It cannot tell that a secret cohort was empty, so under central noise it then steps on the noise.
        """
        if self.server.secret and not mechanism_of(self.config).local:
            return (arrived > 0) | (self.config.get("privacy.noise", 0) > 0)
        return arrived > 0

    def memory(self, cohort: float, rows: float, row_bytes: float, whole_bytes: float) -> float:
        """The bytes that it needs for a cohort with so many rows, where a whole upload has `whole_bytes`."""
        return 0

    def against_noise(self) -> str | None:
        return None if vouched_for(self) else f"{self.name} does not set keeps_guarantee, to say that it is a noisy sum"


def is_ours(owner: type) -> bool:
    return owner.__module__.startswith("fedjax_rec.")


def vouched_for(part: Part) -> bool:
    """Whether the part keeps the guarantee.

    A subclass must set `keeps_guarantee` itself, since it may have changed what its built-in parent does.
    """
    setter = next(owner for owner in type(part).__mro__ if "keeps_guarantee" in vars(owner))
    return part.keeps_guarantee and (is_ours(type(part)) or not is_ours(setter))
