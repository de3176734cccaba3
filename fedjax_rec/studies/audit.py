"""`fr.privacy.audit`: a sweep in which each run's uploads are attacked."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from fedjax_rec.config.resolver import Config, ConfigSource
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.data.hashing import mix
from fedjax_rec.engine import observed_uploads as wiretap
from fedjax_rec.engine.interface.method import Params
from fedjax_rec.engine.state import State
from fedjax_rec.errors import InputError
from fedjax_rec.privacy.accounting import mechanism_of
from fedjax_rec.privacy.attack import attack, upload_features
from fedjax_rec.reports.tables import to_csv
from fedjax_rec.runs.prepare import DataSource, MethodSource, gather_layers
from fedjax_rec.runs.result import PROTOCOLS, Result
from fedjax_rec.storage import folder
from fedjax_rec.studies.sweep.grid import expand
from fedjax_rec.studies.sweep.sweep import Inspection, locked, run_sweep
from fedjax_rec.studies.sweep.table import SweepTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CLIENTS, _FEWEST_CLIENTS, _MOST_PAIRS = 1000, 20, 5_000_000
_SAMPLE = 3
_SHOWN = ("auc", "auc_popularity", "auc_both", "tpr", "tpr_popularity", "tpr_both")


@dataclass(frozen=True, repr=False, eq=False)
class AuditReport:
    """`table` has a row a run; `runs` is the sweep itself."""

    runs: SweepTable

    @cached_property
    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(self.runs).rename(columns={"epsilon_per_round": "epsilon"})
        table = table.drop(columns=["round_s", "device", *table.filter(like="bytes_")])
        return table.astype({"epsilon": float, "epsilon_total": float})

    def plot(self) -> Figure:
        """Accuracy and leakage against ε."""
        from fedjax_rec.studies.audit_plot import accuracy_and_leakage  # matplotlib is slow to import

        return accuracy_and_leakage(self.table, self.runs)

    def _as_text(self) -> tuple[pd.DataFrame, list[str]]:
        table, plan = self.table, self.runs._plan
        text = table[[*plan.keys, "seed"]].astype(str)
        text["epsilon"] = table["epsilon"].map(lambda x: "none" if np.isnan(x) else f"{x:,.5g}")
        for name in (self.runs._metric(None), *_SHOWN):
            text[name] = table[name].map(lambda x: "none" if np.isnan(x) else f"{x:.3f}")
        notes = [
            "epsilon is for one round. auc: how well one upload shows a client's history; 0.5 is chance. tpr: the "
            "share of the history found at 1% false positives. _popularity: from item counts alone. _both: together.",
            "This is one attack on one upload: a server that combines rounds can learn more.",
            *dict.fromkeys(PROTOCOLS[setting["protocol"]] for setting in plan.settings),
        ]
        if not all(mechanism_of(setting).local for setting in plan.settings):
            notes.append("Under central-gaussian the server sees no upload, so the attack reads the noisy sum.")
        return text, [*notes, self.runs._where()]

    def __repr__(self) -> str:
        text, notes = self._as_text()
        return "\n".join([text.to_string(index=False), *notes])

    def _repr_html_(self) -> str:
        text, notes = self._as_text()
        return f"{text.to_html(index=False)}<p>{'<br>'.join(map(html.escape, notes))}</p>"


def audit(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    grid: Mapping[str, Any] | None = None,
    seeds: int | Iterable[int] = 1,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    together: int = 0,
    progress: bool | None = None,
    **keys: Any,
) -> AuditReport:
    """Train as `fr.sweep` does, and infer clients' histories from what the server would see.

    `out` also gets audit.csv and audit.png.
    """
    layers = gather_layers(method, data, config, keys)
    for setting in expand(layers, grid or {})[1]:
        _check(setting)
    with locked(out):
        runs = run_sweep(layers, data, grid, seeds, out, resume, together, progress, Inspection("audit", _attack))
        report = AuditReport(runs)
        if out is not None and jax.process_index() == 0:
            with folder.writing(Path(out)):
                folder.write_whole(Path(out, "audit.csv"), to_csv(report.table))
                report.plot().savefig(Path(out, "audit.png"))
    return report


def _check(config: Config) -> None:
    method = config.method(config.settings())
    if not (method.federated and any(d.shared and d.rows for d in method.parameters().values())):
        raise InputError(f"The audit does not apply to {method.name}: its clients upload no item table to a server.")


def _attack(result: Result) -> dict[str, Any]:
    """Attack the first round and the one after the best, and keep whichever shows more."""
    data, sim = result.data, result.sim
    users = _victims(data)
    matrix = data.train.matrix(data.items)
    history, counts = matrix[users].toarray(), np.bincount(data.train.items, minlength=data.items)
    tables = [name for name, d in sim.configured(sim.hyper).parameters().items() if d.shared and d.rows]

    def clues(upload: Params) -> np.ndarray:
        return upload_features(np.hstack([np.reshape(upload[name], (data.items, -1)) for name in tables]))

    def on(state: State) -> dict[str, Any]:
        if mechanism_of(result.config).local:
            seen = {user: clues(upload) for user, upload in wiretap.uploads(sim, state, users)}
        else:
            seen = dict.fromkeys(users, clues(wiretap.noisy_sum(sim, state)))
        found = attack(np.stack([seen[user] for user in users]), history, counts)
        return found | {"audited_round": int(state.round) + 1, "audited_clients": len(users)}

    states = sim.init(jax.random.key(result.config["seed"])), result.state
    return max((on(state) for state in states if state is not None), key=lambda found: found["auc"])


def _victims(data: Dataset) -> np.ndarray:
    """A fixed sample of the clients, in random order."""
    users = np.flatnonzero(data.train.sizes < data.items)
    if len(users) < 2:
        raise InputError("The audit needs at least two clients: it learns on some and attacks the others.")
    count = np.clip(_MOST_PAIRS // data.items, _FEWEST_CLIENTS, _MOST_CLIENTS)
    return users[np.argsort(mix(data.seed, _SAMPLE, users))[:count]]
