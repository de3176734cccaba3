"""How many size classes a run has, where they end, and how many clients a chunk of each holds."""

import numpy as np

from ..machine.hardware import budgets
from ..plans.costs import dense_bytes, hidden_bytes, row_bytes, step_cost
from ..plans.plan import Plan

_MOST_CLASSES = 6
_USUAL_ROW_BYTES = 128  # that the budget of rows was measured with
_STEPS_TO_FETCH_A_ROW = 8  # what drawing, gathering and uploading a row costs, in steps on it


def chunk_clients(width: int, plan: Plan) -> int:
    """The clients in one vmap. A model's layers take room too, and count as the rows that would fill it."""
    storage = plan.storage
    rows = plan.config["engine.chunk_rows"]
    if not rows:
        rows = budgets().chunk_rows
        if plan.config["client.optimizer"] != "sgd" or hidden_bytes(storage):  # more lies beside each row
            rows //= 2
        if storage.messages.keys() != storage.shared.keys():
            rows = min(rows, rows * _USUAL_ROW_BYTES // max(row_bytes(storage), 1))
    layers = dense_bytes(storage) // max(row_bytes(storage) + hidden_bytes(storage), 1)
    # XLA's kernels for a batch of one are slower than those for two.
    return max(rows // (width + layers), 2)


def class_bounds(sizes: np.ndarray, plan: Plan, scale: float = 1, rounds: float = np.inf) -> list[int]:
    """The longest history of each class, chosen to minimise Σ steps(size) × width(its class's bound).

    A class costs seconds of compilation, so one that saves under 5% is left out. So, unless `engine.classes`
    asks for it, is one that saves only milliseconds a round, and very few `rounds` get a single class.
    Each size stands for `scale` times the work.
    """
    values, counts = np.unique(sizes, return_counts=True)
    scale *= step_cost(plan.storage)
    batch = plan.config["client.batch_size"]
    steps = np.ceil(values * (1 + plan.task.negatives) / batch) if batch else 1.0
    work = np.concatenate([[0], np.cumsum(counts * (steps * plan.config["client.epochs"] + _STEPS_TO_FETCH_A_ROW))])
    # cost[i, j] is that of one class holding values[i], ..., values[j].
    cost = (work[None, 1:] - work[:-1, None]) * plan.width(values)
    cost[np.tril_indices(len(values), -1)] = np.inf
    best = cost[0]
    bounds = [[int(value)] for value in values]
    asked = plan.config["engine.classes"]
    least = 0 if asked else budgets().class_saving / scale
    short = best[-1] * scale * rounds < budgets().short_run
    for _ in range((asked or (1 if short else _MOST_CLASSES)) - 1):
        options = np.concatenate([[0], best[:-1]])[:, None] + cost
        if best[-1] - options[:, -1].min() < max(0.05 * best[-1], least):
            break
        starts = options.argmin(axis=0)
        bounds = [[*(bounds[i - 1] if i else []), int(value)] for i, value in zip(starts, values, strict=True)]
        best = options.min(axis=0)
    return bounds[-1]
