"""The declaration of one parameter."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from jax import Array
from jax.nn.initializers import zeros
from optax import tree


@dataclass(frozen=True)
class Parameter:
    """One named parameter of a method.

    Private rows start the same on every client. Other private parameters are drawn for each, unless they are `common`.

    Attributes:
        init: `init(key, shape)` makes it. Without `rows` it may give any pytree, such as a flax module's weights.
        shape: of one row, if it has `rows`.
        shared: whether the server holds it. Otherwise each client has its own.
        rows: it is `[items, *shape]` with `all`. A private one may have rows only for the client's `history`.
        trained: False for bookkeeping, on which the server takes no step and which probes pass over.
        copy_of: the shared parameter that this private one starts equal to.
        common: whether all clients start with the same value.
        per_client: with `shared`, the server holds one for each client, as `[clients, ...]`.
        over_cohort: divide the sum of its uploads by the cohort's size, and not by the number that arrived.
        given: it is data, which is never trained, billed or checkpointed. `item_features` and `user_features` arrive
            as `fr.Features`. `new_items` is `[rows]`, true for an item that nobody trains on.
        derived: a shared one that `broadcast` computes in each round, and that the server does not store.
        sent: False for a shared one that stays on the server.

    Examples:
        >>> table = fr.Parameter(jax.nn.initializers.normal(0.1), (16,), shared=True, rows="all")
    """

    init: Callable[[Array, tuple[int, ...]], Any] = zeros
    shape: tuple[int, ...] = ()
    shared: bool = False
    rows: Literal["all", "history"] | None = None
    trained: bool = True
    copy_of: str | None = None
    common: bool = False
    per_client: bool = False
    over_cohort: bool = False
    given: Literal["item_features", "user_features", "new_items"] | None = None
    derived: bool = False
    sent: bool = True

    def __post_init__(self) -> None:
        if self.given:
            object.__setattr__(self, "trained", False)


Parameters = dict[str, Parameter]


def zeroed(parameter: Parameter) -> Parameter:
    """A parameter of the same shape that starts at zero."""
    return replace(parameter, init=lambda *arguments: tree.zeros_like(parameter.init(*arguments)))
