"""Arrays with another number of rows for each client, stored end to end with little padding."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from .blocks import leading, put, take

BLOCK = 8  # A client's rows are padded to whole blocks of this many, which move faster than single rows.
# What a client has a row for. Checkpoints store these names.
HISTORY, WORKING_SET, AVOIDED = "history", "working set", "avoided"
MEMBERS, PAIRS = "members", "pairs"  # a silo's users, and their interactions


@struct.dataclass
class Ragged:
    """Every client's rows of one array. The last block is padding, and belongs to no client."""

    blocks: Any  # [blocks, BLOCK, ...]
    of: str = struct.field(pytree_node=False)  # which `Spans` say where each client's rows lie
    fill: int = struct.field(pytree_node=False, default=0)  # the value of padding
    tail: Any = None  # [clients, rows, ...]: further rows, which follow the padding when a client's are read


@struct.dataclass
class Spans:
    """Where each client's rows lie in a `Ragged`, on one device. A slot past the last client has no rows."""

    first: Any  # [clients], the client's first block
    size: Any  # [clients], its number of rows
    blocks: int = struct.field(pytree_node=False)

    def read(self, stored: Ragged, slot: Array, rows: int) -> Array:
        """`[rows, ...]` of one client, and then its tail."""
        found = take(stored.blocks, self._blocks_of(slot, rows))
        found = found.reshape(-1, *found.shape[2:])[:rows]
        return found if stored.tail is None else jnp.concatenate([found, take(stored.tail, slot)])

    def write(self, stored: Ragged, slots: Array, values: Array, rows: int) -> Ragged:
        """The inverse of `read`, for the `[clients, rows, ...]` values of several clients."""
        index = jax.vmap(self._blocks_of, (0, None))(slots, rows)
        head = jax.vmap(resized, (0, None))(values, index.shape[1] * BLOCK)
        tail = None if stored.tail is None else put(stored.tail, slots, values[:, rows:])
        return replace(
            stored, blocks=self._written(stored, slots, jnp.arange(head.shape[1])[None], index, head), tail=tail
        )

    def read_tile(self, stored: Ragged, slot: Array, number: Array, rows: int) -> Array:
        """`[rows, ...]`: one client's rows from `number` times `rows` on."""
        if rows % BLOCK:
            return self.read_rows(stored, slot, number * rows + jnp.arange(rows))
        found = take(stored.blocks, self._blocks_of(slot, rows, number))
        return found.reshape(-1, *found.shape[2:])

    def write_tiles(self, stored: Ragged, slots: Array, numbers: Array, values: Array, rows: int) -> Ragged:
        """The inverse of `read_tile`, for a chunk of tiles."""
        places = numbers[:, None] * rows + jnp.arange(rows)[None]
        if rows % BLOCK:
            return self.write_rows(stored, slots, places, values[:, :rows])
        index = jax.vmap(self._blocks_of, (0, None, 0))(slots, rows, numbers)
        return replace(stored, blocks=self._written(stored, slots, places, index, values[:, :rows]))

    def read_rows(self, stored: Ragged, slot: Array, places: Array) -> Array:
        """Any of one client's rows."""
        return take(stored.blocks, self._index(slot, places))

    def write_rows(self, stored: Ragged, slots: Array, places: Array, values: Array) -> Ragged:
        return replace(stored, blocks=put(stored.blocks, jax.vmap(self._index)(slots, places), values))

    def filled(self, of: str, table: Array, fill: int = 0) -> Ragged:
        """An array in which every client starts with the first rows of `table`. A table of one row is repeated."""
        blocks = jnp.arange(self.blocks)
        if len(table) > 1:
            blocks -= take(self.first, self.owners())
        return Ragged(take(table, BLOCK * blocks[:, None] + jnp.arange(BLOCK)[None]).at[-1].set(fill), of, fill)

    def owners(self) -> Array:
        """The slot of each block."""
        return jnp.searchsorted(self.first, jnp.arange(self.blocks), side="right") - 1

    def _written(self, stored: Ragged, slots: Array, places: Array, index: Array, values: Array) -> Array:
        real = places < take(self.size, slots)[:, None]
        values = jnp.where(leading(real, values), values, stored.fill)
        return put(stored.blocks, index, values.reshape(*index.shape, *stored.blocks.shape[1:]))

    def _index(self, slot: Array, places: Array) -> tuple[Array, Array]:
        first, size = take((self.first, self.size), slot)
        return jnp.where(
            (places < size) & (slot < len(self.size)), first + places // BLOCK, self.blocks
        ), places % BLOCK

    def _blocks_of(self, slot: Array, rows: int, tile: Array | int = 0) -> Array:
        """Past the client's own blocks comes a number that `take` reads as the padding, and that `put` ignores."""
        first, size = take((self.first, self.size), slot)
        steps = jnp.arange(-(-rows // BLOCK)) + tile * (rows // BLOCK)
        return jnp.where((steps * BLOCK < size) & (slot < len(self.size)), first + steps, self.blocks)


def is_ragged(x: Any) -> bool:
    return isinstance(x, Ragged)


def resized(table: Array, rows: int) -> Array:
    """The first `rows` rows, with rows of zeros after a table that has fewer."""
    return jnp.pad(table[:rows], [(0, max(rows - len(table), 0))] + [(0, 0)] * (table.ndim - 1))
