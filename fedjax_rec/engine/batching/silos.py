"""What silos hold, on the host, and the size classes in which a round visits them."""

import numpy as np

from fedjax_rec.data import Dataset, timelines

from ..arrays import HISTORY, MEMBERS, PAIRS, Ragged
from ..local.silo_examples import Members
from ..local.tasks import ClientData
from ..plans.plan import Plan
from .placement import ranges
from .roster import Shape
from .sizing import chunk_rows

_MOST_CLASSES = 4
_MOST_PADDING = 8  # for each interaction. Padding takes no steps, so it costs little


def silo_lengths(data: Dataset, silos: np.ndarray) -> dict[str, np.ndarray]:
    """How many users and how many interactions each of these silos has."""
    silo_of = np.asarray(data.silo_of)
    return {MEMBERS: np.bincount(silo_of)[silos], PAIRS: np.bincount(silo_of, data.train.sizes).astype(int)[silos]}


def silo_holdings(data: Dataset, plan: Plan, silos: np.ndarray) -> ClientData:
    """A silo's history has each item once, and its members have their own."""
    silo_of = np.asarray(data.silo_of)
    counts = np.bincount(silo_of)
    users = np.argsort(silo_of, kind="stable")[ranges((counts.cumsum() - counts)[silos], counts[silos])]
    sizes = data.train.sizes[users]
    pairs = ranges(data.train.starts[users], sizes)

    place = ranges(0 * silos, counts[silos])  # of each user in their silo
    start = sizes.cumsum() - sizes
    start -= start[np.arange(len(users)) - place]

    def ragged(values: np.ndarray, of: str, fill: int = 0) -> Ragged:
        return Ragged(values.astype(np.int32), of, fill)

    members = Members(
        user=ragged(users, MEMBERS, fill=-1),
        start=ragged(start, MEMBERS),
        size=ragged(sizes, MEMBERS),
        member=ragged(np.repeat(place, sizes), PAIRS),
        item=ragged(data.train.items[pairs], PAIRS, fill=data.items),
        timeline=ragged(timelines(data)[pairs], PAIRS) if plan.task.ordered else None,
        longest=int(sizes.max(initial=1)),
    )
    union = data.as_clients.train
    history = ragged(union.items[ranges(union.starts[silos], union.sizes[silos])], HISTORY, fill=data.items)
    return ClientData(None, union.sizes[silos].astype(np.int32), history, events={}, own={"members": members})


def dealt_evenly(pairs: np.ndarray, devices: int) -> np.ndarray:
    """`[devices, slots]`: each device's silos, the smallest first, with about equal work. Padding is -1."""
    rows = np.pad(np.argsort(pairs, kind="stable"), (-len(pairs) % devices, 0), constant_values=-1).reshape(-1, devices)
    work = np.zeros(devices)
    for row in rows[::-1]:
        row[np.argsort(-work, kind="stable")] = row.copy()  # the largest goes to the device with the least
        work += np.where(row >= 0, pairs[row], 0)
    return rows.T


def silo_schedule(plan: Plan, lengths: dict[str, np.ndarray], devices: int) -> tuple[Shape, ...]:
    pairs = np.maximum(lengths[PAIRS], 1)
    bounds = _bounds(pairs, plan.config["engine.classes"])
    dealt = dealt_evenly(lengths[PAIRS], devices)
    shapes = []
    for number, longest in enumerate(bounds):
        own = np.searchsorted(bounds, pairs) == number
        room = int(((dealt >= 0) & own[dealt]).sum(axis=1).max())
        chunk = int(np.clip(chunk_rows(plan) // (plan.items + longest * (1 + plan.task.negatives)), 1, room))
        shapes.append(Shape(longest, plan.items, 0, chunk, room, members=int(lengths[MEMBERS][own].max())))
    return tuple(shapes)


def _bounds(pairs: np.ndarray, asked: int) -> list[int]:
    """The most interactions in each size class. Each further class is the one that saves the most padding."""

    def padded(bounds: list[int]) -> int:
        return int(np.take(bounds, np.searchsorted(bounds, pairs)).sum())

    bounds = [int(pairs.max())]
    others = set(np.quantile(pairs, np.linspace(0, 1, 101), method="higher").tolist())
    while others - set(bounds) and len(bounds) < (asked or _MOST_CLASSES):
        if not asked and padded(bounds) <= _MOST_PADDING * pairs.sum():
            break
        bounds = min((sorted({*bounds, x}) for x in sorted(others - set(bounds))), key=padded)
    return bounds
