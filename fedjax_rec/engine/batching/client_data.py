"""From a data set to its clients' padded arrays. One more array for each client is one more entry here."""

import numpy as np

from fedjax_rec.data import Dataset

from ..local.tasks import ClientData
from ..plans.plan import Plan


class Holdings:
    """What every user holds. Under the protocol `strict`, nothing here reads a held-out item."""

    def __init__(self, data: Dataset, plan: Plan, chances: np.ndarray | None) -> None:
        self._data = data
        self._events = {}  # a value for each of `data.train.items`
        self._own = {}  # a value for each user
        self._leaks = plan.config["protocol"] == "published"
        if data.order is not None or plan.config["client.half_life"]:
            self._events["age"] = data.ages()
        if chances is not None:
            self._own["chance"] = chances.astype(np.float32)

    def of(self, numbers: np.ndarray, users: np.ndarray, longest: int) -> ClientData:
        """The clients with these `numbers`, who hold the data of these `users`. In both, -1 is padding."""
        data = self._data
        own = {name: x[users] for name, x in self._own.items()}
        if self._leaks:
            own["avoid"] = data.touched.padded(users, data.touched.sizes[users[users >= 0]].max(), data.items)
        return ClientData(
            number=numbers,
            size=np.where(users >= 0, data.train.sizes[users], 0).astype(np.int32),
            items=data.train.padded(users, longest, data.items),
            events={name: data.train.padded(users, longest, 0, x) for name, x in self._events.items()},
            own=own,
        )
