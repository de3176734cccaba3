"""What a run inherits from the run whose parameters it starts with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from fedjax_rec.data import Dataset
from fedjax_rec.engine import Params, Simulator, State


class Inherited(Protocol):
    def placed(self, sim: Simulator, first_state: Callable[[Params], State]) -> State:
        """The first state, which `first_state` makes from some shared parameters, with the inherited ones in it."""


@dataclass(frozen=True)
class Start:
    """A stored run keeps all of this but the parameters, which its checkpoints have replaced."""

    note: str  # what was taken, from what
    privacy: dict[str, Any]  # of the earlier run, with that of its own start
    trained_on: Dataset  # its training part has all the pairs that the parameters have seen
    parameters: Inherited | None = None
