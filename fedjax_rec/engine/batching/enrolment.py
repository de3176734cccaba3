"""From a data set to the rosters on the devices. Under the protocol `strict`, nothing here reads a held-out item."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from fedjax_rec.data import Dataset, ItemLists, timelines
from fedjax_rec.errors import InputError

from ..arrays import AVOIDED, BLOCK, HISTORY, PAIRS, WORKING_SET, Params, Ragged, Spans
from ..interface import check_names, overrides
from ..local.tasks import ClientData
from ..machine.devices import BY_CLIENT, place
from ..plans.plan import Plan
from .placement import Placement, ranges
from .roster import Roster, Shape
from .silos import dealt_evenly, silo_holdings, silo_lengths, silo_schedule
from .sizing import chunk_clients, tile_shapes

_MOST_LISTED = 2**25  # clients times items


def enrol(
    data: Dataset,
    plan: Plan,
    mesh: Mesh,
    bounds: Sequence[int],
    chances: np.ndarray | None,
    members: np.ndarray | None,
    trained_on: Dataset | None,
    peers: Sequence[Dataset],
) -> tuple[Roster, ...]:
    """A roster of the data's clients, and then one for each other population that has any.

    The arguments are those of `Simulator.create`.
    """
    fitted = _fitted(plan, data, trained_on)
    clients = plan.clients_of(data)
    rosters = []
    for index, population in enumerate(plan.populations):
        users = population.enrol(clients) if index or members is None else members
        if not len(users):
            continue
        of_silos = plan.on_silos and not population.width
        tiles = (
            () if index else tile_shapes([clients.train.sizes[users], *(x.train.sizes for x in peers)], plan, mesh.size)
        )
        held = silo_holdings(data, plan, users) if of_silos else _holdings(data, plan, users, listed=not tiles)
        if chances is not None:
            held.own["chance"] = chances[users].astype(np.float32)
        held = population.holdings(held, data)
        numbers = clients.users + np.arange(len(users)) if index else users
        layouts = [_lengths(plan, held.size, data.touched.sizes[users] if _leaks(plan) else None)]
        layouts += [_lengths(plan, x.train.sizes, x.touched.sizes if _leaks(plan) else None) for x in peers]
        if of_silos:
            layouts[0] |= silo_lengths(data, users)
            schedule = silo_schedule(plan, layouts[0], mesh.size)
        else:
            ends = [int(held.size.max(initial=1))] if index else bounds
            schedule = _schedule(plan, population.width, ends, layouts, mesh.size)
        placement = _placement(mesh, numbers, layouts)
        arrays = placement.to_devices((held, _own_fitted(plan, fitted, users, held.size)))
        number, spans = jax.tree.map(lambda x: place(x, mesh, BY_CLIENT), (placement.numbers, placement.spans))
        roster = Roster(
            data=replace(arrays[0], number=number),
            fitted=arrays[1],
            spans=spans,
            population=index,
            enrolled=len(users) if index else plan.clients,
            schedule=schedule,
            tile_schedule=tiles,
        )
        rosters.append(roster)
    if plan.on_silos:
        [scored] = enrol(data, plan.of_users(data.users), mesh, bounds, None, None, None, ())
        rosters[0] = replace(rosters[0], scored=scored)
    return tuple(rosters)


def lists_free_items(plan: Plan) -> bool:
    """Whether the data is so small that a client may hold a list of all the items that can be its negatives."""
    return (
        bool(plan.task.negatives)
        and not plan.on_silos
        and not (plan.hides_new_items or plan.task.rated or plan.sampler.has_weights)
        and plan.clients * plan.items <= _MOST_LISTED
    )


def _leaks(plan: Plan) -> bool:
    return plan.config["protocol"] == "published"


def _holdings(data: Dataset, plan: Plan, users: np.ndarray, listed: bool) -> ClientData:
    """What these users hold, on the host. One more array for each client is one more entry here."""

    def of_users(lists: ItemLists, values: np.ndarray, of: str = HISTORY, fill: int = 0) -> Ragged:
        return Ragged(values[ranges(lists.starts[users], lists.sizes[users])], of, fill)

    events = {}
    if plan.task.ordered:
        events["timeline"] = timelines(data)
    elif data.order is not None or plan.config["client.half_life"]:
        events["age"] = data.ages()
    if plan.task.rated:
        events["rating"] = data.ratings_of(data.train)

    own: Params = {}
    if _leaks(plan):
        own["avoid"] = of_users(data.touched, data.touched.items, AVOIDED, data.items)
    if listed and lists_free_items(plan):
        own["free"] = _free_items(data.touched if _leaks(plan) else data.train, users, data.items)
    return ClientData(
        number=None,
        size=data.train.sizes[users].astype(np.int32),
        items=of_users(data.train, data.train.items, fill=data.items),
        events={name: of_users(data.train, x) for name, x in events.items()},
        own=own,
    )


def _free_items(lists: ItemLists, users: np.ndarray, items: int) -> np.ndarray:
    """`[users, items]`: the items that are not in each user's list, in order. Padding is `items`."""
    free = np.tile(np.arange(items, dtype=np.min_scalar_type(items)), (len(users), 1))
    free[lists.matrix(items)[users].nonzero()] = items
    return np.sort(free)


