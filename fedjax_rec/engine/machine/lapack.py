"""LAPACK on CPU devices, one matrix at a time.

Given a batch of matrices, JAX hands them to XLA's threads and waits. With a device on every core, all those threads
are themselves waiting. So in a simulator's programs a batched call is lowered as a loop of single calls, each of
which runs on its own thread. Other programs, and those for an accelerator, are left as JAX lowers them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax._src.interpreters.mlir import _platform_specific_lowerings
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .devices import AXIS

# The first operand of each of these is `[*batch, rows, columns]`, and any other has the same batch axes.
_ROUTINES = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product"),
    *("lu", "ormqr", "schur", "svd", "triangular_solve", "tridiagonal"),
}


def loop_over_batches() -> None:
    """Put our rule in front of JAX's own, for each routine."""
    for primitive, entry in list(_platform_specific_lowerings["cpu"].items()):
        if primitive.name in _ROUTINES:
            mlir.register_lowering(primitive, partial(_lower, primitive, entry.rule), platform="cpu")


def _lower(primitive: Primitive, usual: Callable[..., Any], context: Any, *operands: Any, **options: Any) -> Any:
    matrices = context.avals_in[0]
    if matrices.ndim <= 2 or AXIS not in matrices.sharding.mesh.manual_axes:
        return usual(context, *operands, **options)

    def looped(*arrays: jax.Array) -> Any:
        return jax.lax.map(lambda one: primitive.bind(*one, **options), arrays)

    return mlir.lower_fun(looped, multiple_results=primitive.multiple_results)(context, *operands)
