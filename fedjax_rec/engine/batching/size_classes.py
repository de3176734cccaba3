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
from fedjax_rec.data.hashing import mix
from fedjax_rec.engine.interface.client import BATCH_SIZE, EPOCHS, HALF_LIFE
from fedjax_rec.engine.interface.method import OPTIMIZER, Params
from fedjax_rec.engine.local.negatives import NEGATIVES
from fedjax_rec.engine.machine.devices import BY_CLIENT, place
from fedjax_rec.engine.machine.hardware import budgets
from fedjax_rec.engine.network import SHARE, TARGET, fake_clients
from fedjax_rec.engine.plans.storage import Layout
from fedjax_rec.errors import InputError
from fedjax_rec.key import declare

PROTOCOL = declare(
    "protocol", "strict", "`published` leaks the held-out items into training", choices=("strict", "published")
)
CLASSES = declare("engine.classes", 0, "the most size classes; 0 chooses up to six", most=16, incidental=True)
CHUNK_ROWS = declare("engine.chunk_rows", 0, "rows in one vmapped chunk; 0 chooses by the device", incidental=True)
_MOST_CLASSES = 6
_COPIED = 4  # the hash that picks whose history a fake client copies
_USUAL_ROW_BYTES = 128  # that the budget of rows was measured with
_STEPS_TO_FETCH_A_ROW = 8  # what drawing, gathering and uploading a row costs, in steps on it


@struct.dataclass
class SizeClass:
    """Clients with histories of a like length. Lists are sorted, and padded with the catalogue's size."""

    users: Array  # [clients], each client's number in the data set; -1 is padding
    sizes: Array  # [clients], the length of each history
    history: Array  # [clients, longest]
    ages: Array | None  # [clients, longest], if the data has an order
    avoid: Array | None  # [clients, ...], what negatives avoid, if that is more than the history
    fitted: Params  # [clients, ...], what the method's `fit` gave
    chances: Array | None  # [clients], of taking part once chosen
    fakes: int = struct.field(pytree_node=False)  # how many are an attack's clients: all or none
    width: int = struct.field(pytree_node=False)  # rows of a working set
    chunk: int = struct.field(pytree_node=False)  # clients in one vmap

    @property
    def fake(self) -> bool:
        """Whether this is an attack's class, which comes last."""
        return self.fakes > 0


def working_set_width(history: Any, items: int, layout: Layout) -> Any:
    """The most rows that a history of this length can touch."""
    return np.minimum(history * (items if layout.whole_table else 1 + NEGATIVES(layout.config)), items)