def _lengths(plan: Plan, sizes: np.ndarray, avoided: np.ndarray | None) -> dict[str, np.ndarray]:
    """Each client's number of rows, for each kind of `Ragged` array that the run has."""
    lengths = {HISTORY: sizes}
    if avoided is not None:
        lengths[AVOIDED] = avoided
    if plan.keeps_copies:
        lengths[WORKING_SET] = np.broadcast_to(plan.width(sizes), sizes.shape)
    return lengths


def _placement(mesh: Mesh, numbers: np.ndarray, layouts: list[dict[str, np.ndarray]]) -> Placement:
    """Deal the clients of the first layout to the devices in turn, shortest first. There is room for any layout."""
    slots = -(-max(len(layout[HISTORY]) for layout in layouts) // mesh.size)

    def dealt(layout: dict[str, np.ndarray], values: np.ndarray, fill: int = 0) -> np.ndarray:
        if PAIRS in layout:
            silos = dealt_evenly(layout[PAIRS], mesh.size)
            return np.where(silos >= 0, values[silos], fill).astype(np.int32)
        in_order = values[np.argsort(layout[HISTORY], kind="stable")].astype(np.int32)
        return np.pad(in_order, (0, slots * mesh.size - len(values)), constant_values=fill).reshape(slots, -1).T

    def spans(of: str) -> Spans:
        sizes = [dealt(layout, layout[of]) for layout in layouts]
        blocks = [-(-x // BLOCK) for x in sizes]
        first = blocks[0].cumsum(axis=1, dtype=np.int32) - blocks[0]
        return Spans(first.ravel(), sizes[0].ravel(), 1 + int(max(x.sum(axis=1).max() for x in blocks)))

    return Placement(mesh, dealt(layouts[0], numbers, -1).ravel(), {of: spans(of) for of in layouts[0]})


def _schedule(
    plan: Plan, width: int, bounds: Sequence[int], layouts: list[dict[str, np.ndarray]], devices: int
) -> tuple[Shape, ...]:
    """The size classes that end at `bounds`. A `width` of 0 leaves the working set to the task."""
    shapes = []
    for number, longest in enumerate(bounds):
        members = [np.searchsorted(bounds, layout[HISTORY]) == number for layout in layouts]
        room = -(-max(max(int(x.sum()) for x in members), 1) // devices)
        avoided = max(x.get(AVOIDED, x[HISTORY])[own].max(initial=1) for x, own in zip(layouts, members, strict=True))
        rows = width or int(plan.width(longest))
        shapes.append(Shape(longest, rows, int(avoided) * _leaks(plan), chunk_clients(rows, plan, room), room))
    return tuple(shapes)


def _fitted(plan: Plan, data: Dataset, trained_on: Dataset | None) -> Params:
    """What the method's `fit` gives the users of `data`. The server may have been `trained_on` other data."""
    if not overrides(plan.method, "fit"):
        return {}
    method = replace(plan, numbers={}).method  # a traced key may change later, so `fit` is given none
    half_life = method.config.get("client.half_life")
    if trained_on is None:
        found = method.fit(_weighted(data, half_life))
    else:
        found = method.refit(_weighted(trained_on, half_life), _weighted(data, half_life))
    check_names(f"The result of {method.name}'s fit", found, allowed=plan.storage.private)
    if any(np.shape(x)[:1] != (data.users,) for x in jax.tree.leaves(found)):
        raise InputError(
            f"{method.name}'s fit must give a row for each row of its matrix. For someone new, that matrix has one "
            "row more than the data has users; write refit to fit them in another way."
        )
    return found


def _own_fitted(plan: Plan, fitted: Params, users: np.ndarray, sizes: np.ndarray) -> Params:
    own = jax.tree.map(itemgetter(users), fitted)
    for name, x in own.items():
        if plan.storage[name].history_only:
            own[name] = Ragged(x[np.arange(x.shape[1]) < sizes[:, None]], HISTORY)
    return own


def _weighted(data: Dataset, half_life: float | None) -> Any:
    matrix = data.train.matrix(data.items)
    if half_life:
        matrix.data = np.maximum(0.5 ** (data.ages() / half_life), 1e-30)  # so that no entry becomes a 0
    return matrix
