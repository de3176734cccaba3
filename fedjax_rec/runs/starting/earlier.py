"""The run that `init` names, from a result or a folder. A folder is read without the code that made it."""

import hashlib
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedjax_rec.config import Start
from fedjax_rec.data import Dataset, ItemLists
from fedjax_rec.errors import InputError
from fedjax_rec.storage import Arrays, epsilon_checked, to_arrays

from ..results.result import Result
from ..resume import StoredRun
from ..training.journal import holding

LABEL = "parameters "  # how the value of the key `init` begins, in a stored configuration
_PRIVATE = re.compile(r"clients/(\d+/)?private/(?!copy: )")


@dataclass(frozen=True)
class Earlier:
    """A finished run to start from. `arrays` are those of its best state, under a checkpoint's names."""

    keys: dict[str, Any]
    round: int
    data: Dataset
    arrays: Arrays
    privacy: dict[str, Any]
    start: Start | None  # its own

    @classmethod
    def of(cls, source: object) -> Self:
        if isinstance(source, Result):
            if source.state is None or source.best_round is None:
                raise InputError("init is a run that diverged before its first validation, so it has no parameters.")
            return cls(
                keys=source.config,
                round=source.best_round,
                data=source.data,
                arrays=to_arrays(source.sim, source.state),
                privacy=source.privacy if source.epsilon_checked else {"epsilon_total": None},
                start=source.resolved.start,
            )
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"init is a result or the folder of a run, not a {type(source).__name__}.")
        if str(source).startswith(LABEL):
            raise InputError(f"This configuration started from the {source}. Pass that run again, as init= or --init.")
        run = StoredRun.read(Path(source))
        summary = run.summary()
        best = summary.get("best_round", 0)
        if not (checkpoint := best and holding(run.path, best)):
            raise InputError(f"init needs a run that has finished with a best round, and {run.path} holds none.")
        return cls(
            keys=dict(run.identity.keys),
            round=best,
            data=run.data(),
            arrays=checkpoint.of_round(best),
            privacy=summary["privacy"] if epsilon_checked(summary) else {"epsilon_total": None},
            start=run.start(),
        )

    @cached_property
    def label(self) -> str:
        """It tells these parameters from any others, wherever their run is kept."""
        digest = hashlib.sha256(self.data.fingerprint.encode())
        for name in sorted(self.arrays):
            if name.startswith("shared/"):
                digest.update(np.ascontiguousarray(self.arrays[name]).tobytes())
        # A sum is the same in every format, whatever the order of the clients and the zeros between them.
        private = (x for name, x in self.arrays.items() if _PRIVATE.match(name))
        digest.update(str(sum(int(np.ascontiguousarray(x).view(np.uint8).sum()) for x in private)).encode())
        return f"{LABEL}{digest.hexdigest()[:12]} of {self.keys['method']}, round {self.round}"

    @cached_property
    def trained_on(self) -> Dataset:
        """The pairs that this run and its own start have seen. Under `published`, negatives show the held-out items."""
        data = self.data
        seen = [(data.user_ids, data.touched if self.keys["protocol"] == "published" else data.train)]
        if self.start:
            seen.append((self.start.trained_on.user_ids, self.start.trained_on.train))
        ids = np.unique(np.concatenate([ids for ids, _ in seen]))
        pairs = np.unique(np.concatenate([pairs_of(lists, np.searchsorted(ids, own)) for own, lists in seen]))
        nothing = ItemLists.empty(len(ids))
        return Dataset(ids, data.item_ids, ItemLists.from_pairs(pairs >> 32, pairs, len(ids)), nothing, nothing)


def pairs_of(lists: ItemLists, numbers: np.ndarray) -> np.ndarray:
    """As `lists.pairs()`, with other numbers for the users."""
    return (numbers[lists.owners()].astype(np.int64) << 32) | lists.items
