"""The range of the ratings, which sets the scale of a model's scores and of its steps."""

from dataclasses import replace

import numpy as np

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from .dataset import Dataset, declared_range
from .notes import CHECK, READ, Dropped, Note
from .split import Log

_TAIL = 0.05  # the most of the ratings, at each end, that can be strays
_FEWEST_LEVELS = 3  # of a scale beside which a value can stand apart
_MOST_LEVELS = 21  # of one whose counts show a valley: 0 to 10 in halves
_FINEST = 1e-3  # of the range. float32 must tell such a difference


def in_range(log: Log, config: KeyValues) -> Log:
    """Without the ratings outside `data.rating_range`. If none is given, any apart from the others is refused."""
    if log.ratings is None or not len(log.ratings):
        return log
    declared = declared_range(config)
    lowest, highest = declared or _usual_range(log.ratings, codes_count="data.min_rating" in config)
    outside = (log.ratings < lowest) | (log.ratings > highest)
    if outside.any() and not declared:
        raise InputError(_about_strays(log, log.ratings, outside, lowest, highest))
    if 0 < _FINEST * (highest - lowest) < np.spacing(np.float32(max(-lowest, highest))):
        raise InputError(
            f"The ratings run from {lowest:.12g} to {highest:.12g}, which is too narrow for float32 so far from 0. "
            "Subtract a constant from all of them."
        )
    if (label := log.labels.get("rating")) and not outside.all():
        inside = log.ratings[~outside]
        note = Note(f"{label[:40]!r}, from {inside.min():.12g} to {inside.max():.12g}", READ, "ratings")
        log = replace(log, notes=(*log.notes, note))
    if not outside.any():
        return log
    return log.where(
        ~outside, Dropped(f"dropped {outside.sum():,} rows with a rating outside data.rating_range", CHECK)
    )


def one_user_sets_range(data: Dataset) -> bool:
    """Whether the range of the training ratings would be another without some user."""
    ratings = data.ratings_of(data.train)
    owners = data.train.owners()
    return any(np.ptp(owners[ratings == end]) == 0 for end in data.rating_range)


def _usual_range(ratings: np.ndarray, codes_count: bool) -> tuple[float, float]:
    """The range without any pile at a code for "not rated", and without strays."""
    values, counts = np.unique(ratings, return_counts=True)
    if len(values) > _FEWEST_LEVELS and values[-1] - values[-2] > np.ptp(values[:-1]):  # a code such as 99
        return _without_strays(ratings[ratings < values[-1]])
    return _without_strays(ratings[ratings > 0] if _has_low_codes(values, counts) and not codes_count else ratings)


def _has_low_codes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether one or two values such as 0 and -1 stand apart from a positive scale: by a gap, or by a valley."""
    codes = np.count_nonzero(values <= 0)
    if not 0 < codes <= 2 or len(values) - codes < _FEWEST_LEVELS:
        return False
    scale = values[codes:]
    gap = scale[0] - values[codes - 1] > max(1.5 * np.median(np.diff(scale)), np.ptp(scale) / 20)
    valley = min(counts[:codes].sum(), counts[codes:].max()) > 3 * counts[codes]
    return bool(gap or (valley and len(scale) <= _MOST_LEVELS and counts[:codes].sum() > _TAIL * counts.sum()))


def _without_strays(ratings: np.ndarray) -> tuple[float, float]:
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
    too_high = ratings.max() > highest
    without = f"data.rating_range={_text(lowest, highest)}" if too_high else f"data.min_rating={_text(lowest)}"
    return (
        f"The rating {ratings[row]:.12g} of user {log.users[row][:80]!r} for item {log.items[row][:80]!r} is apart "
        f"from the others{more}. It may be a slip, or a code for not rated. Set {without} to leave such rows out, "
        f"or data.rating_range={_text(ratings.min(), ratings.max())} if they count."
    )


def _text(*ends: float) -> str:
    return "..".join(np.format_float_positional(end, trim="-") for end in ends)
