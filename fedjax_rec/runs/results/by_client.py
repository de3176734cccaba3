"""The probes' values for each client and round, as a run keeps them."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from fedjax_rec.data import Dataset, mix
from fedjax_rec.storage import Arrays, under

CLIENTS = "clients.csv"
_STORED = "by_client/"  # before a column's name in a checkpoint
_SAMPLE = 6  # the hash that picks users


def watched_users(data: Dataset, most: int) -> np.ndarray:
    """The numbers of all users, or of a fixed sample of `most`."""
    return np.sort(np.argsort(mix(data.seed, _SAMPLE, np.arange(data.users)))[: most or None]).astype(np.int32)


@dataclass
class ByClient:
    """Rows of `round`, `user` by number, and the values. They are gathered in pieces, and joined when asked for."""

    pieces: list[Arrays] = field(default_factory=list)

    def add(self, round: int, users: np.ndarray, values: Arrays) -> None:
        """One round's `[users]` values. A user who has only NaN was not measured."""
        measured = ~np.isnan(list(values.values())).all(axis=0)
        rows = {"round": np.full(len(users), round, np.int32), "user": users} | values
        self.pieces.append({name: x[measured] for name, x in rows.items()})

    def columns(self) -> Arrays:
        if len(self.pieces) > 1:
            self.pieces = [{name: np.concatenate([x[name] for x in self.pieces]) for name in self.pieces[0]}]
        return self.pieces[0] if self.pieces else {}

    def stored(self) -> Arrays:
        return {_STORED + name: x for name, x in self.columns().items()}

    @classmethod
    def restored(cls, arrays: Arrays) -> Self:
        columns = under(_STORED, arrays)
        return cls([columns] if columns else [])

    def table(self, data: Dataset) -> pd.DataFrame:
        """With each user's id, and the length of their training history."""
        columns = {"round": np.zeros(0, int), "user": np.zeros(0, int)} | self.columns()
        users = columns.pop("user")
        known = {"round": columns.pop("round"), "user": data.user_ids[users], "history": data.train.sizes[users]}
        return pd.DataFrame(known | columns)
