"""Where each block of a log begins and ends, and how much of it is new."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedjax_rec.data.holding_out import moment_text, parsed_moment
from fedjax_rec.data.split import Log
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key

_FIRST = 0.5  # of the interactions come before the first block
_VALIDATION = 0.5  # of a block's interactions


class Block(NamedTuple):
    keys: dict[str, str]  # the moments of its split
    facts: dict[str, Any]  # its columns of the table


def blocks_of(log: Log, blocks: int | Sequence[Any]) -> list[Block]:
    """So many blocks with equally many interactions, from the middle of the log on; or one from each given moment."""
    if log.times is None or not log.one_clock:
        raise InputError("Blocks of time need times, and this data has none. See data.time_column.")
    times = np.sort(log.times)
    if isinstance(blocks, str | int | np.integer):
        count = Key(1, least=2, most=1000).check("blocks", blocks)
        starts = times[(len(times) * np.linspace(_FIRST, 1, count, endpoint=False)).astype(int)]
    else:
        starts = np.array([parsed_moment("Each of blocks", str(x), times, log.time_unit) for x in blocks])
    edges = np.r_[np.searchsorted(times, starts), len(times)]
    if len(starts) < 2 or edges[0] < 2 or (np.diff(edges) <= 0).any():
        first, last = (moment_text(x, log.time_unit) for x in times[[0, -1]])
        raise InputError(
            "There must be two blocks or more, in order, with some interactions in each and before the first. "
            f"The times run from {first} to {last}, and {len(np.unique(times)):,} of them differ. Give other blocks."
        )
    seen = {role: _first_seen(ids, log.times) for role, ids in (("users", log.users), ("items", log.items))}
    found = []
    for first, end in pairwise(edges):
        validation = times[max(first - max(int(_VALIDATION * (end - first)), 1), first // 2)]
        moments = {"data.validation_from": validation, "data.test_from": times[first]}
        moments |= {"data.test_until": times[end]} if end < len(times) else {}
        inside = (times[first] <= log.times) & (log.times <= times[end - 1])
        facts = {"from": moment_text(times[first], log.time_unit), "interactions": int(end - first)}
        facts |= {f"new_{role}": float((x[inside] >= times[first]).mean()) for role, x in seen.items()}
        found.append(Block({key: moment_text(x, log.time_unit) for key, x in moments.items()}, facts))
    return found


def _first_seen(ids: pd.Categorical, times: np.ndarray) -> np.ndarray:
    """For each row, the first time of its id."""
    return pd.Series(times).groupby(ids.codes).transform("min").to_numpy()
