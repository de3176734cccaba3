"""A kind of client. The data's users are one population, and an attack adds another."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_rec.data import Dataset

from ..arrays import Params, call
from ..local.negatives import Samples
from ..local.tasks import ClientData
from .client import Client
from .contracts import pair
from .method import Method
from .parts import Part

SomePart = TypeVar("SomePart", bound=Part)


class Population(Part):
    """The data's users. A subclass adds clients, whose numbers follow the users', and who are not evaluated."""

    entry = "engine.users"
    width = 0  # the rows of each working set, if the population names them in `samples`
    measured = True  # whether its clients count in the history's means

    def count(self) -> Any:
        """How many clients it has. That may follow a traced key, up to the number that was enrolled."""
        return self.config["clients"]

    def first_round(self) -> int:
        """The first round, from 0, in which its clients upload anything."""
        return 0

    def present(self, numbers: Array) -> Array:
        """Which of the enrolled clients are among those counted."""
        return numbers >= 0

    def enrol(self, data: Dataset) -> np.ndarray:
        """For each of its clients, the user whose data that client is given."""
        return np.arange(data.users)

    def holdings(self, given: ClientData, data: Dataset) -> ClientData:
        """What its clients hold, from the data that they were given. This runs on the host."""
        return given

    def chosen(self, numbers: Array) -> Array:
        """Which of an added population take part in this round. The data's users follow `cohort.rule`."""
        raise NotImplementedError

    def samples(self, data: ClientData, state: Params) -> Samples:
        """One client's working set, if the population has a `width`."""
        raise NotImplementedError

    def runs(self, parts: Sequence[SomePart]) -> list[SomePart]:
        """Those of the round's parts that its clients run."""
        return [part for part in parts if part is self or not isinstance(part, Population)]

    def train(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params, Params]:
        """One client's new parameters, its upload, and the new state of the population's own `parameters`."""
        result = call(method, "update", params, client)
        return *pair(f"{method.name}'s update", result, "two dictionaries: its parameters and its upload"), state


@jax.jit
def cohort_size(participation: Any, clients: int) -> Array:
    return jnp.clip(jnp.round(participation * clients).astype(jnp.int32), 1, clients)
