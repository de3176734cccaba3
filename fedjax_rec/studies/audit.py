"""`fr.privacy.audit`: a sweep in which each run's uploads are attacked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from fedjax_rec.config import ConfigSource
from fedjax_rec.data import Dataset, mix
from fedjax_rec.engine import Params, Plan, State, bytes_of, observed_uploads
from fedjax_rec.errors import InputError
from fedjax_rec.noise.accounting import epsilon_text, mechanism_of
from fedjax_rec.reports import Figure, Report, TableAndNotes, to_csv
from fedjax_rec.runs.planning import DataSource, MethodSource, gather_layers
from fedjax_rec.runs.results.result import PROTOCOLS, Result
from fedjax_rec.storage import Folder, Output

from .inference import attack, upload_features
from .sweep.grid import Design
from .sweep.sweep import Inspection, run_sweep
from .sweep.table import SweepTable

_MOST_CLIENTS = 1000
_FEWEST_CLIENTS = 20
_MOST_PAIRS = 5_000_000
_BYTES_A_PAIR = 100  # of a client and an item: its clues, in their several arrangements
_SAMPLE = 3
_SHOWN = ("auc", "auc_popularity", "auc_both", "tpr", "tpr_popularity", "tpr_both")


@dataclass(frozen=True, repr=False, eq=False)
class AuditReport(Report):
    """`table` has a row a run; `runs` is the sweep itself."""

    runs: SweepTable

    @cached_property
    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(self.runs).rename(columns={"epsilon_per_round": "epsilon"})
        table = table.drop(columns=["round_s", "device", "setting_id", *table.filter(like="bytes_")])
        return table.astype({"epsilon": float, "epsilon_total": float} | dict.fromkeys(_SHOWN, float))

    def plot(self) -> Figure:
        """Accuracy and leakage against ε."""
        from .audit_plot import accuracy_and_leakage

        return accuracy_and_leakage(self.table, self.runs.sweep)

    def as_text(self) -> TableAndNotes:
        table = self.table
        outline = self.runs.sweep.outline
        text = table[[*outline.columns, "seed"]].astype(str)
        text["epsilon"] = table["epsilon"].map(epsilon_text)
        for name in (self.runs.sweep.metric(None), *_SHOWN):
            text[name] = table[name].map(lambda x: "none" if np.isnan(x) else f"{x:.3f}")
        notes = [
            "epsilon is for one round. auc: how well one upload shows a client's history; 0.5 is chance. tpr: the "
            "share of the history found at 1% false positives. _popularity: from item counts alone. _both: together.",
            "This is one attack on one upload: a server that combines rounds can learn more.",
            *dict.fromkeys(PROTOCOLS[setting["protocol"]] for setting in outline.settings),
        ]
        if (table["status"] != "ok").any():
            notes.append("A run that diverged is not attacked: none says nothing of its privacy.")
        if not all(mechanism_of(setting).local for setting in outline.settings):
            notes.append("Under central-gaussian the server sees no upload, so the attack reads the noisy sum.")
        return text, [*notes, self.runs.sweep.where()]


def audit(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    grid: Mapping[str, Any] | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    seeds: int | Iterable[int] = 1,
    out: Folder | None = None,
    resume: bool = False,
    together: int = 0,
    progress: bool | None = None,
    **keys: Any,
) -> AuditReport:
    """Train as `fr.sweep` does, and infer clients' histories from what the server would see.

    `out` also gets audit.csv and audit.png.

    Args:
        method: as in `fr.run`.
        data: as in `fr.run`.
        config: as in `fr.run`.
        grid: as in `fr.sweep`.
        settings: as in `fr.sweep`.
        seeds: as in `fr.sweep`.
        out: as in `fr.sweep`.
        resume: as in `fr.sweep`.
        together: as in `fr.sweep`.
        progress: as in `fr.sweep`.
        **keys: keys that override `config`.

    Returns:
        A report with `table`, a row a run, and `plot()`.

    Examples:
        >>> fr.privacy.audit("fedmf", data, rounds=5).table["auc"]
    """
    design = Design(gather_layers(method, data, config, keys), grid, settings)
    with Output.locked(out, resume) as output:
        inspection = Inspection("audit", _attack, _attack_bytes)
        report = AuditReport(run_sweep(output, design, data, seeds, resume, together, progress, inspection))
        output.write("audit.csv", to_csv(report.table))
        output.plot("audit.png", report.plot)
    return report


def _attack(result: Result) -> dict[str, Any]:
    """Attack the first round and the one after the best, and keep whichever shows more."""
    if result.status != "ok":  # its uploads are not numbers, and an attack that fails on them shows no safety
        return dict.fromkeys((*_SHOWN, "audited_round", "audited_clients"))
    data = result.data
    sim = result.sim
    users = _victims(data)
    matrix = data.train.matrix(data.items)
    history = matrix[users].toarray()
    counts = np.bincount(data.train.items, minlength=data.items)
    tables = sim.plan.storage.sent_tables

    def clues(upload: Params) -> np.ndarray:
        rows = np.hstack([np.reshape(upload[name], (data.items, -1)) for name in tables])
        return upload_features(rows, [upload[name] for name in tables if np.ndim(upload[name]) == 1])

    def on(state: State) -> dict[str, Any]:
        if mechanism_of(result.config).local:
            seen = {user: clues(upload) for user, upload in observed_uploads.uploads(sim, state, users)}
        else:
            seen = dict.fromkeys(users, clues(observed_uploads.aggregate(sim, state)))
        found = attack(np.stack([seen[user] for user in users]), history, counts)
        return found | {"audited_round": int(state.round) + 1, "audited_clients": len(users)}

    states = sim.init(jax.random.key(result.config["seed"])), result.state
    return max((on(state) for state in states if state is not None), key=lambda found: found["auc"])


def _attack_bytes(plan: Plan) -> float:
    """The memory that the attack takes. It is asked before any run, so it refuses a method that it cannot attack."""
    if not (plan.method.federated and plan.storage.sent_tables):
        raise InputError(
            f"The audit does not apply to {plan.method.name}: its clients upload no item table to a server."
        )
    uploads = 4 * observed_uploads.AT_ONCE * bytes_of(plan.storage.shared, plan.items)
    return uploads + _BYTES_A_PAIR * max(_MOST_PAIRS, _FEWEST_CLIENTS * plan.items)


def _victims(data: Dataset) -> np.ndarray:
    """A fixed sample of the clients, in random order."""
    users = np.flatnonzero(data.train.sizes < data.items)
    if len(users) < 2:
        raise InputError("The audit needs at least two clients: it learns on some and attacks the others.")
    count = np.clip(_MOST_PAIRS // data.items, _FEWEST_CLIENTS, _MOST_CLIENTS)
    return users[np.argsort(mix(data.seed, _SAMPLE, users))[:count]]
