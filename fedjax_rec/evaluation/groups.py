"""Groups of users: by how active they are, or by one of their features."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_rec.data import Dataset
from fedjax_rec.errors import InputError, nearest

UNKNOWN = "(unknown)"
_FEW_NUMBERS = 10  # of which each is a group of its own
_MOST_COLUMNS = 100

Bounds = Sequence[float] | None
Groups = list[tuple[str, np.ndarray]]  # each one's label, and a mask of the users


class Trait(NamedTuple):
    """A feature of which a user has one value."""

    values: np.ndarray  # [users]: numbers, or places among the labels. A gap is NaN
    labels: tuple[str, ...]


def _masks(values: np.ndarray, groups: int, bounds: Bounds) -> list[np.ndarray]:
    """About equal groups, or those up to each of `bounds`. NaN is in none."""
    if bounds is not None and (np.ndim(bounds) != 1 or (np.diff(bounds) <= 0).any()):
        raise InputError(f"bounds must be a list of rising numbers, such as [10, 50], not {bounds!r}.")
    known = ~np.isnan(values)
    group = np.searchsorted(np.nanquantile(values, np.arange(1, groups) / groups) if bounds is None else bounds, values)
    return [known & (group == g) for g in np.unique(group[known])]


def activity_groups(lengths: np.ndarray, groups: int, bounds: Bounds) -> list[tuple[np.ndarray, dict[str, Any]]]:
    """A mask and a description for each group of users. A bound is the longest training history of its group."""
    masks = _masks(lengths, groups, bounds)
    return [(x, {"shortest": lengths[x].min(), "longest": lengths[x].max(), "users": x.sum()}) for x in masks]


def traits_of(data: Dataset, users: np.ndarray) -> dict[str, Trait]:
    """Those of these users' features that are numbers, categories or flags."""
    columns = data.user_features.columns if data.user_features else ()
    traits = {}
    for column in [x for x in columns if x.kind in ("number", "category", "flag")][:_MOST_COLUMNS]:
        if column.kind == "number":
            traits[column.name] = Trait(column.values[users, 0], ())
        elif column.kind == "flag":
            traits[column.name] = Trait(1.0 * column.filled()[users], ("no", "yes"))
        else:
            places = column.values @ np.arange(len(column.labels), dtype=float)
            traits[column.name] = Trait(np.where(column.filled(), places, np.nan)[users], column.labels)
    return traits


def feature_groups(traits: Mapping[str, Trait], column: str, groups: int = 4, bounds: Bounds = None) -> Groups:
    """A group for each category, or for each range of a number. Those with no value come last."""
    if not traits:
        raise InputError("Groups need a number or a category for each user. Name a file of them in data.user_features.")
    if column not in traits:
        raise InputError(f"The users have no number or category {column!r}. {nearest(column, traits)}")
    values, labels = traits[column]
    gaps = np.isnan(values)
    distinct = np.unique(values[~gaps])
    if labels or (len(distinct) <= _FEW_NUMBERS and bounds is None):
        found = [(labels[int(x)] if labels else f"{x:g}", values == x) for x in distinct]
    else:
        found = [(f"{values[x].min():g} to {values[x].max():g}", x) for x in _masks(values, groups, bounds)]
    return [*found, (UNKNOWN, gaps)] if gaps.any() else found
