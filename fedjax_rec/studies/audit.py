"""`fr.privacy.audit`: a sweep in which each run's uploads are attacked."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config import ConfigSource, value_of
from fedjax_rec.evaluation.metrics import baseline_of
from fedjax_rec.noise.accounting import NOISE_KEYS, epsilon_text
from fedjax_rec.noise.mechanisms import MECHANISMS, Laplace
from fedjax_rec.reports import Figure, Report, TableAndNotes, to_csv, with_margin
from fedjax_rec.runs.planning import DataSource, MethodSource, gather_layers
from fedjax_rec.runs.results.result import PROTOCOLS
from fedjax_rec.storage import Folder, Output

from .auditing import COLUMNS, attack_bytes, attack_run
from .inference import FEATURE_MEASURES
from .sweep.grid import Design
from .sweep.runs import floor_column
from .sweep.sweep import run_sweep
from .sweep.table import SweepTable
from .sweep.training import Inspection
from .workers.pools import opened_pool

_SHOWN = ("auc", "auc_popularity", "auc_both", "tpr", "precision", "precision_rounds", *FEATURE_MEASURES)


@dataclass(frozen=True, repr=False, eq=False)
class AuditReport(Report):
    """`table` has a row a run; `runs` is the sweep itself."""

    runs: SweepTable

    @cached_property
    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(self.runs).rename(columns={"epsilon_per_round": "epsilon"})
        table = table.drop(columns=["round_s", "device", "setting_id", *table.filter(like="bytes_")])
        numbers = ("epsilon", "epsilon_total", "epsilon_lower", *COLUMNS, *FEATURE_MEASURES)
        return table.astype({name: float for name in numbers if name in table})

    def plot(self) -> Figure:
        """Accuracy and leakage against ε."""
        from fedjax_rec.reports.figures import BASELINE, in_words, legend_above, panels, plain, series, setting_in_words

        table = self.table
        sweep = self.runs.sweep
        outline = sweep.outline
        metric = sweep.chosen_metric()
        figure, axes = panels(3, "Accuracy, and what one upload shows of a client's history", outline.protocol())
        # Runs with no guarantee stand to the right of the others, by their noise.
        rank = -table.get("privacy.noise", pd.Series(0, table.index))
        epsilons = table["epsilon"].fillna(np.inf).map(lambda x: float(f"{x:.3g}"))
        points = list(zip(epsilons, rank.where(np.isinf(epsilons), 0), strict=True))
        ticks = sorted(set(points))
        table = table.assign(place=list(map(ticks.index, points)))
        others = [key for key in outline.columns if key not in NOISE_KEYS]
        groups = table.groupby(others, sort=False) if others else [((), table)]
        for i, (fixed, rows) in enumerate(groups):
            name = plain(setting_in_words(dict(zip(others, fixed, strict=True))) or outline.settings[0]["method"])
            means = rows.groupby("place").mean(numeric_only=True)
            style = series(i)
            hidden = "_" if i else ""
            axes[0].plot(means[metric], label=name, **style)
            for axis, kind in zip(axes[1:], ("auc", "tpr"), strict=True):
                axis.plot(means[kind], label=f"{hidden}the upload alone", **style | {"linestyle": "-"})
                if f"{kind}_rounds" in means:
                    axis.plot(means[f"{kind}_rounds"], label=f"{hidden}several rounds", **style | {"linestyle": "-."})
                axis.plot(means[f"{kind}_both"], label=f"{hidden}with popularity", **style | {"linestyle": ":"})
                axis.plot(means[f"{kind}_popularity"], marker="_", label=f"{hidden}popularity alone", **BASELINE)
        for i, floor in enumerate(sweep.summary()[floor_column(metric)].unique()):
            axes[0].axhline(floor, label=None if i else baseline_of(metric), **BASELINE)
        names = [f"{e:,g}" if e < np.inf else f"none\nnoise {-noise:g}" if noise else "none" for e, noise in ticks]
        labels = f"test {in_words(metric)}", "AUC (0.5 is chance)", "history found at 1% false positives"
        for axis, label, limits in zip(axes, labels, ((0, None), (0.45, 1.02), (0, 1.02)), strict=True):
            axis.set_xticks(range(len(ticks)), names)
            axis.set(xlabel="ε a round", ylabel=label, ylim=limits)
        for axis in axes[:2]:
            legend_above(axis)
        return figure

    def as_text(self) -> TableAndNotes:
        table = self.table
        sweep = self.runs.sweep
        outline = sweep.outline
        text = table[[*outline.columns, "seed"]].astype(str)
        epsilons = ["epsilon", "epsilon_total", "epsilon_lower"] if "epsilon_lower" in table else ["epsilon"]
        text[epsilons] = table[epsilons].map(epsilon_text)
        for name in (sweep.chosen_metric(), *table.columns.intersection(_SHOWN)):
            text[name] = table[name].apply(with_margin, form=".3f")
        rounds = " or ".join(dict.fromkeys(str(value_of("audit.rounds", keys)) for keys in outline.settings))
        notes = [
            "epsilon is for one round. auc: how well one upload shows a client's history; 0.5 is chance. tpr: the "
            "share of the history found at 1% false positives. precision: the share that is right of as many guesses "
            "as the history has items.",
            f"_rounds: from the uploads of {rounds} rounds in a row. _popularity: from item counts alone. _both: from "
            "those and one upload. These are simple attacks, and a server may learn more.",
            *dict.fromkeys(PROTOCOLS[setting["protocol"]] for setting in outline.settings),
        ]
        if "epsilon_lower" in table:
            notes.append("epsilon_lower: what an attack on a worst-case user shows epsilon_total to be at least.")
            if (table["epsilon_lower"] > table["epsilon_total"]).any():
                notes.insert(0, "WRONG ε: epsilon_lower is above epsilon_total, so a mechanism claims too much.")
        if "feature_auc" in table:
            notes.append("feature_: a guess at audit.feature from one upload. With no upload, its AUC is 0.5.")
        if (table["status"] == "diverged").any():
            notes.append("A run that diverged is not attacked: none says nothing of its privacy.")
        if "epsilon_lower" in table or any(_is_central(setting) for setting in outline.settings):
            notes.append("Under central noise the server sees no upload, so the attack reads the noisy sum.")
        return text, [*notes, sweep.where()]


def _is_central(keys: Mapping[str, Any]) -> bool:
    return not MECHANISMS.get(value_of("privacy.mechanism", keys), Laplace).local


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
    workers: int = 0,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: bool | None = None,
    **keys: Any,
) -> AuditReport:
    """Train as `fr.sweep` does, and infer clients' histories from what the server would see.

    With the key `audit.feature`, it also guesses that feature of the users. `out` also gets audit.csv and audit.png.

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
        workers: as in `fr.sweep`.
        executor: as in `fr.sweep`.
        scheduler: as in `fr.sweep`.
        progress: as in `fr.sweep`.
        **keys: keys that override `config`.

    Returns:
        A report with `table`, a row a run, and `plot()`.

    Examples:
        >>> fr.privacy.audit("fedmf", data, rounds=5).table["auc"]
    """
    design = Design(gather_layers(method, data, config, keys), grid, settings)
    with Output.locked(out, resume) as output, opened_pool(workers, executor, scheduler) as pool:
        inspection = Inspection("audit", attack_run, attack_bytes)
        report = AuditReport(run_sweep(output, design, data, seeds, resume, together, progress, inspection, pool))
        output.write("audit.csv", to_csv(report.table))
        output.plot("audit.png", report.plot)
    return report
