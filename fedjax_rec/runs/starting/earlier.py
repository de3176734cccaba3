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
from fedjax_rec.data import Dataset
from fedjax_rec.errors import InputError
from fedjax_rec.storage import Arrays, to_arrays
from fedjax_rec.storage.migrations import epsilon_checked

from ..results.result import Result
from ..resume import Begun
from ..training.journal import holding

LABEL = "parameters "  # how the value of the key `init` begins, in a stored configuration
_PRIVATE = re.compile(r"clients/(\d+/)?private/(?!copy: )")


@dataclass(frozen=True)
class Earlier:
    """`arrays` are those of its best state, under a checkpoint's names."""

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
            arrays=checkpoint.of_round(summary["best_round"]),
            privacy=summary["privacy"] if epsilon_checked(summary) else {"epsilon_total": None},
            start=begun.start(),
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
