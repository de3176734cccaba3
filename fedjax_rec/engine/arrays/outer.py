"""A message that is an outer product, held as its two factors for as long as the round's parts can take them."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from .blocks import leading
from .indexing import added_up

_FACTORED: dict[Any, Callable[..., Any]] = {}  # each marked hook, as it was written


@struct.dataclass
class Outer:
    """The `[rows, dim]` product of a column and a vector. An `update` may upload it in place of that array.

    Clipping and summing then cost less. Any part of your own is given the array.

    Attributes:
        column: `[rows]`.
        vector: `[dim]`.

    Examples:
        >>> fr.Outer(jnp.ones(7), jnp.arange(4.0)).dense().shape
    """

    column: Array
    vector: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.column.shape, self.vector.shape[-1])

    def dense(self) -> Array:
        """The product itself."""
        return self.column[..., None] * self.vector[..., None, :]


@struct.dataclass
class Shifted:
    """A `[rows, dim]` table plus an `Outer`. Its product with a vector, or a slice of it, never forms the whole sum."""

    table: Array
    shift: Outer

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: slice) -> Array:
        return self.table[rows] + Outer(self.shift.column[rows], self.shift.vector).dense()

    def __matmul__(self, vector: Array) -> Array:
        # The product with ones repeats a number. Its gradient is `added_up`, where a broadcast's is a slow sum.
        along = added_up(self.shift.vector * vector)[None] @ jnp.ones((1, len(self)), vector.dtype)
        return self.table @ vector + self.shift.column * along

    def dense(self) -> Array:
        return self.table + self.shift.dense()


def is_outer(x: Any) -> bool:
    return isinstance(x, Outer)


def dense(tree: Any) -> Any:
    def in_factors(x: Any) -> bool:
        return isinstance(x, Outer | Shifted)

    return jax.tree.map(lambda x: x.dense() if in_factors(x) else x, tree, is_leaf=in_factors)


def scaled(tree: Any, scale: Array) -> Any:
    """Every array or product times a scalar."""
    return jax.tree.map(
        lambda x: Outer(x.column * scale, x.vector) if is_outer(x) else x * scale, tree, is_leaf=is_outer
    )


def scaled_rows(rows: Any, scale: Array) -> Any:
    """Each of `[rows, ...]` times its own scale. A scale of 0 wipes out a NaN too."""
    if is_outer(rows):
        return Outer(scaled_rows(rows.column, scale), rows.vector)
    scale = leading(scale, rows)
    return jnp.where(scale == 0, 0, rows * scale)


def factored(hook: Callable[..., Any]) -> Any:
    """Marks a hook that may take or give an `Outer` or a `Shifted` when the engine calls it.

    Any other caller gets arrays, so a subclass that overrides the hook, or calls it through `super()`, never meets one.
    """

    @wraps(hook)
    def with_arrays(*arguments: Any, **named: Any) -> Any:
        return dense(hook(*arguments, **named))

    _FACTORED[with_arrays] = hook
    return with_arrays


def call(owner: Any, name: str, *arguments: Any) -> Any:
    """Call a hook of `owner`. Unless the hook is `factored`, the arguments are made dense first."""
    if hook := _FACTORED.get(getattr(type(owner), name)):
        return hook(owner, *arguments)
    return getattr(owner, name)(*dense(arguments))
