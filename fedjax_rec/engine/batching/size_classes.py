"""Ragged clients as a few padded arrays, each dealt evenly to the devices."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh

from fedjax_rec.data.dataset import Dataset
from fedjax_rec.engine.batching.devices import BY_CLIENT, place
from fedjax_rec.engine.batching.sizes import Sizes
from fedjax_rec.engine.hardware import budgets
from fedjax_rec.engine.interface.method import Params

_MOST_CLASSES = 6
_STEPS_TO_FETCH_A_ROW = 8  # what drawing, gathering and uploading a row costs, in steps on it


@struct.dataclass
class SizeClass:
    """Clients with histories of a like length. Lists are sorted, and padded with the catalogue's size."""

    users: Array  # [clients], each client's number in the data set; -1 is padding
    sizes: Array  # [clients], the length of each history
    history: Array  # [clients, longest]
    avoid: Array | None  # [clients, ...], what negatives avoid, if that is more than the history
    fitted: Params  # [clients, ...], what the method's `fit` gave
    width: int = struct.field(pytree_node=False)  # rows of a working set
    chunk: int = struct.field(pytree_node=False)  # clients in one vmap


def working_set_width(history: Any, items: int, settings: Mapping[str, Any]) -> Any:
    """The most rows that a history of this length can touch."""
    return np.minimum(history * (items if settings.get("whole_table") else 1 + settings["client.negatives"]), items)


def chunk_clients(width: int, sizes: Sizes, settings: Mapping[str, Any]) -> int:
    """The clients in one vmap. A model's layers take room too, and count as the rows that would fill it."""
    bare = settings["client.optimizer"] == "sgd" and not sizes.hidden  # no moments or layers' outputs beside the rows
    rows = settings["engine.chunk_rows"] or budgets().chunk_rows // (1 if bare else 2)
    # XLA's kernels for a batch of one are slower than those for two.
    return max(rows // (width + sizes.dense // max(sizes.row + sizes.hidden, 1)), 2)


def class_bounds(
    sizes: np.ndarray, items: int, settings: Mapping[str, Any], scale: float = 1, rounds: float = np.inf
) -> list[int]:
    """The longest history of each class, chosen to minimise Σ steps(size) × width(its class's bound).

    A class costs seconds of compilation, so one that saves under 5% is left out. So, unless `engine.classes`
    asks for it, is one that saves only milliseconds a round, and very few `rounds` get a single class.
    Each size stands for `scale` times the work.
    """
    values, counts = np.unique(sizes, return_counts=True)
    batch = settings["client.batch_size"]
    steps = np.ceil(values * (1 + settings["client.negatives"]) / batch) if batch else 1.0
    work = np.concatenate([[0], np.cumsum(counts * (steps * settings["client.epochs"] + _STEPS_TO_FETCH_A_ROW))])
    # cost[i, j] is that of one class holding values[i], ..., values[j].
    cost = (work[None, 1:] - work[:-1, None]) * working_set_width(values, items, settings)
    cost[np.tril_indices(len(values), -1)] = np.inf
    best, bounds = cost[0], [[int(value)] for value in values]
    asked = settings["engine.classes"]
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


def batch_clients(
    data: Dataset,
    settings: Mapping[str, Any],
    mesh: Mesh,
    parameters: Sizes,
    fitted: Params,
    bounds: Sequence[int],
) -> tuple[SizeClass, ...]:
    """Under `strict`, nothing here reads a held-out item."""
    sizes = data.train.sizes
    by_size = np.argsort(sizes, kind="stable")
    ends = np.searchsorted(sizes[by_size], bounds[:-1], side="right")
    classes = []
    for bound, members in zip(bounds, np.split(by_size, ends), strict=True):
        # Dealt in turn, so that every device gets a like hand, still in order of size.
        users = np.pad(members, (0, -len(members) % mesh.size), constant_values=-1)
        users = users.reshape(-1, mesh.size).T.ravel().astype(np.int32)
        avoid = None
        if settings["protocol"] == "published":
            avoid = data.touched.padded(users, data.touched.sizes[members].max(), data.items)
        lengths = np.where(users >= 0, sizes[users], 0).astype(np.int32)
        arrays = {
            "users": users,
            "sizes": lengths,
            "history": data.train.padded(users, bound, data.items),
            "avoid": avoid,
            "fitted": jax.tree.map(itemgetter(users), fitted),
        }
        width = int(working_set_width(bound, data.items, settings))
        chunk = min(chunk_clients(width, parameters, settings), len(users) // mesh.size)
        classes.append(SizeClass(**jax.tree.map(lambda x: place(x, mesh, BY_CLIENT), arrays), width=width, chunk=chunk))
    return tuple(classes)
