"""What a run gives back."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config.keys import KEYS
from fedjax_rec.data.candidates import CANDIDATES
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.engine.state import State
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.metrics import Ranks
from fedjax_rec.reports.report import Figure, Report
from fedjax_rec.runs.clipping import describe_clipping
from fedjax_rec.runs.traffic import Traffic, describe_traffic
from fedjax_rec.storage.environment import devices_in_words
from fedjax_rec.storage.folder import SUMMARY_FORMAT

PROTOCOLS = {
    "strict": "Protocol strict: training never saw the held-out items.",
    "published": "Protocol published: it LEAKS the held-out items into training, as negatives avoid them. "
    "Use it only to reproduce published tables.",
}


@dataclass(frozen=True, repr=False, eq=False)
class Result(Report):
    """A finished run. `test`, `validation`, `ranks` and `state` belong to the round that validated best."""

    config: dict[str, Any]
    data: Dataset
    history: pd.DataFrame
    best_round: int | None
    validation: dict[str, float]
    chosen: dict[str, float]  # the value of each key that was "auto"
    privacy: dict[str, Any]
    bytes: Traffic
    timing: dict[str, float]
    environment: dict[str, Any]
    sim: Simulator
    state: State | None
    status: str  # "ok" or "diverged"
    _ranks: Ranks | None
    _popularity: Ranks

    @cached_property
    def baselines(self) -> dict[str, dict[str, float]]:
        return {"popularity": self._popularity.means(self.config["eval.k"])}

    @cached_property
    def test(self) -> dict[str, float]:
        """The test metrics; NaN if the run diverged before it had a best round."""
        return self._ranks.means(self.config["eval.k"]) if self._ranks else self._no_metrics()

    @cached_property
    def standard_error(self) -> dict[str, float]:
        """The standard error of each test metric over users."""
        return self._ranks.standard_errors(self.config["eval.k"]) if self._ranks else self._no_metrics()

    def _no_metrics(self) -> dict[str, float]:
        return dict.fromkeys(self.baselines["popularity"], math.nan)

    @property
    def _test_ranks(self) -> Ranks:
        return self._ranks or Ranks(*np.zeros((4, 0), int))

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """A row for each test item, with the length of its user's training history and its two ranks, from 1."""
        ranks = self._test_ranks
        ids = {"user": self.data.user_ids[ranks.users], "item": self.data.item_ids[ranks.items]}
        numbers = {"history": self.data.train.sizes[ranks.users], "rank": ranks.sampled, "full_rank": ranks.full}
        return pd.DataFrame(ids | {name: column.astype(np.int32) for name, column in numbers.items()})

    def recommend(self, user: str | int, k: int = 10) -> pd.DataFrame:
        """The `k` best-scored items that the user has never touched, with their scores."""
        if self.state is None:
            raise InputError("This run diverged before its first validation, so it has nothing to recommend.")
        if k < 1:
            raise InputError(f"k must be at least 1, not {k}.")
        number = int(np.searchsorted(self.data.user_ids, str(user)))
        if number == self.data.users or self.data.user_ids[number] != str(user):
            raise InputError(f"No user {str(user)!r} in the data, or they have fewer than data.min_interactions items.")
        scores = np.asarray(self.sim.scores(self.state, number))[0]
        new = np.setdiff1d(np.arange(self.data.items), self.data.touched[number])
        best = new[np.argsort(-scores[new], kind="stable")[:k]]
        return pd.DataFrame({"item": self.data.item_ids[best], "score": scores[best]})

    def plot(self) -> Figure:
        """The learning curve: validation metrics and training loss by round."""
        from fedjax_rec.runs.plots import learning_curve

        return learning_curve(self)

    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`."""

        def or_null(metrics: dict[str, float]) -> dict[str, float | None]:
            return {name: None if math.isnan(value) else value for name, value in metrics.items()}

        return {
            "format": SUMMARY_FORMAT,
            "status": self.status,
            "method": self.config["method"],
            "protocol": self.config["protocol"],
            "best_round": self.best_round,
            "data": self.data.summary(),
            "test": or_null(self.test),
            "standard_error": or_null(self.standard_error),
            "validation": self.validation,
            "chosen": self.chosen,
            "baselines": self.baselines,
            "privacy": self.privacy,
            "bytes": self.bytes,
            "timing": self.timing,
            "environment": self.environment,
            "notes": self.notes(),
        }

    def title(self) -> str:
        name, data = self.config["method"], self.data
        end = f"test at round {self.best_round} of {self.config['rounds']}" if self._ranks else "no test"
        end = end if self.status == "ok" else f"diverged; {end}"
        return f"{name} on {data.users:,} users and {data.items:,} items: {end}"

    def table(self) -> pd.DataFrame:
        """The test metrics beside popularity's, as text."""
        ours = [f"{self.test[m]:.4f} ± {self.standard_error[m]:.4f}" if self._ranks else "none" for m in self.test]
        popularity = [f"{value:.4f}" for value in self.baselines["popularity"].values()]
        columns = {self.config["method"]: ours}
        columns.setdefault("popularity", popularity)
        return pd.DataFrame(columns, index=list(self.test))

    def notes(self) -> list[str]:
        """What a reader must know to use the numbers."""
        notes = [PROTOCOLS[self.config["protocol"]], self.privacy["statement"]]
        if self.status != "ok":
            notes.insert(0, self._divergence())
        notes += [f"Validation chose {key}={value:g}." for key, value in self.chosen.items()]
        evaluated = np.unique(self._popularity.users)
        if len(evaluated) < np.count_nonzero(self.data.test.sizes):
            notes.append(f"Evaluated on a fixed sample of {len(evaluated):,} of the {self.data.users:,} users.")
        if "test" in self.data.candidates:
            notes.append("The sampled metrics use the candidates in the data's own files.")
        elif short := (self.data.items - self.data.touched.sizes[evaluated] < CANDIDATES).sum():
            notes.append(f"{short:,} users have fewer than {CANDIDATES} untouched items, and so fewer candidates.")
        return notes

    def details(self) -> list[str]:
        """The uploads' norms, the traffic and the times, in words."""
        clipping = self.privacy.get("clipping")
        times = "Compiled in {compile_s:.1f} s; {round_s:.3f} s a round".format(**self.timing)
        details = [describe_traffic(self.bytes), f"{times} on {devices_in_words(self.environment)}."]
        return [describe_clipping(clipping), *details] if clipping else details

    def _heading(self) -> str:
        return self.title()

    def _as_text(self) -> tuple[pd.DataFrame, list[str]]:
        key = "± is the standard error over users. full_ ranks the whole catalogue; the others, 99 sampled items."
        return self.table().reset_index(names="metric"), [key, *self.notes(), *self.details()]

    def _divergence(self) -> str:
        """It names the learning rates that are above the preset's, or else all of them."""
        preset = self.sim.method.presets[self.config["preset"]]
        rates = [
            key for key, x in self.config.items() if key.endswith((".lr", "lr_scale")) and isinstance(x, float) and x
        ]
        raised = [key for key in rates if self.config[key] > preset.get(key, KEYS[key].default if key in KEYS else 0)]
        advice = " or ".join(f"{key} (now {self.config[key]:g})" for key in raised or rates)
        note = f"Diverged in round {len(self.history)}: a loss or a score is not finite. Lower {advice or 'the steps'}."
        return f"{note} The metrics and the weights are those of round {self.best_round}." if self._ranks else note
