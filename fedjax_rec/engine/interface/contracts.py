"""Checks on what a user's code returns. They run once, while the round is traced."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.errors import InputError


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: list(getattr(x, "shape", ())), tree)


def check_shapes(subject: str, given: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if set(given) != set(expected):
        raise InputError(f"{subject}s are {sorted(given)}, but must be {sorted(expected)}.")
    for name, x in expected.items():
        if _shapes(given[name]) != _shapes(x):
            raise InputError(f"{subject} {name!r} has the shape {_shapes(given[name])}, but must have {_shapes(x)}.")


def scalars(subject: str, given: Any) -> dict[str, Array]:
    if not isinstance(given, Mapping) or any(jnp.ndim(x) for x in given.values()):
        raise InputError(f"{subject} must return scalars in a dictionary, such as {{'size': jnp.linalg.norm(p)}}.")
    return {name: jnp.asarray(x) for name, x in given.items()}
