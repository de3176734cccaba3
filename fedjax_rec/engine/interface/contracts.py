"""Checks on what a user's code returns. They run once, while the round is traced."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_rec.errors import InputError

from ..arrays import Params, is_outer

_COLUMNS = ("round", "cohort", "arrived", "loss", "seconds", "bytes_uploaded")  # that every run's table has


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: list(getattr(x, "shape", ())), tree, is_leaf=is_outer)


def check_names(subject: str, given: Any, allowed: Collection[str], needed: Collection[str] = ()) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"{subject} is a {type(given).__name__}, but must be a dictionary with {sorted(allowed)}.")
    if not set(needed) <= set(given) <= set(allowed):
        wanted = f"must have {sorted(needed)}" if needed else f"may have only {sorted(allowed)}"
        raise InputError(f"{subject} has the names {sorted(given)}, but {wanted}.")


def check_shapes(subject: str, given: Any, expected: Params, others: bool = False) -> None:
    """With `others`, `given` may have more names than those expected."""
    check_names(subject, given, given if others and isinstance(given, Mapping) else expected, expected)
    for name, x in expected.items():
        if _shapes(given[name]) != _shapes(x):
            raise InputError(f"{subject}: {name!r} has the shape {_shapes(given[name])}, but must have {_shapes(x)}.")


def check_alike(subject: str, after: Any, before: Any) -> None:
    """What lasts from round to round must keep its structure, shapes and dtypes."""
    new, old = (jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", x) for x in (after, before))
    if new != old:
        raise InputError(f"{subject} is {new} after a round, but must stay {old}.")


def pair(subject: str, result: Any, wanted: str) -> tuple[Any, Any]:
    if type(result) not in (tuple, list) or len(result) != 2:
        raise InputError(f"{subject} returned a {type(result).__name__}, but must return {wanted}.")
    return result[0], result[1]


def with_measures(known: Params, subject: str, more: Any) -> Params:
    """`known` and `more` together, if the second are scalars whose names no other column has."""
    if not isinstance(more, Mapping) or any(jnp.ndim(x) for x in more.values()):
        raise InputError(f"{subject} must return scalars in a dictionary, such as {{'size': jnp.linalg.norm(p)}}.")
    for name in more:
        if name in known or name in _COLUMNS or name.startswith("val_"):
            raise InputError(f"{subject} gives {name!r}, which is a column of the history already. Rename yours.")
        if name.startswith("_"):
            raise InputError(f"{subject} gives {name!r}. Put what a transform's server_update needs in upload.side.")
    return known | {name: jnp.asarray(x) for name, x in more.items()}
