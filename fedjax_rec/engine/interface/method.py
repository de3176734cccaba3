"""What a method tells the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import optax
from jax import Array
from jax.typing import ArrayLike

from fedjax_rec.engine.local.optimizers import OPTIMIZERS, adam_along, named_optimizer
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, declare

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from fedjax_rec.engine.interface.client import Client

Params = dict[str, Any]
OPTIMIZER = declare(
    "client.optimizer", "sgd", "the clients' optimiser, fresh each round; momentum is 0.9", choices=tuple(OPTIMIZERS)
)
LR = declare("client.lr", 1.0, "the clients' learning rate")


@dataclass(frozen=True)
class Parameter:
    """One named parameter of a method.

    `init(key, shape)` makes it. With `rows` it has a row of `shape` for each item: for `all` items or, if
    private, only for the items of the client's `history`. Without, it may be any pytree, such as a flax
    module's weights. Private rows start the same on every client; other private parameters are drawn for each,
    unless they are `common`.
    """

    init: Callable[[Array, tuple[int, ...]], Any]
    shape: tuple[int, ...] = ()
    shared: bool = False
    rows: Literal["all", "history"] | None = None
    trained: bool = True  # False for bookkeeping, which the theory's measures pass over
    copy_of: str | None = None  # the shared parameter that this private one starts equal to
    common: bool = False


class Method:
    """A federated method, written for one client. Subclass it and pass the class where a method's name goes.

    `config` maps dotted keys to values. Python may not branch on those that are traced: see `Key`.
    A parameter with a row for each item arrives as `[rows, ...]`, holding only the rows that are needed.
    """

    name: ClassVar[str] = "custom"
    source: ClassVar[str] = ""
    keys: ClassVar[dict[str, Key]] = {}  # its own, beside those of the classes that it extends
    presets: ClassVar[dict[str, dict[str, Any]]] = {"tuned": {}}
    # Changes to a preset under another `privacy.mechanism`, by the mechanism and then the preset.
    mechanism_presets: ClassVar[dict[str, dict[str, dict[str, Any]]]] = {}
    uploads: ClassVar[bool] = True
    federated: ClassVar[bool] = True  # False for a centralised reference, which has no traffic and no ε
    without: ClassVar[tuple[str, ...]] = ()  # keys that start so are refused, and stay as the preset has them
    buffer: ClassVar[tuple[str, ...]] = ()  # the private parameters that calibrate; at zero they do nothing
    whole_table: ClassVar[bool] = False  # whether `update` needs every item's row, not only the sampled ones

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    def check(self) -> None:
        """Raise `InputError` if the keys do not go together. Here every value of `config` is a plain Python value."""

    def parameters(self) -> dict[str, Parameter]:
        """Each parameter, and where it lives."""
        raise NotImplementedError

    def fit(self, train: csr_array) -> Params:
        """Private parameters, `[clients, ...]`, that start from a computation on the host and not from `init`.

        `train` is the `[clients, items]` matrix of training interactions. Here `config` has no traced keys.
        """
        return {}

    def score(self, params: Params) -> Array:
        """The `[rows]` logits of the item rows in `params`. A row's score may not depend on other rows."""
        raise NotImplementedError

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        """One client's round: its new parameters, and its upload, a change to each shared parameter."""
        raise NotImplementedError

    def measure(self, params: Params, client: Client) -> dict[str, Array]:
        """Scalars taken after `update`. Their means over the cohort land in the history."""
        return {}

    def measure_server(self, before: Params, after: Params) -> dict[str, Array]:
        """Scalars for the history, from the shared parameters before and after the server's step."""
        return {}

    def optimizer(self, rate: ArrayLike, weight_decay: ArrayLike | None = None) -> optax.GradientTransformation:
        """The optimiser that `client.optimizer` names, with `weight_decay`·θ added to the gradient."""
        return named_optimizer(OPTIMIZER(self.config), rate, weight_decay)

    def optimizer_along(self, rate: ArrayLike, vector: Array) -> optax.GradientTransformation:
        """The same steps, sooner, for item rows whose gradients are all multiples of `vector`."""
        return adam_along(rate, vector) if OPTIMIZER(self.config) == "adam" else self.optimizer(rate)


def own_keys(method: type[Method]) -> dict[str, Key]:
    """The keys that a method and its base classes declare."""
    tables = [table for owner in method.__mro__[::-1] if isinstance(table := vars(owner).get("keys"), Mapping)]
    keys = {name: key for table in tables for name, key in table.items()}
    for name, key in keys.items():
        if not isinstance(key, Key):
            raise InputError(
                f"{method.__name__}.keys[{name!r}] must be a fr.Key, such as fr.Key({key!r}, 'its meaning')."
            )
    return keys
