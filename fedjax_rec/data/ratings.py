"""The range of the ratings, which sets the scale of a model's scores and of its steps."""

from dataclasses import replace

import numpy as np

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from .dataset import Dataset, declared_range
from .split import CHECK, Log

_TAIL = 0.05  # the most of the ratings, at each end, that can be strays
_FINEST = 1e-3  # of the range. float32 must tell such a difference


def in_range(log: Log, config: KeyValues) -> Log:
    """Without the ratings outside `data.rating_range`. If none is given, one far from the others is refused."""
    if log.ratings is None or not len(log.ratings):
        return log
    declared = declared_range(config)
    lowest, highest = declared or _usual_range(log.ratings)
    outside = (log.ratings < lowest) | (log.ratings > highest)
    if outside.any() and not declared:
        raise InputError(_about_strays(log, log.ratings, outside, lowest, highest))
    if 0 < _FINEST * (highest - lowest) < np.spacing(np.float32(max(-lowest, highest))):
        raise InputError(
            f"The ratings run from {lowest:.12g} to {highest:.12g}, which is too narrow for float32 so far from 0. "
            "Subtract a constant from all of them."
        )
    if not outside.any():
        return log
    by_row = {name: x[~outside] for name in ("times", "subsets", "ratings") if (x := getattr(log, name)) is not None}
    by_row |= {name: getattr(log, name)[~outside].remove_unused_categories() for name in ("users", "items")}
    note = f"{CHECK}dropped {outside.sum():,} rows with a rating outside data.rating_range"
    return replace(log, notes=(*log.notes, note), **by_row)


def one_user_sets_range(data: Dataset) -> bool:
    """Whether the range of the training ratings would be another without some user."""
    ratings = data.ratings_of(data.train)
    owners = data.train.owners()
    return any(np.ptp(owners[ratings == end]) == 0 for end in data.rating_range)


def _usual_range(ratings: np.ndarray) -> tuple[float, float]:
    """From the bulk of the ratings outwards, up to a gap of over half the range so far, and of over two usual steps."""
    values = np.unique(ratings)
    if len(values) < 3:
        return values[0], values[-1]
    bulk = np.quantile(ratings, _TAIL, method="higher"), np.quantile(ratings, 1 - _TAIL, method="lower")
    first, last = np.searchsorted(values, bulk)
    gaps = np.diff(values)
    step = np.median(gaps[first:last]) if first < last else gaps.min()
    above = gaps[last:] > np.maximum((values[last:-1] - values[first]) / 2, 2 * step)
    below = gaps[:first] > np.maximum((values[last] - values[1 : first + 1]) / 2, 2 * step)
    return values[1 : first + 1][below].max(initial=values[0]), values[last:-1][above].min(initial=values[-1])


def _about_strays(log: Log, ratings: np.ndarray, outside: np.ndarray, lowest: float, highest: float) -> str:
    row = outside.argmax()
    more = f", as are {outside.sum() - 1:,} more" if outside.sum() > 1 else ""
    return (
        f"The rating {ratings[row]:.12g} of user {log.users[row][:80]!r} for item {log.items[row][:80]!r} is far from "
        f"the others{more}, and would set the scale of all. Set data.rating_range={_text(lowest, highest)} to leave "
        f"out what lies beyond, or data.rating_range={_text(ratings.min(), ratings.max())} to keep it."
    )


def _text(*ends: float) -> str:
    return "..".join(np.format_float_positional(end, trim="-") for end in ends)
