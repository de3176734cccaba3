"""The ranks of a run's validations so far. From them `forget` has the metrics without a user, and so the best round."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedjax_rec.evaluation.metrics import Ranks
from fedjax_rec.storage import Arrays

_STORED = "validations/"  # before a round and a field's name in a checkpoint
_FIELDS = {"users": np.int32, "items": np.int32, "sampled": np.int32, "full": np.int32, "predictions": np.float32}
_MOST_RANKS = 2**21


@dataclass
class Validations:
    by_round: dict[int, Arrays] = field(default_factory=dict)

    def add(self, round: int, ranks: Ranks) -> None:
        """With more than a checkpoint should carry, it keeps none."""
        if (len(self.by_round) + 1) * len(ranks.users) > _MOST_RANKS:
            self.by_round.clear()
            return
        arrays = {name: getattr(ranks, name) for name in _FIELDS}
        self.by_round[round] = {name: x.astype(_FIELDS[name]) for name, x in arrays.items() if x is not None}

    def ranks(self, round: int) -> Ranks | None:
        if not (arrays := self.by_round.get(round)):
            return None
        return Ranks(**arrays | {name: arrays[name].astype(float) for name in ("sampled", "full")})

    def stored(self) -> Arrays:
        return {f"{_STORED}{round}/{name}": x for round, own in self.by_round.items() for name, x in own.items()}

    @classmethod
    def restored(cls, arrays: Arrays) -> Self:
        found = cls()
        for name, x in arrays.items():
            if name.startswith(_STORED):
                _, round, own = name.split("/")
                found.by_round.setdefault(int(round), {})[own] = x
        return found
