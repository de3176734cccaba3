"""Ragged clients as a few padded arrays, each dealt evenly to the devices."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh

from fedjax_rec.data import Dataset

from ..arrays import Params, take
from ..local.tasks import ClientData
from ..machine.devices import BY_CLIENT, place
from ..plans.plan import Plan
from .client_data import Holdings
from .sizing import chunk_clients


@struct.dataclass
class SizeClass:
    """Clients of one population whose histories have a like length. A client's place among them is its slot."""

    data: ClientData
    fitted: Params  # [clients, ...], what the method's `fit` gave
    population: int = struct.field(pytree_node=False)  # its place in the plan; 0 is the data's users
    guests: int = struct.field(pytree_node=False)  # how many were enrolled, if they are not the data's users
    width: int = struct.field(pytree_node=False)  # rows of a working set
    chunk: int = struct.field(pytree_node=False)  # clients in one vmap

    @property
    def slots(self) -> int:
        return len(self.data.number)

    def client(self, slot: Array) -> ClientData:
        """One client's data. A slot past the end is padding."""
        data = take(self.data, slot)
        real = slot < self.slots
        return replace(data, number=jnp.where(real, data.number, -1), size=data.size * real)


def batch_clients(
    data: Dataset,
    plan: Plan,
    mesh: Mesh,
    fitted: Params,
    bounds: Sequence[int],
    chances: np.ndarray | None,
    members: np.ndarray | None,
    room: Sequence[int] | None,
) -> tuple[SizeClass, ...]:
    """The size classes that end at `bounds`, for the users in `members` or all. Then one for each kind of guest."""
    sizes = data.train.sizes
    holdings = Holdings(data, plan, chances)

    def size_class(index: int, numbers: np.ndarray, users: np.ndarray, longest: int, slots: int = 0) -> SizeClass:
        population = plan.populations[index]
        users = _dealt(users, slots, mesh.size)
        held = population.holdings(holdings.of(_dealt(numbers, slots, mesh.size), users, longest), data)
        arrays = {"data": held, "fitted": jax.tree.map(itemgetter(users), fitted)}
        width = population.width or int(plan.width(longest))
        return SizeClass(
            **jax.tree.map(lambda x: place(x, mesh, BY_CLIENT), arrays),
            population=index,
            guests=len(numbers) if index else 0,
            width=width,
            chunk=chunk_clients(width, plan, len(users) // mesh.size),
        )

    members = np.arange(data.users) if members is None else members
    by_size = members[np.argsort(sizes[members], kind="stable")]
    groups = np.split(by_size, np.searchsorted(sizes[by_size], bounds[:-1], side="right"))
    shapes = zip(bounds, room or [0] * len(bounds), strict=True)
    classes = [size_class(0, users, users, *shape) for users, shape in zip(groups, shapes, strict=True)]
    for index, population in enumerate(plan.populations[1:], 1):
        if len(users := population.enrol(data)):
            classes.append(
                size_class(index, data.users + np.arange(len(users)), users, int(sizes[users].max(initial=1)))
            )
    return tuple(classes)


def _dealt(numbers: np.ndarray, slots: int, devices: int) -> np.ndarray:
    """Dealt in turn, so that every device gets a like shard, still in order of size. Padding is -1."""
    slots = max(slots, len(numbers))
    padded = np.pad(numbers, (0, slots - len(numbers) + -slots % devices), constant_values=-1)
    return padded.reshape(-1, devices).T.ravel().astype(np.int32)


def of_users(classes: Sequence[SizeClass]) -> list[SizeClass]:
    """The size classes of the data's users, which come first."""
    return [group for group in classes if not group.guests]
