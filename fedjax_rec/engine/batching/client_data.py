"""From a data set to its clients' padded arrays. One more array for each client is one more entry here."""

import numpy as np

from fedjax_rec.data import Dataset, timelines

from ..local.tasks import ClientData
from ..plans.plan import Plan

_MOST_LISTED = 2**25  # clients times items
_ITEMS_FOR_EACH_OF_A_HISTORY = 32  # with more, fetching a client's list costs more than searching its history


def lists_free_items(plan: Plan) -> bool:
    """Whether the data is so small that a client may hold a list of all the items that can be its negatives."""
    return (
        bool(plan.task.negatives)
        and not (plan.hides_new_items or plan.task.rated or plan.sampler.has_weights)
        and plan.clients * plan.items <= _MOST_LISTED
    )


class Holdings:
    """What every user holds. Under the protocol `strict`, nothing here reads a held-out item."""

    def __init__(self, data: Dataset, plan: Plan, chances: np.ndarray | None) -> None:
        self._data = data
        self._events = {}  # a value for each of `data.train.items`
        self._own = {}  # a value for each user
        self._leaks = plan.config["protocol"] == "published"
        self._may_list = lists_free_items(plan)
        if plan.task.ordered:
            self._events["timeline"] = timelines(data)
        elif data.order is not None or plan.config["client.half_life"]:
            self._events["age"] = data.ages()
        if plan.task.rated:
            self._events["rating"] = data.ratings_of(data.train)
        if chances is not None:
            self._own["chance"] = chances.astype(np.float32)

    def of(self, numbers: np.ndarray, users: np.ndarray, longest: int) -> ClientData:
        """The clients with these `numbers`, who hold the data of these `users`. In both, -1 is padding."""
        data = self._data
        items = data.train.padded(users, longest, data.items)
        own = {name: x[users] for name, x in self._own.items()}
        if self._leaks:
            own["avoid"] = data.touched.padded(users, data.touched.sizes[users[users >= 0]].max(initial=1), data.items)
        if self._may_list and data.items <= _ITEMS_FOR_EACH_OF_A_HISTORY * longest:
            own["free"] = _others(own.get("avoid", items), data.items)
        return ClientData(
            number=numbers,
            size=np.where(users >= 0, data.train.sizes[users], 0).astype(np.int32),
            items=items,
            events={name: data.train.padded(users, longest, 0, x) for name, x in self._events.items()},
            own=own,
        )


def _others(lists: np.ndarray, items: int) -> np.ndarray:
    """`[clients, items]`: the items that are not in each of the `lists`, in order. Padding is `items`."""
    others = np.tile(np.arange(items + 1, dtype=np.min_scalar_type(items)), (len(lists), 1))
    np.put_along_axis(others, lists, items, axis=1)
    return np.sort(others[:, :items])
