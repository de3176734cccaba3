"""Measurements inside the compiled round. They visit the cohort again, after the server's step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import Params
from ..machine.devices import AXIS
from .client import Client
from .contracts import with_measures
from .method import Method

Values = dict[str, Array]


@dataclass(frozen=True)
class View:
    """One client at the end of a round. Item rows are those of its working set, as `[rows, ...]`.

    Attributes:
        method: the method, with its `config`.
        client: its loss on this round's samples, and each row's label and count.
        local: its parameters after its update: its private ones and its copy of the shared ones.
        server: the same private ones, with the server's new shared ones.
        history_rows: the first rows, which hold its history and then perhaps other rows.

    Examples:
        >>> def swap(view):
        ...     return {"swap": view.client.loss(view.server) - view.client.loss(view.local)}
    """

    method: Method
    client: Client
    local: Params
    server: Params
    history_rows: int


@dataclass(frozen=True)
class Survey:
    """What one probe saw of all clients in one round. Its `summarise` gets this.

    Attributes:
        method: the method, with its `config`.
        before: the shared parameters at the round's start.
        after: and at its end.

    Examples:
        >>> def longest(survey):
        ...     return {"longest": jnp.nanmax(survey.clients("length"))}
    """

    method: Method
    before: Params
    after: Params
    _values: Values  # [slots, ...], as is the memory
    _memory: Values
    _by_item: Values  # [items]: this device's sums of the values that have a row for each item of a history

    def names(self) -> list[str]:
        """Those of the values that `look` gave."""
        return list(self._values)

    def clients(self, name: str) -> Array:
        """A scalar for every client, in no useful order. It is NaN for those outside the cohort."""
        return jax.lax.all_gather(self._values[name], AXIS, tiled=True)

    def remembered(self, name: str) -> Array:
        """Likewise from the clients' memory, which those outside the cohort have too."""
        return jax.lax.all_gather(self._memory[name], AXIS, tiled=True)

    def items(self, name: str) -> Array:
        """For each item, the sum over the cohort of a value that clients gave for their history rows."""
        return jax.lax.psum(self._by_item[name], AXIS)


class Probe:
    """A measurement with a memory. Instances must be hashable; equal ones share a compilation.

    It is no `fr.Part`, since it changes nothing. Unless it sets `tiled`, it visits the cohort in size classes.

    Examples:
        >>> class Length(fr.Probe):
        ...     def look(self, view, memory):
        ...         return {"length": jnp.linalg.norm(view.local["p"])}, memory
        >>> fr.run("fedmf", data, rounds=2, probes=[Length()]).history["length"]
    """

    every: int = 1  # it looks at the rounds that are multiples of this
    tiled: ClassVar[bool] = False  # as a method's. Otherwise it visits the cohort in size classes
    row_hooks: ClassVar[tuple[str, ...]] = ("look",)

    def check(self, method: Method) -> None:
        """Raise `InputError` if the measurement does not apply to the method."""

    def client_memory(self, history_rows: int) -> Values:
        """What it keeps on each client, at the start."""
        return {}

    def server_memory(self, items: int) -> Values:
        """What it keeps on the server, at the start."""
        return {}

    def look(self, view: View, memory: Values) -> tuple[Values, Values]:
        """One client's values, and its new memory."""
        raise NotImplementedError

    def summarise(self, survey: Survey, memory: Values) -> tuple[Values, Values]:
        """Scalars for the history, and the server's new memory. By default, means over the cohort."""
        return {name: jnp.nanmean(survey.clients(name)) for name in survey.names()}, memory


@dataclass(frozen=True)
class FunctionProbe(Probe):
    """A user's function from a `View` to named scalars."""

    function: Callable[[View], Mapping[str, Any]]

    def look(self, view: View, memory: Values) -> tuple[Values, Values]:
        return with_measures({}, "A probe", self.function(view)), memory