def chunk_clients(width: int, layout: Layout) -> int:
    """The clients in one vmap. A model's layers take room too, and count as the rows that would fill it."""
    bare = (
        OPTIMIZER(layout.config) == "sgd" and not layout.hidden_bytes
    )  # no moments or layers' outputs beside the rows
    rows = CHUNK_ROWS(layout.config) or budgets().chunk_rows // (1 if bare else 2)
    if not CHUNK_ROWS(layout.config) and layout.messages.keys() != layout.shared.keys():
        rows = min(rows, rows * _USUAL_ROW_BYTES // max(layout.row_bytes, 1))
    # XLA's kernels for a batch of one are slower than those for two.
    return max(rows // (width + layout.dense_bytes // max(layout.row_bytes + layout.hidden_bytes, 1)), 2)


def class_bounds(sizes: np.ndarray, items: int, layout: Layout, scale: float = 1, rounds: float = np.inf) -> list[int]:
    """The longest history of each class, chosen to minimise Σ steps(size) × width(its class's bound).

    A class costs seconds of compilation, so one that saves under 5% is left out. So, unless `engine.classes`
    asks for it, is one that saves only milliseconds a round, and very few `rounds` get a single class.
    Each size stands for `scale` times the work.
    """
    values, counts = np.unique(sizes, return_counts=True)
    config, scale = layout.config, scale * layout.step_cost
    batch = BATCH_SIZE(config)
    steps = np.ceil(values * (1 + NEGATIVES(config)) / batch) if batch else 1.0
    work = np.concatenate([[0], np.cumsum(counts * (steps * EPOCHS(config) + _STEPS_TO_FETCH_A_ROW))])
    # cost[i, j] is that of one class holding values[i], ..., values[j].
    cost = (work[None, 1:] - work[:-1, None]) * working_set_width(values, items, layout)
    cost[np.tril_indices(len(values), -1)] = np.inf
    best, bounds = cost[0], [[int(value)] for value in values]
    asked = CLASSES(config)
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
    layout: Layout,
    mesh: Mesh,
    fitted: Params,
    bounds: Sequence[int],
    chances: np.ndarray | None,
    members: np.ndarray | None = None,
) -> tuple[SizeClass, ...]:
    """Under `strict`, nothing here reads a held-out item."""
    sizes, config = data.train.sizes, layout.config
    ages = data.ages() if data.order is not None or HALF_LIFE(config) else None

    def size_class(members: np.ndarray, models: np.ndarray, bound: int, target: int | None = None) -> SizeClass:
        """Each of `members` has the data of the user in `models`, or else a history of the `target` alone."""
        # Dealt in turn, so that every device gets a like shard, still in order of size.
        users, rows = (
            np.pad(x, (0, -len(x) % mesh.size), constant_values=-1).reshape(-1, mesh.size).T.ravel().astype(np.int32)
            for x in (members, models)
        )
        fake, published = bool(members[0] >= data.users), PROTOCOL(config) == "published" and target is None
        arrays = {
            "users": users,
            "sizes": np.where(users >= 0, sizes[rows] if target is None else 1, 0).astype(np.int32),
            "history": data.train.padded(rows, bound, data.items)
            if target is None
            else np.full((len(users), 1), target, np.int32),
            "ages": None if ages is None else data.train.padded(rows, bound, 0, ages),
            "avoid": data.touched.padded(rows, data.touched.sizes[models].max(), data.items) if published else None,
            "fitted": jax.tree.map(itemgetter(rows), fitted),
            "chances": None if chances is None or fake else chances[rows].astype(np.float32),
        }
        width = (
            int(working_set_width(bound, data.items, layout))
            if target is None or not layout.attack
            else layout.attack.width
        )
        chunk = min(chunk_clients(width, layout), len(users) // mesh.size)
        placed = jax.tree.map(lambda x: place(x, mesh, BY_CLIENT), arrays)
        return SizeClass(**placed, fakes=len(members) if fake else 0, width=width, chunk=chunk)

    members = np.arange(data.users) if members is None else members
    by_size = members[np.argsort(sizes[members], kind="stable")]
    groups = np.split(by_size, np.searchsorted(sizes[by_size], bounds[:-1], side="right"))
    classes = [size_class(group, group, bound) for bound, group in zip(bounds, groups, strict=True)]
    target = attack_target(data, config) if layout.attack and layout.attack.width else None
    if layout.attack and (count := int(fake_clients(SHARE(config), data.users))):
        models = (mix(data.seed, _COPIED, np.arange(count)) % np.uint64(data.users)).astype(np.int64)
        bound = int(sizes[models].max()) if target is None else 1
        classes.append(size_class(data.users + np.arange(count), models, bound, target))
    return tuple(classes)


def attack_target(data: Dataset, config: Mapping[str, Any]) -> int:
    if not TARGET(config):
        return int(np.bincount(data.train.items, minlength=data.items).argmin())
    if not len(found := np.flatnonzero(data.item_ids == TARGET(config))):
        raise InputError(f"attack.target={TARGET(config)!r} is no item of the data.")
    return int(found[0])


def honest(classes: Sequence[SizeClass]) -> list[SizeClass]:
    return [group for group in classes if not group.fake]
