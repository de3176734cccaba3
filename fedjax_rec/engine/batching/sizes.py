"""The sizes of a method's parameters, from their shapes alone."""

from dataclasses import dataclass
from typing import Any, Self

import jax

from fedjax_rec.engine.interface.method import Method, Parameter


def parameter_bytes(declared: Parameter) -> int:
    """The size of a parameter, or of one of its rows."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in _leaves(declared))


def _leaves(declared: Parameter) -> list[Any]:
    shape = (1, *declared.shape) if declared.rows else declared.shape
    return jax.tree.leaves(jax.eval_shape(lambda: declared.init(jax.random.key(0), shape)))


@dataclass(frozen=True)
class Sizes:
    """What one client works on, in bytes."""

    row: int  # one item's rows
    dense: int  # the parameters without rows
    hidden: int  # the outputs of a model's layers for one item, judged by the columns of their matrices

    @property
    def step_cost(self) -> float:
        """About what a step on a row costs, in steps on 16 numbers with no layers."""
        return 1 + self.hidden / 64

    @classmethod
    def of(cls, method: Method) -> Self:
        declared = method.parameters().values()
        layers = [leaf for d in declared if d.trained and not d.rows and not d.shape for leaf in _leaves(d)]
        return cls(
            sum(parameter_bytes(d) for d in declared if d.rows),
            sum(parameter_bytes(d) for d in declared if not d.rows),
            sum(leaf.shape[-1] * leaf.dtype.itemsize for leaf in layers if leaf.ndim > 1),
        )
