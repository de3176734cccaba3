"""A client's working set cut into tiles of one shape, and sums over the tiles of one client.

The code that is vmapped over a chunk of tiles is one-client code. Each tile holds some of its client's rows, and a
copy of the client's other parameters. A sum over rows goes through `Tile.total`, which is its own transpose, so
`jax.grad` inside a tile is right for the rows. For a copied parameter it gives this tile's share of the gradient.
"""

from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir

from .blocks import Params, without
from .indexing import float_of_order, order_of_float


@struct.dataclass
class Tile:
    """One tile of a chunk. With no fields it is a whole client, for which every method here does nothing."""

    slot: Any = None  # its client's. Padding is the number of slots
    number: Any = None  # its place among its client's tiles
    lead: Any = None  # the place in the chunk of its client's first tile
    rows: Any = None  # [rows], the place of each in the client's whole working set

    @property
    def whole(self) -> bool:
        return self.lead is None

    @property
    def first(self) -> Any:
        return self.whole or self.number == 0

    def total(self, values: Any) -> Any:
        """The sum of a pytree over all of the client's tiles."""
        leaves = jax.tree.leaves(values)
        if self.whole or not leaves:
            return values
        if len(leaves) == 1:
            return jax.tree.map(lambda x: _over_tiles.bind(1 * jnp.asarray(x), self.lead, largest=False), values)
        flat, unflatten = ravel_pytree(jax.tree.map(lambda x: 1 * jnp.asarray(x), values))
        return unflatten(self.total(flat))

    def max(self, x: Array) -> Array:
        """The largest of an array over all of the client's tiles. It has no gradient."""
        x = jax.lax.stop_gradient(x)
        if self.whole:
            return x
        # A GPU has an atomic maximum only for whole numbers, so the bits go into whole numbers of the same order.
        return float_of_order(_over_tiles.bind(order_of_float(x), self.lead, largest=True)).astype(x.dtype)

    def once(self, x: Array) -> Array:
        """This tile's share of a value that each of the client's tiles has whole."""
        return x if self.whole else jnp.where(self.first, x, 0)

    def gradient(self, shares: Params, tables: Container[str]) -> Params:
        """The client's gradient, from what `jax.grad` gave in this tile. `tables` name the parameters with rows."""
        return shares | self.total(without(tables, shares))

    def sum_by(self, size: Callable[[Any], Array], params: Params, tables: Container[str]) -> Array:
        """The sum of `size(parameter)` over the `params`, of which the `tables` have only this tile's rows."""
        of_rows = [size(x) for name, x in params.items() if name in tables]
        others = [size(x) for x in without(tables, params).values()]
        return sum(others, self.total(sum(of_rows)) if of_rows else jnp.zeros(()))


WHOLE = Tile()

# A primitive, because only the `vmap` over tiles may sum, and derivatives of any order must go through.
_over_tiles = Primitive("over_tiles")
_over_tiles.def_impl(lambda x, lead, largest: x)
_over_tiles.def_abstract_eval(lambda x, lead, largest: x)
mlir.register_lowering(_over_tiles, lambda context, x, lead, largest: [x])
ad.defjvp(_over_tiles, lambda tangent, x, lead, largest: _over_tiles.bind(tangent, lead, largest=largest), None)


def _transposed(cotangent: Any, x: Any, lead: Array, largest: bool) -> list[Any]:
    return [cotangent if isinstance(cotangent, ad.Zero) else _over_tiles.bind(cotangent, lead, largest=largest), None]


def _batched(axis: Any, operands: Any, dimensions: Any, largest: bool) -> tuple[Array, Any]:
    """A product with a matrix of ones would spread one client's NaN to the others, so this scatters and gathers."""
    x, lead = operands
    if dimensions[1] is None:  # another vmap, inside a tile
        return _over_tiles.bind(x, lead, largest=largest), dimensions[0]
    x = jnp.broadcast_to(x, (len(lead), *x.shape)) if dimensions[0] is None else jnp.moveaxis(x, dimensions[0], 0)
    options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    by_lead = x.at[lead].max(x, **options) if largest else jnp.zeros_like(x).at[lead].add(x, **options)
    return by_lead.at[lead].get(**options), 0


ad.primitive_transposes[_over_tiles] = _transposed
batching.fancy_primitive_batchers[_over_tiles] = _batched
