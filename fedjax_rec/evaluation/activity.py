"""A metric by how active the users are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedjax_rec.errors import InputError


def activity_groups(
    lengths: np.ndarray, groups: int, bounds: Sequence[float] | None
) -> list[tuple[np.ndarray, dict[str, Any]]]:
    """A mask and a description for each group of users. A bound is the longest training history of its group."""
    if bounds is not None and (np.ndim(bounds) != 1 or (np.diff(bounds) <= 0).any()):
        raise InputError(f"bounds must be a list of rising lengths, such as [10, 50], not {bounds!r}.")
    group = np.searchsorted(np.quantile(lengths, np.arange(1, groups) / groups) if bounds is None else bounds, lengths)
    masks = [group == g for g in np.unique(group)]
    return [(x, {"shortest": lengths[x].min(), "longest": lengths[x].max(), "users": x.sum()}) for x in masks]
