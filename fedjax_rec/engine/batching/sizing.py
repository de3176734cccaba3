"""The shapes of a run's schedule: its tiles, where its size classes end, and how much a chunk holds."""

import math
from collections.abc import Sequence

import numpy as np

from ..machine.hardware import budgets
from ..plans.plan import Plan
from ..plans.storage import dense_bytes, hidden_bytes, row_bytes, step_cost
from .roster import TileShape

_TILES = (4, 8, 16, 32, 64)  # positives
_ROWS_FOR_A_TILE = 30  # what a tile costs beside its rows
_MOST_TILE_ROWS = 3  # for each row of the working sets
_LONGEST_IN_CHUNKS = 4
_MOST_CLASSES = 6
_LEAST_SAVING = 1e6  # in steps on a row: a few milliseconds
_STEPS_TO_LAUNCH = 4  # on each row of a chunk
_ROUNDS_OF_A_TRIAL = 20
_SEEDS = 5
_OTHER_PASSES = 2  # over all clients' padded arrays: the start, evaluations and copies, counted in rounds
_USUAL_ROW_BYTES = 128  # that the budget of rows was measured with
_BYTES_OF_A_STEP = 64  # of a longer row, each so many more cost one more step
_STEPS_TO_FETCH_A_ROW = 8  # what drawing, gathering and uploading a row costs, in steps on it


def chunk_clients(width: int, plan: Plan, clients: float, scale: int = 1) -> int:
    """How many of a device's `clients` go in one vmap. A model's layers count as the rows that take as much room."""
    storage = plan.storage
    rows = chunk_rows(plan, scale)
    if plan.config["client.optimizer"] != "sgd" or hidden_bytes(storage):  # more lies beside each row
        rows //= 2
    if storage.messages.keys() != storage.shared.keys():
        rows = min(rows, rows * _USUAL_ROW_BYTES // max(row_bytes(storage), 1))
    layers = dense_bytes(storage) // max(row_bytes(storage) + hidden_bytes(storage), 1)
    chunk = rows // (int(plan.sent_rows(width)) + layers)
    share = plan.config["participation"]
    if share < 1:
        # The cohort's last chunk is half empty. This size balances that waste against the cost of more chunks.
        each = width * step_cost(storage, plan.task.share_in_layers)
        chunk = min(chunk, round(math.sqrt(2 * share * clients * budgets().chunk_price / each)))
    # XLA's kernels for a batch of one are slower than those for two.
    chunks = math.ceil(clients / max(chunk, 2))
    return math.ceil(clients / chunks)


def tile_shapes(samples: Sequence[np.ndarray], plan: Plan, devices: int) -> tuple[TileShape, ...]:
    """The tiles for histories of these lengths, or for any of several such `samples`. None, if classes are better."""
    sizes = np.maximum(max(samples, key=len), 1)
    if not _takes_tiles(sizes, plan):
        return ()
    longest = max(int(x.max(initial=1)) for x in samples)
    rows = 1 + plan.task.negatives
    asked = plan.config.get("engine.tile")
    beside = _ROWS_FOR_A_TILE + dense_bytes(plan.storage) / max(row_bytes(plan.storage) + hidden_bytes(plan.storage), 1)

    def shape(own: np.ndarray, longest: int) -> TileShape:
        positives = asked or min(_TILES, key=lambda x: (-(-own // x)).sum() * (x * rows + beside))
        most = -(-longest // positives)
        room = int((-(-own // positives)).sum()) // devices + most
        chunk = chunk_clients(positives * rows, plan, room, budgets().tile_chunks)
        return TileShape(
            longest=longest, positives=positives, width=positives * rows, chunk=max(chunk, most), room=room
        )

    # A chunk holds whole clients. One far longer history would push every chunk out of the cache.
    fitting = _LONGEST_IN_CHUNKS * max(chunk_rows(plan), budgets().chunk_rows) // rows
    if longest <= fitting or not (short := sizes[sizes <= fitting]).sum() > fitting * devices:
        return (shape(sizes, longest),)
    return shape(short, int(short.max())), shape(np.concatenate([sizes[sizes > fitting], [longest]]), longest)


def _takes_tiles(sizes: np.ndarray, plan: Plan) -> bool:
    """A size class holds an item once. So on a tiny catalogue it has far fewer rows than tiles, which hold samples."""
    if not plan.tiled or plan.config.get("engine.tile"):
        return plan.tiled
    return (1 + plan.task.negatives) * sizes.sum() <= _MOST_TILE_ROWS * plan.width(sizes).sum()


def chunk_rows(plan: Plan, scale: int = 1) -> int:
    return plan.config["engine.chunk_rows"] or scale * budgets().chunk_rows


def class_bounds(sizes: np.ndarray, plan: Plan, scale: float = 1, rounds: float = np.inf) -> list[int]:
    """The longest history of each class, chosen to minimise Σ steps(size) × width(its class's bound).

    A class that saves under 5% is left out. So, unless `engine.classes` asks for it, is one that does not repay its
    cost in so many `rounds`.
    Each size stands for `scale` times the work.
    """
    if _takes_tiles(sizes, plan) and not plan.probed:
        rounds = 0  # the classes then serve only evaluations and diagnoses
    values, counts = np.unique(np.maximum(sizes, 1), return_counts=True)
    long_rows = max(row_bytes(plan.storage) - _USUAL_ROW_BYTES, 0) / _BYTES_OF_A_STEP
    scale *= step_cost(plan.storage, plan.task.share_in_layers) + long_rows
    batch = plan.config["client.batch_size"]
    steps = np.ceil(values * (1 + plan.task.negatives) / batch) if batch else 1.0
    work = np.concatenate([[0], np.cumsum(counts * (steps * plan.config["client.epochs"] + _STEPS_TO_FETCH_A_ROW))])
    # cost[i, j] is that of one class holding values[i], ..., values[j].
    cost = (work[None, 1:] - work[:-1, None]) * plan.load(values)
    cost[np.tril_indices(len(values), -1)] = np.inf
    best = cost[0]
    bounds = [[int(value)] for value in values]
    asked = plan.config["engine.classes"]
    least = 0 if asked else _least_saving(plan, rounds) / scale
    for _ in range((asked or _MOST_CLASSES) - 1):
        options = np.concatenate([[0], best[:-1]])[:, None] + cost
        if best[-1] - options[:, -1].min() < max(0.05 * best[-1], least):
            break
        starts = options.argmin(axis=0)
        bounds = [[*(bounds[i - 1] if i else []), int(value)] for i, value in zip(starts, values, strict=True)]
        best = options.min(axis=0)
    return bounds[-1]


def _least_saving(plan: Plan, rounds: float) -> float:
    """The steps on a row that one more class must save in each full round."""
    # A device that takes large chunks would do this much work in the time that it launches a class's kernels.
    launches = _STEPS_TO_LAUNCH * chunk_rows(plan)
    # A short run is a trial. A long one is repeated with other seeds, which find the program compiled.
    repeats = np.clip(rounds / _ROUNDS_OF_A_TRIAL, 1, _SEEDS)
    passes = repeats * (rounds * plan.config["participation"] + _OTHER_PASSES)
    return max(_LEAST_SAVING, launches, budgets().class_price / passes)
