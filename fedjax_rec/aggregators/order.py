"""The median and the trimmed mean: of each coordinate, over the clients that touched its row."""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import AXIS, Params, add_rows, put, take
from fedjax_rec.engine.arrays.indexing import float_of_order, order_of_float, running_total
from fedjax_rec.engine.machine.hardware import on_cpu
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key

from .kept import Cohort, Kept

TRIM = {"server.trim": Key(0.1, "the share that `trimmed-mean` drops from each end, and that `krum` takes to be fake")}
_BLOCK = 16
_LOWEST = -(2**31)


def check_trim(trim: float) -> None:
    if trim >= 0.5:
        raise InputError(f"server.trim must be below 0.5, not {trim:g}: nothing would be left.")


def share_of(share: Array, count: Array | int) -> Array:
    """⌊share × count⌋, with room for the share's rounding to float32."""
    return jnp.floor(share * count * (1 + 2.0**-21)).astype(jnp.int32)


class OrderStatistic(Kept):
    """The mean of each coordinate's values, less the `dropped` smallest and as many of the largest.

    It is multiplied by the row's share of the cohort, so that the server's learning rate keeps its meaning.
    A row of an upload that is not finite counts as not sent.

    XLA sorts slowly on a CPU, so the two values at the ends are found by bisection on their 32 bits. Each step only
    counts, and counts add up over devices, so no upload leaves its device.

    Examples:
        >>> class Interquartile(fr.aggregators.OrderStatistic):
        ...     def dropped(self, count):
        ...         return count // 4
        >>> fr.build("fedmf", data, {"server.rule": Interquartile})
    """

    robust = True

    def dropped(self, count: Array) -> Array:
        raise NotImplementedError

    def check(self) -> None:
        if self.config["server.weights"] != "equal":
            raise InputError(f"{self.name} weighs all clients alike. Set server.weights=equal.")

    def against_pooling(self) -> str:
        return f"server.rule={self.name} looks at the rows that each client touched"

    def merge(self, total: Any) -> Cohort:
        return total[0]

    def finish(self, cohort: Cohort) -> Params:
        server = self.server
        arrived = cohort.weight > 0
        everyone = (
            server.population if self.config["server.average"] == "population" else jax.lax.psum(arrived.sum(), AXIS)
        )

        def combined(is_table: bool, values: Array) -> Array:
            # Any other message counts as a table with one row.
            rows = server.items if is_table else 1
            ids = jnp.where(cohort.touched, cohort.ids, rows) if is_table else 1 - arrived
            middle, count = self._middle(values.reshape(len(values), -1).astype(jnp.float32), ids, rows)
            if self.config["server.average"] != "touched":
                middle *= count[:, None] / jnp.maximum(everyone, 1)
            middle = middle.astype(values.dtype).reshape(rows, *values.shape[1:])
            return middle if is_table else middle[0]

        return {name: jax.tree.map(partial(combined, name in server.tables), x) for name, x in cohort.values.items()}

    def _middle(self, values: Array, ids: Array, rows: int) -> tuple[Array, Array]:
        """`[rows, columns]`, and each row's count, from the `[uploaded rows, columns]` values of the rows `ids`."""
        ids = jnp.where(values @ jax.lax.optimization_barrier(jnp.zeros(values.shape[1], values.dtype)) == 0, ids, rows)
        blocks, owners, own = _in_blocks(values, ids.astype(jnp.int32), rows)
        count = jax.lax.psum(own, AXIS)
        dropped = jnp.clip(self.dropped(count), 0, jnp.maximum(count - 1, 0) // 2)
        ranks = jnp.stack([dropped, count - 1 - dropped], axis=1)[:, :, None]

        def by_row(counted: Iterable[Array]) -> Array:
            """The sum for each id, over the 16 places of all its blocks, on all devices."""
            x = reduce(jnp.add, counted)
            return jax.lax.psum(add_rows(jnp.zeros((rows, *x.shape[1:]), x.dtype), owners, x), AXIS)

        def halve(i: Array, found: Array) -> Array:
            trial = found + (jnp.int32(1) << (31 - i).astype(jnp.int32))
            bounds = take(trial, owners)
            below = by_row(jnp.int32(order_of_float(x)[:, None] < bounds) for x in blocks)
            return jnp.where(below <= ranks, trial, found)

        ends = jax.lax.fori_loop(0, 32, halve, jnp.full((rows, 2, values.shape[1]), _LOWEST, jnp.int32))
        low, high = (take(ends[:, end], owners) for end in (0, 1))
        # Values at an end may come several times, so those strictly inside are summed, and the ends counted.
        places = [(x, order_of_float(x)) for x in blocks]
        inside = by_row(jnp.where((order > low) & (order < high), x, 0) for x, order in places)
        up_to_low = by_row(jnp.int32(order <= low) for _, order in places)
        below_high = by_row(jnp.int32(order < high) for _, order in places)
        left = (count - 2 * dropped)[:, None]
        low = float_of_order(ends[:, 0])
        high = float_of_order(ends[:, 1])
        total = inside + low * (up_to_low - dropped[:, None]) + high * ((count - dropped)[:, None] - below_high)
        return jnp.where(left > 0, jnp.where(ends[:, 0] == ends[:, 1], low, total / jnp.maximum(left, 1)), 0), count

    def memory(self, cohort: float, rows: float, row_bytes: float, whole_bytes: float) -> float:
        own_rows = rows / (self.config["devices"] or jax.device_count())  # no device sees another's
        return own_rows * (2 * row_bytes + 12) + _BLOCK * whole_bytes


def _in_blocks(values: Array, ids: Array, rows: int) -> tuple[Array, Array, Array]:
    """The values as `[16, blocks, columns]`, where a block has one id; each block's id; and each id's count.

    A block that is left over has the id `rows`, which is padding.
    """
    count = add_rows(jnp.zeros(rows, jnp.int32), ids, jnp.ones_like(ids))
    lengths = -(-count // _BLOCK)  # in blocks
    ends = running_total(lengths)
    blocks = len(ids) // _BLOCK + rows
    owners = running_total(add_rows(jnp.zeros(blocks, jnp.int32), ends, jnp.ones_like(ends)))
    earlier = _earlier_alike(ids, rows)
    place = earlier % _BLOCK * blocks + take(ends - lengths, ids) + earlier // _BLOCK
    empty = jnp.full((_BLOCK * blocks, values.shape[1]), jnp.inf, jnp.float32)
    return put(empty, jnp.where(ids < rows, place, len(empty)), values).reshape(_BLOCK, blocks, -1), owners, count


def _earlier_alike(ids: Array, largest: int) -> Array:
    """For each of `ids`, how many before it are the same. On a CPU, counting is twenty times as fast as sorting."""
    if not on_cpu():
        order = jnp.argsort(ids)
        return put(ids, order, jnp.arange(len(ids)) - jnp.searchsorted(ids[order], ids[order]))

    def count(seen: Array, id: Array) -> tuple[Array, Array]:
        # Reading the count back after the write lets XLA write in place, and compile the loop as one kernel.
        seen = jax.lax.dynamic_update_index_in_dim(seen, seen[id] + 1, id, 0)
        return seen, seen[id] - 1

    return jax.lax.scan(count, jnp.zeros(largest + 1, jnp.int32), ids)[1]


class Median(OrderStatistic):
    """The median of each coordinate, over the clients that touched its row."""

    name = "median"

    def dropped(self, count: Array) -> Array:
        return (count - 1) // 2


class TrimmedMean(OrderStatistic):
    """The mean of each coordinate over the clients that touched its row, less `server.trim` of them at each end."""

    name = "trimmed-mean"
    keys = TRIM

    def check(self) -> None:
        super().check()
        check_trim(self.config["server.trim"])

    def dropped(self, count: Array) -> Array:
        return share_of(self.config["server.trim"], count)
