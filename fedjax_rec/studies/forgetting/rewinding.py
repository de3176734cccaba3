"""A checkpoint from before some users' first turn, as the run without them would have written it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Simulator
from fedjax_rec.evaluation.evaluation_set import evaluated_users
from fedjax_rec.runs.starting.earlier import class_members
from fedjax_rec.runs.training.journal import Checkpoint, good_checkpoints
from fedjax_rec.runs.training.loop import start_of
from fedjax_rec.runs.training.validations import Validations
from fedjax_rec.storage import Arrays, to_arrays


def can_rewind(config: Config) -> bool:
    """Whether a checkpoint holds enough to take a user out of all that the run has measured."""
    needs_lists = config.extra_metrics or config["eval.items"] == "new"
    return not (needs_lists or config.probes or config["eval.patience"] or config.values.get("eval.table") == "local")


@dataclass(frozen=True)
class Rewinding:
    """`sim` is that of the new run, with the keys `config` on the data `after`."""

    before: Dataset
    bounds: Sequence[int]  # of the old run's size classes
    after: Dataset
    config: Config
    sim: Simulator

    def checkpoints(self, folder: Path, untouched: int) -> Iterator[tuple[Arrays, dict[str, Any]]]:
        """The arrays and the facts of each of the folder's checkpoints that the new run can go on from."""
        for old in good_checkpoints(folder) if untouched else ():
            if old.rounds <= untouched and not old.facts["diverged"] and (new := self._rewritten(old)):
                yield new

    def _rewritten(self, old: Checkpoint) -> tuple[Arrays, dict[str, Any]] | None:
        """None if the checkpoint lacks a validation's ranks, or the state of the round that is now the best."""
        stored = Validations.restored(old.arrays)
        validations = Validations()
        rows = [dict(row) for row in old.facts["history"]]
        scores = {}
        for row in (row for row in rows if f"val_{self.config.selection}" in row):
            ranks = stored.ranks(row["round"])
            if ranks is None or not np.isin(self._evaluated, ranks.users).all():
                return None
            ranks = ranks.entries(np.isin(ranks.users, self._evaluated))
            validations.add(row["round"], ranks)
            scores[row["round"]] = ranks.means(self.config["eval.k"])
            row |= {f"val_{name}": x for name, x in scores[row["round"]].items()}

        best = old.facts["best_round"]
        if scores and not self.config.gives_last_round:
            best = max(scores, key=lambda round: self.config.merit(scores[round]))
        if best not in (old.rounds, old.facts["best_round"]):
            return None
        states = {"last": old.rounds} | ({} if best in (None, old.rounds) else {"best": best})
        arrays = {
            f"{kind}/{name}": x for kind, at in states.items() for name, x in self._state(old.of_round(at)).items()
        }
        facts = old.facts | {"history": rows, "best_round": best, "validation": scores.get(best, {}), "stopped": False}
        return arrays | validations.stored(), facts

    @cached_property
    def _evaluated(self) -> np.ndarray:
        return evaluated_users(self.after, "validation", self.config["eval.users"])

    @cached_property
    def _first_state(self) -> Arrays:
        return to_arrays(self.sim, start_of(self.sim, self.config, self.sim.hyper))

    def _state(self, old: Arrays) -> Arrays:
        """The size classes may end elsewhere now. A forgotten user's place is as it was before the first round."""
        state = {name: x for name, x in old.items() if not name.startswith("clients/")}
        sources = class_members(self.before, self.bounds)
        targets = class_members(self.after, self.sim.bounds)
        for name, blank in self._first_state.items():
            if name.startswith("clients/") and blank.size:
                _, number, leaf = name.split("/", 2)
                state[name] = np.array(blank)
                for i, members in enumerate(sources):
                    self._copy(state[name], targets[int(number)], old.get(f"clients/{i}/{leaf}"), members)
        return state

    def _copy(self, target: np.ndarray, users: np.ndarray, source: Any, members: np.ndarray) -> None:
        places = pd.Index(members).get_indexer(users)
        slots = np.flatnonzero((places >= 0) & ~self.after.forgotten[users])
        if len(slots):
            # Rows for a history have as much padding as their size class needs.
            common = np.s_[:, *map(slice, np.minimum(target.shape[1:], source.shape[1:]))]
            target[common][slots] = source.view(target.dtype)[common][places[slots]]
