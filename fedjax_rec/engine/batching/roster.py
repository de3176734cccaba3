"""The data of many clients as flat arrays, and the loops that visit a cohort in chunks.

Each device holds a share of the clients, sorted by the length of their histories. A client's place there is its
slot. Two schedules can visit them, with the same result:

- In size classes, clients of a like length share a `vmap`, padded to the longest. Each class is a copy of the program.
- In tiles, each client is cut into pieces of one shape, and a `vmap` holds the tiles of some whole clients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ..arrays import (
    AVOIDED,
    BLOCK,
    HISTORY,
    MEMBERS,
    PAIRS,
    WORKING_SET,
    Params,
    Spans,
    Tile,
    add_rows,
    is_ragged,
    largest,
    put,
    running_total,
    take,
)
from ..local.tasks import ClientData

Carry = TypeVar("Carry")
_ITEMS_FOR_EACH_OF_A_HISTORY = 32  # with more, fetching a client's list of free items costs more than a search


class Shape(NamedTuple):
    """The sizes for which one size class is compiled."""

    longest: int  # history
    width: int  # rows of a working set
    avoided: int  # items that cannot be negatives, if those are not the history
    chunk: int  # clients in one vmap
    room: int  # the most clients on one device
    members: int = 0  # the most users of a silo. For silos, `longest` counts their users' interactions


class TileShape(NamedTuple):
    """The sizes for which the tiles of the clients up to some length are compiled."""

    longest: int  # history
    positives: int  # in a tile
    width: int  # rows of a tile
    chunk: int  # tiles in one vmap, at least those of the longest history
    room: int  # the most tiles on one device


@struct.dataclass
class Roster:
    """All clients of one population. Every leaf has a first axis over the slots, or is `Ragged`."""

    data: ClientData
    fitted: Params  # what the method's `fit` gave
    spans: dict[str, Spans]
    population: int = struct.field(pytree_node=False)  # its place in the plan; 0 is the data's users
    enrolled: int = struct.field(pytree_node=False)  # how many clients it has room for
    schedule: tuple[Shape, ...] = struct.field(pytree_node=False)
    tile_schedule: tuple[TileShape, ...] = struct.field(pytree_node=False, default=())  # if it can be tiled
    scored: "Roster | None" = None  # of the users, if its own clients are silos

    @property
    def slots(self) -> int:
        return len(self.data.number)

    @property
    def users(self) -> "Roster":
        return self.scored or self

    @property
    def lengths(self) -> Array:
        """`[slots]`, what its clients are sorted by."""
        return self.spans[PAIRS].size if PAIRS in self.spans else self.data.size

    @property
    def classes(self) -> list["SizeClass"]:
        return [SizeClass(self, *shape) for shape in self.schedule]

    @property
    def groups(self) -> Sequence["Group"]:
        """The schedule of a round: tiles if it can have them, or else size classes."""
        return [Tiling(self, *shape) for shape in self.tile_schedule] or self.classes

    def visit(
        self, groups: Sequence["Group"], chosen: Array, step: Callable[..., Carry], carry: Carry, static: bool = False
    ) -> Carry:
        """Call `step(group, places, carry)` on each chunk of the `chosen`. The places are slots, or else tiles.

        Unless the loops are `static` their lengths are traced, so a small cohort costs little and compiles nothing.
        """
        shorter = -1
        for group in groups:
            carry = group.loop(chosen, shorter, partial(step, group), carry, static)
            shorter = group.longest
        return carry

    def gather(self, groups: Sequence["Group"], chosen: Array, work: Callable[[Any, Any], Any]) -> Any:
        """`[slots, ...]`: what `work(group, place)` gives for each chosen client, and zeros for the others."""
        works = _vmapped(groups, work)
        shapes = works[groups[0].longest].eval_shape(groups[0].no_places)
        zeros = jax.tree.map(lambda x: jnp.zeros((self.slots, *x.shape[1:]), x.dtype), shapes)

        def step(group: Group, places: Any, found: Any) -> Any:
            return put(found, first_slots(self, places), works[group.longest](places))

        return self.visit(groups, chosen, step, zeros)

    def for_slots(self, slots: Array, work: Callable[["SizeClass", Array], Any]) -> Any:
        """`work(size class, slot)` for any few `slots`, in the first size class that holds all. Padding is -1."""
        longest = take(self.lengths, slots).max(where=slots >= 0, initial=0)
        number = sum(longest > shape.longest for shape in self.schedule[:-1])
        return jax.lax.switch(number, list(_vmapped(self.classes, work).values()), slots)


@dataclass(frozen=True)
class SizeClass:
    """A roster's clients of a like length. It reads their rows padded to one `Shape`, and writes them back."""

    roster: Roster
    longest: int
    width: int
    avoided: int
    chunk: int
    room: int
    members: int

    @property
    def history_rows(self) -> int:
        return self.width if self.members else self.longest

    @property
    def no_places(self) -> Array:
        """A chunk of padding, for finding shapes."""
        return jnp.full(self.chunk, self.roster.slots, jnp.int32)

    def loop(self, chosen: Array, shorter: int, step: Callable[..., Carry], carry: Carry, static: bool) -> Carry:
        """Call `step(slots, carry)` on the `chosen` whose histories are longer than `shorter`, and fit this class.

        Padding is `roster.slots`.
        """
        slots = self.roster.slots
        queue = put(jnp.zeros(slots, jnp.int32), jnp.where(chosen, running_total(chosen) - 1, slots), jnp.arange(slots))
        start, end = ((chosen & (self.roster.lengths <= x)).sum(dtype=jnp.int32) for x in (shorter, self.longest))

        def one_chunk(number: Array, carry: Carry) -> Carry:
            turns = start + number * self.chunk + jnp.arange(self.chunk)
            return step(jnp.where(turns < end, take(queue, turns), slots), carry)

        chunks = -(-self.room // self.chunk) if static else largest(-((start - end) // self.chunk))
        return jax.lax.fori_loop(0, chunks, one_chunk, carry)

    def client(self, slot: Array) -> ClientData:
        """One client's data."""
        data = self.read(self.roster.data, slot)
        if len(data.own.get("free", ())) > _ITEMS_FOR_EACH_OF_A_HISTORY * self.longest:
            del data.own["free"]
        return _unless_padding(data, slot < self.roster.slots)

    def read(self, tree: Any, slot: Array) -> Any:
        """One client's part of every leaf."""

        def one(x: Any) -> Array:
            return self.roster.spans[x.of].read(x, slot, self._rows(x.of)) if is_ragged(x) else take(x, slot)

        return jax.tree.map(one, tree, is_leaf=is_ragged)

    def write(self, tree: Any, slots: Array, values: Any) -> Any:
        """`tree` with new `values` for a chunk of clients."""

        def one(x: Any, new: Array) -> Any:
            if not is_ragged(x):
                return put(x, slots, new)
            return self.roster.spans[x.of].write(x, slots, new, self._rows(x.of))

        return jax.tree.map(one, tree, values, is_leaf=is_ragged)

    def _rows(self, of: str) -> int:
        of_silos = {MEMBERS: self.members, PAIRS: self.longest}
        return ({HISTORY: self.history_rows, WORKING_SET: self.width, AVOIDED: self.avoided} | of_silos)[of]


@dataclass(frozen=True)
class Tiling:
    """A roster's clients in tiles. Its methods are those of `SizeClass`, with a `Tile` in place of a slot."""

    roster: Roster
    longest: int
    positives: int
    width: int
    chunk: int
    room: int

    @property
    def no_places(self) -> Tile:
        numbers = jnp.zeros(self.chunk, jnp.int32)
        return Tile(slot=numbers + self.roster.slots, number=numbers, lead=numbers)

    def loop(self, chosen: Array, shorter: int, step: Callable[..., Carry], carry: Carry, static: bool) -> Carry:
        """The tiles of the `chosen` stand in one line. Each chunk takes the next clients whose tiles all fit.

        So the loop is never `static`, and a plan that asks for such loops has no tiles.
        """
        roster = self.roster
        size = roster.data.size
        needs = (chosen & (shorter < size) & (size <= self.longest)) * (jnp.maximum(size - 1, 0) // self.positives + 1)
        most = roster.spans[HISTORY].blocks * BLOCK // self.positives + roster.slots
        ends = running_total(needs)
        firsts = jnp.pad(ends, (1, 0))
        # A tile's slot is the number of clients that end before it.
        line = add_rows(jnp.zeros(most + self.chunk + 1, jnp.int32), ends, jnp.ones_like(ends))
        line = running_total(line)
        places = jnp.arange(self.chunk, dtype=jnp.int32)

        def chunk_at(start: Array) -> tuple[Tile, Array]:
            """Its tiles, and where the next chunk starts."""
            slots = jax.lax.dynamic_slice_in_dim(line, start, self.chunk + 1)
            first = take(firsts, slots)
            real = slots[:-1] < slots[-1]
            lead = jnp.where(real, first[:-1] - start, places)
            return Tile(slot=jnp.where(real, slots[:-1], roster.slots), number=places - lead, lead=lead), first[-1]

        # The loop carries the coming tiles, or else XLA would work them out again in every kernel that reads them.
        def one_chunk(state: tuple[Tile, Array, Carry]) -> tuple[Tile, Array, Carry]:
            tiles, following, carry = state
            return *chunk_at(following), step(tiles, carry)

        def unfinished(state: tuple[Tile, Array, Carry]) -> Array:
            return largest(roster.slots - state[0].slot[0]) > 0

        return jax.lax.while_loop(unfinished, one_chunk, (*chunk_at(jnp.int32(0)), carry))[2]

    def client(self, tile: Tile) -> ClientData:
        """One tile's data. Its `size` is that of the whole history."""
        return _unless_padding(self.read(self.roster.data, tile), tile.slot < self.roster.slots)

    def read(self, tree: Any, tile: Tile) -> Any:
        def one(x: Any) -> Array:
            if not is_ragged(x):
                return take(x, tile.slot)
            spans = self.roster.spans[x.of]
            if x.of == HISTORY:
                return spans.read_tile(x, tile.slot, tile.number, self.positives)
            return spans.read_rows(x, tile.slot, tile.rows)

        return jax.tree.map(one, tree, is_leaf=is_ragged)

    def write(self, tree: Any, tiles: Tile, values: Any) -> Any:
        def one(x: Any, new: Array) -> Any:
            if not is_ragged(x):
                return put(x, first_slots(self.roster, tiles), new)
            spans = self.roster.spans[x.of]
            if x.of == HISTORY:
                return spans.write_tiles(x, tiles.slot, tiles.number, new, self.positives)
            return spans.write_rows(x, tiles.slot, tiles.rows, new)

        return jax.tree.map(one, tree, values, is_leaf=is_ragged)


Group = SizeClass | Tiling


def slot_of(place: Any) -> Array:
    return place.slot if isinstance(place, Tile) else place


def first_slots(roster: Roster, places: Any) -> Array:
    """The slot of each place in a chunk, or padding for a client's further tiles."""
    return jnp.where(places.first, places.slot, roster.slots) if isinstance(places, Tile) else places


def _vmapped(groups: Sequence[Group], work: Callable[[Any, Any], Any]) -> dict[int, Any]:
    """`work` on a chunk of each group, by its `longest`. Under `jit`, its shapes cost no second trace."""
    return {group.longest: jax.jit(jax.vmap(partial(work, group))) for group in groups}


def _unless_padding(data: ClientData, real: Array) -> ClientData:
    return replace(data, number=jnp.where(real, data.number, -1), size=data.size * real)
