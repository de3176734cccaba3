"""The data of many clients as flat arrays, and the loop that visits a cohort in chunks.

Each device holds a share of the clients, sorted by the length of their histories. A client's place there is its
slot. Size classes only schedule the work: clients of a like length share a `vmap`, padded to the longest of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ..arrays import (
    AVOIDED,
    HISTORY,
    WORKING_SET,
    Params,
    Spans,
    is_ragged,
    largest,
    put,
    running_count,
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


@struct.dataclass
class Roster:
    """All clients of one population. Every leaf has a first axis over the slots, or is `Ragged`."""

    data: ClientData
    fitted: Params  # what the method's `fit` gave
    spans: dict[str, Spans]
    population: int = struct.field(pytree_node=False)  # its place in the plan; 0 is the data's users
    enrolled: int = struct.field(pytree_node=False)  # how many clients it has room for
    schedule: tuple[Shape, ...] = struct.field(pytree_node=False)

    @property
    def slots(self) -> int:
        return len(self.data.number)

    @property
    def classes(self) -> list["SizeClass"]:
        return [SizeClass(self, *shape) for shape in self.schedule]

    def visit(
        self, chosen: Array, step: Callable[["SizeClass", Array, Carry], Carry], carry: Carry, static: bool = False
    ) -> Carry:
        """Call `step(size class, slots, carry)` on each chunk of the `chosen`. Padding is the number of slots.

        Unless the loops are `static` their lengths are traced, so a small cohort costs little and compiles nothing.
        """
        places = jnp.where(chosen, running_count(chosen) - 1, self.slots)
        queue = put(jnp.zeros(self.slots, jnp.int32), places, jnp.arange(self.slots))

        def one_chunk(group: SizeClass, start: Array, end: Array, number: Array, carry: Carry) -> Carry:
            turns = start + number * group.chunk + jnp.arange(group.chunk)
            return step(group, jnp.where(turns < end, take(queue, turns), self.slots), carry)

        start: Any = 0
        for group in self.classes:
            end = (chosen & (self.data.size <= group.longest)).sum()
            chunks = -(-group.room // group.chunk) if static else largest(-((start - end) // group.chunk))
            carry = jax.lax.fori_loop(0, chunks, partial(one_chunk, group, start, end), carry)
            start = end
        return carry

    def gather(self, chosen: Array, work: Callable[["SizeClass", Array], Any]) -> Any:
        """`[slots, ...]`: what `work(size class, slot)` gives for each chosen client, and zeros for the others."""
        works = self.vmapped(work)
        first = self.classes[0]
        shapes = works[first.longest].eval_shape(first.no_slots)
        zeros = jax.tree.map(lambda x: jnp.zeros((self.slots, *x.shape[1:]), x.dtype), shapes)
        return self.visit(chosen, lambda group, slots, found: put(found, slots, works[group.longest](slots)), zeros)

    def for_slots(self, slots: Array, work: Callable[["SizeClass", Array], Any]) -> Any:
        """`work(size class, slot)` for any few `slots`, in the first size class that holds all. Padding is -1."""
        longest = take(self.data.size, slots).max(where=slots >= 0, initial=0)
        number = sum(longest > shape.longest for shape in self.schedule[:-1])
        return jax.lax.switch(number, list(self.vmapped(work).values()), slots)

    def vmapped(self, work: Callable[..., Any], axes: Any = 0) -> dict[int, Any]:
        """`work` on a chunk of each size class, by its `longest`. Under `jit`, its shapes cost no second trace."""
        return {group.longest: jax.jit(jax.vmap(partial(work, group), axes)) for group in self.classes}


@dataclass(frozen=True)
class SizeClass:
    """A roster's clients of a like length. It reads their rows padded to one `Shape`, and writes them back."""

    roster: Roster
    longest: int
    width: int
    avoided: int
    chunk: int
    room: int

    @property
    def no_slots(self) -> Array:
        """A chunk of padding, for finding shapes."""
        return jnp.full(self.chunk, self.roster.slots, jnp.int32)

    def client(self, slot: Array) -> ClientData:
        """One client's data. A slot past the end is padding."""
        data = self.read(self.roster.data, slot)
        real = slot < self.roster.slots
        if len(data.own.get("free", ())) > _ITEMS_FOR_EACH_OF_A_HISTORY * self.longest:
            del data.own["free"]
        return replace(data, number=jnp.where(real, data.number, -1), size=data.size * real)

    def read(self, tree: Any, slot: Array) -> Any:
        """One client's part of every leaf."""

        def one(x: Any) -> Array:
            return self.roster.spans[x.of].read(x, slot, self._rows(x.of)) if is_ragged(x) else take(x, slot)

        return jax.tree.map(one, tree, is_leaf=is_ragged)

    def write(self, tree: Any, slots: Array, values: Any) -> Any:
        """`tree` with new `values` for a chunk of clients."""

        def one(x: Any, new: Array) -> Any:
            return (
                self.roster.spans[x.of].write(x, slots, new, self._rows(x.of)) if is_ragged(x) else put(x, slots, new)
            )

        return jax.tree.map(one, tree, values, is_leaf=is_ragged)

    def _rows(self, of: str) -> int:
        return {HISTORY: self.longest, WORKING_SET: self.width, AVOIDED: self.avoided}[of]
