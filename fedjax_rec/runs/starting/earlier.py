"""The run that `init` names, from a result or a folder. A folder is read without the code that made it."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedjax_rec.config import Start
from fedjax_rec.data import Dataset
from fedjax_rec.errors import InputError
from fedjax_rec.storage import Arrays, to_arrays
from fedjax_rec.storage.migrations import epsilon_checked

from ..results.result import Result
from ..resume import Begun
from ..training.journal import holding

LABEL = "parameters "  # how the value of the key `init` begins, in a stored configuration


@dataclass(frozen=True)
class Earlier:
    """`arrays` are those of its best state, under a checkpoint's names."""

    keys: dict[str, Any]
    round: int
    data: Dataset
    bounds: list[int]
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
                bounds=source.sim.bounds,
                arrays=to_arrays(source.sim, source.state),
                privacy=source.privacy if source.epsilon_checked else {"epsilon_total": None},
                start=source.resolved.start,
            )
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"init is a result or the folder of a run, not a {type(source).__name__}.")
        if str(source).startswith(LABEL):
            raise InputError(f"This configuration started from the {source}. Pass that run again, as init= or --init.")
        return cls._stored(Begun.read(Path(source)))

    @classmethod
    def _stored(cls, begun: Begun) -> Self:
        summary = begun.summary()
        best = summary.get("best_round")
        if not (checkpoint := best and holding(begun.path, best)):
            raise InputError(f"init needs a run that has finished with a best round, and {begun.path} holds none.")
        return cls(
            keys=dict(begun.identity.keys),
            round=summary["best_round"],
            data=begun.data(),
            bounds=begun.record["size_classes"],
            arrays=checkpoint.of_round(summary["best_round"]),
            privacy=summary["privacy"] if epsilon_checked(summary) else {"epsilon_total": None},
            start=begun.start(),
        )

    @cached_property
    def label(self) -> str:
        """It tells these parameters from any others, wherever their run is kept."""
        digest = hashlib.sha256(self.data.fingerprint.encode())
        for name in sorted(self.arrays):
            if name.startswith("shared/") or name.split("/")[2:3] == ["private"]:
                digest.update(np.ascontiguousarray(self.arrays[name]).tobytes())
        return f"{LABEL}{digest.hexdigest()[:16]} of {self.keys['method']}, round {self.round}"

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The users of each size class, in the order of its arrays."""
        return class_members(self.data, self.bounds)


def class_members(data: Dataset, bounds: Sequence[int]) -> list[np.ndarray]:
    classes = np.searchsorted(bounds, data.train.sizes)
    return [np.flatnonzero(classes == i) for i in range(len(bounds))]
