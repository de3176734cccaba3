"""Move clients' arrays between the host, where they are in the order of the clients' numbers, and the devices."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from ..arrays import BLOCK, MEMBERS, Ragged, Spans, is_ragged
from ..machine.devices import BY_CLIENT, place
from .roster import Roster


@dataclass(frozen=True)
class Placement:
    """Where each client of a roster lies. On the host, the `blocks` of a `Ragged` are `[rows, ...]` with no padding."""

    mesh: Mesh
    numbers: np.ndarray  # of the client in each slot of each device; -1 is padding
    spans: dict[str, Spans]
    silo_of: np.ndarray | None = None  # with it, rows for silos' members are in the order of the users' numbers

    @classmethod
    def of(cls, roster: Roster, mesh: Mesh, silo_of: Any = None) -> Self:
        return cls(mesh, *process_allgather((roster.data.number, roster.spans, silo_of), tiled=True))

    @cached_property
    def slots(self) -> np.ndarray:
        """The slot of each client, counted through all devices."""
        return np.argsort(self.numbers)[(self.numbers < 0).sum() :]

    def sizes(self, of: str) -> np.ndarray:
        """Each client's number of rows."""
        return self.spans[of].size[self.slots]

    def to_host(self, tree: Any) -> Any:
        """Every host must call this."""

        def one(x: Any) -> Any:
            if not is_ragged(x):
                return on_host(x)[self.slots]
            rows = on_host(x.blocks).reshape(-1, *x.blocks.shape[2:])
            return replace(x, blocks=rows[self._rows(x.of)], tail=self.to_host(x.tail))

        return jax.tree.map(one, tree, is_leaf=is_ragged)

    def to_devices(self, tree: Any) -> Any:
        def spread(values: np.ndarray, places: np.ndarray, *shape: int, fill: int = 0) -> jax.Array:
            array = np.full((np.prod(shape), *values.shape[1:]), fill, values.dtype)
            array[places] = values
            return place(array.reshape(*shape, *values.shape[1:]), self.mesh, BY_CLIENT)

        def one(x: Any) -> Any:
            if not is_ragged(x):
                return spread(np.asarray(x), self.slots, len(self.numbers))
            blocks = spread(x.blocks, self._rows(x.of), self.mesh.size * self.spans[x.of].blocks, BLOCK, fill=x.fill)
            return replace(x, blocks=blocks, tail=self.to_devices(x.tail))

        return jax.tree.map(one, tree, is_leaf=is_ragged)

    def host_shapes(self, shapes: Any) -> Any:
        """The shapes that `to_host` gives for arrays of these."""

        def one(x: Any) -> Any:
            if not is_ragged(x):
                return jax.ShapeDtypeStruct((len(self.slots), *x.shape[1:]), x.dtype)
            rows = jax.ShapeDtypeStruct((int(self.sizes(x.of).sum()), *x.blocks.shape[2:]), x.blocks.dtype)
            return replace(x, blocks=rows, tail=self.host_shapes(x.tail))

        return jax.tree.map(one, shapes, is_leaf=is_ragged)

    def padded(self, x: Ragged, width: int) -> np.ndarray:
        """`[clients, width, ...]`, from what `to_host` gave."""
        table = np.full((len(self.slots), width, *x.blocks.shape[1:]), x.fill, x.blocks.dtype)
        table[np.arange(width) < self.sizes(x.of)[:, None]] = x.blocks
        return table

    def _rows(self, of: str) -> np.ndarray:
        """The place of each client's rows, counted through all devices."""
        spans = self.spans[of]
        device = self.slots // (len(self.numbers) // self.mesh.size)
        rows = ranges((device * spans.blocks + spans.first[self.slots]) * BLOCK, self.sizes(of))
        if of != MEMBERS or self.silo_of is None:
            return rows
        return rows[np.argsort(np.argsort(self.silo_of, kind="stable"))]


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`range(start, start + size)` for each start and size, end to end."""
    dtype = np.int32 if (starts + sizes).max(initial=0) < 2**31 else np.int64
    steps = np.repeat((starts - np.cumsum(sizes) + sizes).astype(dtype), sizes)
    steps += np.arange(len(steps), dtype=dtype)
    return steps


def on_host(leaf: jax.Array) -> np.ndarray:
    """JAX keeps an array's host copy for as long as the array lives, so this asks another view of it."""
    shards = [shard.data for shard in leaf.addressable_shards]
    return process_allgather(jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards), tiled=True)
