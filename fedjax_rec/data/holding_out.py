"""The rules that pick the held-out pairs: by a user's order, by item, or by two moments in time.

A rule gives each pair its part of the split: TRAIN, VALIDATION or TEST. Pairs are sorted by user.
`ties` is a seeded hash of each pair, which orders the pairs of one time.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

TRAIN, VALIDATION, TEST = range(3)
SPLITS = ("last", "time", "ratio", "new-items", "none")
Shares = tuple[float, float]  # of the validation and the test part
MOMENT_KEYS = ("data.validation_from", "data.test_from")
_UNIX_SECONDS = 1e8, 4e9  # 1973 to 2096


def latest(users: np.ndarray, times: np.ndarray, ties: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Mark each user's last pair of those in `among`: by time, and then by hash. `users` is sorted."""
    starts = np.flatnonzero(np.diff(users, prepend=-1))
    for key in (times, ties):
        among = among & (key == np.maximum.reduceat(np.where(among, key, key.min()), starts)[users])
    return among


def by_ratio(users: np.ndarray, times: np.ndarray, ties: np.ndarray, shares: Shares) -> np.ndarray:
    """Hold out a share of each user's pairs, the latest first. Every part gets at least one pair of each user."""
    sizes = np.bincount(users)
    later = np.empty(len(users), np.int64)
    later[np.lexsort((ties, times, users))] = np.cumsum(sizes)[users] - 1 - np.arange(len(users))
    test = np.clip(np.round(sizes * shares[1]), 1, sizes - 2)
    held_out = test + np.clip(np.round(sizes * shares[0]), 1, sizes - 1 - test)
    return np.select([later < test[users], later < held_out[users]], [TEST, VALIDATION], TRAIN)


def by_item(hashes: np.ndarray, shares: Shares) -> np.ndarray:
    """Each item's part, from a seeded hash of the item alone. Validation and the test each get at least one item."""
    place = hashes.argsort().argsort()
    validation, test = (max(round(len(hashes) * share), 1) for share in shares)
    return np.select([place < test, place < test + validation], [TEST, VALIDATION], TRAIN)


def moments(times: np.ndarray, unit: str | None, config: KeyValues) -> tuple[Any, Any]:
    """Where validation and the test begin. `unit` is that of the times, if they were dates."""
    for share, moment in zip(("data.validation_share", "data.test_share"), MOMENT_KEYS, strict=True):
        if moment not in config and len(times) * config[share] < 1:
            raise InputError(
                f"{share}={config[share]:g} is less than one of the {len(times):,} interactions. Raise it."
            )
    test_share = config["data.test_share"]
    shares_after = config["data.validation_share"] + test_share, test_share
    places = [min(round(len(times) * (1 - share)), len(times) - 1) for share in shares_after]
    by_share = np.partition(times, places)[places]
    first, second = (
        parsed_moment(key, config[key], times, unit) if key in config else moment
        for key, moment in zip(MOMENT_KEYS, by_share, strict=True)
    )
    if times.min() < first < second <= times.max():
        return first, second
    if config.keys().isdisjoint(MOMENT_KEYS):
        raise InputError("data.split=time leaves a part empty, since too many interactions share one time.")
    first, second, start, end = (moment_text(x, unit) for x in (first, second, times.min(), times.max()))
    raise InputError(
        f"Validation from {first} and the test from {second} leave a part empty: the times run from {start} to {end}. "
        f"Change {' or '.join(MOMENT_KEYS)}."
    )


def moment_text(moment: Any, unit: str | None) -> str:
    """A moment in the form that `data.test_from` takes."""
    if unit:
        return pd.Timestamp(np.datetime64(int(moment), unit)).isoformat()  # type: ignore[call-overload]
    return str(int(moment)) if moment % 1 == 0 else repr(float(moment))


def parsed_moment(key: str, text: str, times: np.ndarray, unit: str | None) -> Any:
    """The moment that a key names: a number if the times are numbers, or an ISO date for dates and Unix times."""
    for number in () if unit else (int, float):
        with suppress(ValueError):
            return number(text)
    for name, in_a_second in (("s", 1), ("ms", 1000)):
        if _UNIX_SECONDS[0] * in_a_second <= times.min() and times.max() <= _UNIX_SECONDS[1] * in_a_second:
            unit = unit or name
    date = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    if unit is None or pd.isna(date):
        wanted = "a date such as 2024-01-31 or 2024-01-31T18:30" if unit else "a number, as the data's times are"
        raise InputError(f"{key} must be {wanted}, not {text!r}.")
    return date.to_datetime64().astype(f"datetime64[{unit}]").astype(np.int64)
