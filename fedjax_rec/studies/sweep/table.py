"""What a sweep gives back: a DataFrame of runs that summarises itself, and saves its tables and plots."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config import selection
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.evaluation.groups import activity_groups, feature_groups
from fedjax_rec.evaluation.metrics import baseline_of
from fedjax_rec.noise.accounting import epsilon_text
from fedjax_rec.reports import (
    Figure,
    TableAndNotes,
    mean_and_margin,
    paired_test,
    to_csv,
    to_latex,
    to_markdown,
    with_margin,
)
from fedjax_rec.reports.tables import as_html
from fedjax_rec.storage import Output

from .runs import EPSILONS, Incomparable, Names, Setting, Sweep, floor_column

_ALL_PAIRS_UP_TO = 20


class SweepTable(pd.DataFrame):
    """One row a run. Select rows, or join tables with `pd.concat`: the result summarises the runs that it has.

    A setting is named by its row in `summary()`, by its name, or by enough of its grid values to tell it from the
    others. Statistics leave out diverged runs, and say how many there were.

    Examples:
        >>> table.summary(), table.compare({"client.lr": 1.0}, {"client.lr": 3.0}), table.plot_lines()
    """

    _metadata = ["whole"]  # pandas passes it on to a selection of the rows
    whole: Sweep

    @classmethod
    def of(cls, sweep: Sweep) -> SweepTable:
        # The rows are in the order of the settings, and then of the seeds.
        runs = sorted(sweep.records, key=lambda run: (run[0], sweep.outline.seeds.index(run[1])))
        table = cls(itertools.starmap(sweep.row, runs))
        table.whole = Sweep(sweep.outline, {run: sweep.records[run] for run in runs})
        return table

    @property
    def _constructor(self) -> type[SweepTable]:
        return SweepTable

    def __finalize__(self, other: Any, method: str | None = None, **options: Any) -> SweepTable:
        super().__finalize__(other, method, **options)
        sources = getattr(other, "objs", []) if method == "concat" else [other.left] if method == "merge" else []
        if sweeps := [x.whole for x in sources if "whole" in vars(x)]:
            self.whole = reduce(Sweep.joined, sweeps)
        return self

    @property
    def sweep(self) -> Sweep:
        if "whole" not in vars(self) or not {"setting_id", "seed"} <= set(self.columns) or self.empty:
            raise InputError("To summarise runs, a table must keep some rows, and the columns setting_id and seed.")
        left = set(zip(self["setting_id"].tolist(), self["seed"].tolist(), strict=True))
        outline = self.whole.outline
        return Sweep(
            outline, {run: x for run, x in self.whole.records.items() if (outline.ids[run[0]], run[1]) in left}
        )

    def summary(self) -> pd.DataFrame:
        """A row for each setting: means over seeds, with `_ci`, the half-width of their 95% intervals.

        `best` marks the best mean validation score among the settings that share data, protocol and
        metric, and never diverged.
        """
        return self.sweep.summary()

    def best(self) -> dict[str, Any]:
        """The grid values of the setting that validated best."""
        summary = self.summary()
        winners = summary.index[summary["best"]]
        if len(winners) == 0:
            raise InputError("Every setting diverged with some seed, so none is best.")
        if len(winners) > 1:
            raise InputError("The settings differ in data, protocol or metric: summary() marks the best for each.")
        return self.sweep.outline.point(winners[0])

    def compare(self, a: Setting, b: Setting, metric: str | None = None) -> pd.DataFrame:
        """Paired t-tests of a - b on a test metric: over seeds, and over users after averaging the seeds.

        The test over users needs both settings to be evaluated on the same users.
        """
        sweep = self.sweep
        first, second = sweep.find(a), sweep.find(b)
        metric = sweep.metric(metric)
        by_seed = (first.by_seed(metric) - second.by_seed(metric)).dropna()
        tests = {"seeds": paired_test(by_seed)}
        if len(by_seed) and first.evaluation_set == second.evaluation_set:
            by_user = first.by_user(metric) - second.by_user(metric)
            if len(by_user):
                tests["users"] = paired_test(by_user[by_seed.index].mean(axis=1))
        return pd.DataFrame.from_dict(tests, orient="index").rename_axis("over")

    def histories(self) -> pd.DataFrame:
        """A row for each round of each run: its setting, its seed, and the columns of `Result.history`."""
        sweep = self.sweep
        frames = [
            pd.DataFrame(
                setting.point | {"setting_id": sweep.outline.ids[setting.place], "seed": seed} | dict(run.history)
            )
            for setting in sweep.settings
            for seed, run in setting.runs.items()
        ]
        return pd.concat(frames, ignore_index=True)

    def by_activity(
        self, metric: str | None = None, groups: int = 4, bounds: Sequence[float] | None = None
    ) -> pd.DataFrame:
        """A test metric by the length of the training history, in about equal `groups` or up to each of `bounds`."""
        sweep = self.sweep
        metric = sweep.metric(metric)
        rows = []
        for setting in sweep.settings:
            if setting.sound(metric):
                for members, group in activity_groups(setting.first.activity, groups, bounds):
                    mean, margin = mean_and_margin(setting.by_user(metric, members).mean())
                    rows.append(setting.point | group | {metric: mean, f"{metric}_ci": margin})
        return pd.DataFrame(rows)

    def by_group(
        self, column: str, metric: str | None = None, groups: int = 4, bounds: Sequence[float] | None = None
    ) -> pd.DataFrame:
        """As `Result.by_group`, for each setting. A user's value is their mean over the seeds."""
        sweep = self.sweep
        metric = sweep.metric(metric)
        rows = []
        for setting in sweep.settings:
            if runs := list(setting.sound(metric).values()):
                table = setting.by_group(metric, feature_groups(runs[0].traits, column, groups, bounds))
                rows += [setting.point | row for row in table.to_dict("records")]
        return pd.DataFrame(rows)

    def report(self, form: str = "markdown") -> str:
        """The summary and its notes as `markdown` or `latex`."""
        writers = {"markdown": to_markdown, "latex": to_latex}
        if form not in writers:
            raise InputError(f"Unknown form {form!r}. {nearest(form, writers)}")
        return writers[form](*self.as_text())

    def plot_lines(self, x: str | None = None, metric: str | None = None) -> Figure:
        """A test metric against one grid key, with a line for each combination of the others.

        `metric` is by default the one that chose the rounds. It may be any column of numbers, also one that you added.
        """
        from .plots import lines

        return lines(self.sweep, self, x, metric)

    def plot_heatmap(self, x: str | None = None, y: str | None = None, metric: str | None = None) -> Figure:
        """A test metric over two grid keys. Any other keys take the values that validated best in each cell."""
        from .plots import heatmap

        return heatmap(self.sweep, x, y, metric)

    def plot_curves(self, against: str = "rounds", metric: str | None = None, names: Names | None = None) -> Figure:
        """Each setting's validation metric against `rounds`, `seconds` or `bytes`, with a panel for each data set.

        `names` gives data sets other titles, as in `fr.report`.
        """
        from .plots import curves

        return curves(self.sweep, against, metric, names)

    def _repr_html_(self) -> str | None:
        """A whole sweep shows its summary and its notes. A part of one shows its rows, as any DataFrame does."""
        whole = vars(self).get("whole")
        if whole is None or not self.equals(SweepTable.of(whole)):
            return super()._repr_html_()
        return as_html(f"A sweep of {len(self):,} runs. Its rows are the runs; this is their summary.", *self.as_text())

    def as_text(self) -> TableAndNotes:
        sweep = self.sweep
        summary = sweep.summary()
        text = summary[[*sweep.outline.columns, "seeds"]].astype(str)
        if summary["diverged"].any():
            text["diverged"] = summary["diverged"]
        text["validation"] = summary["validation"].map(with_margin)
        metrics = [name for name in summary if f"{name}_ci" in summary]
        for metric in metrics:
            text[metric] = list(map(with_margin, summary[metric], summary[f"{metric}_ci"]))
        text[f"{baseline_of(metrics[0])} {metrics[0]}"] = summary[floor_column(metrics[0])].map("{:.4f}".format)
        if summary["epsilon_total"].notna().any():
            text[["ε a round", "ε in all"]] = summary[list(EPSILONS)].map(epsilon_text)
        text["best"] = np.where(summary["best"], "yes", "")
        selections = " or ".join(dict.fromkeys(selection(setting.keys) for setting in sweep.settings))
        apart = len({setting.contest for setting in sweep.settings}) > 1
        notes = [
            "Test metrics: means over seeds, ± a 95% interval if there are two or more. "
            f"Best is by validation {selections}"
            + (", among the settings that share the data, the protocol and that metric." if apart else ".")
        ]
        return text, [*notes, *sweep.notes(), sweep.where()]


def save_results(table: SweepTable, output: Output) -> None:
    output.write("results.csv", to_csv(table))


def save_reports(table: SweepTable, output: Output) -> None:
    """Write a finished sweep's tables and plots. In a large sweep only the best settings are tested against others."""
    sweep = table.sweep
    summary = sweep.summary()
    arena = {x.place: (x.evaluation_set, x.keys["protocol"], x.keys["eval.context"]) for x in sweep.settings}
    best = summary["best"]
    tests = {
        (a, b): table.compare(a, b)
        for a, b in itertools.combinations(arena, 2)
        if arena[a] == arena[b] and (len(arena) <= _ALL_PAIRS_UP_TO or best[a] or best[b])
    }
    save_results(table, output)
    output.remove("comparisons.csv", "heatmap.png")  # a grown sweep may no longer have them
    output.write("summary.csv", to_csv(summary.reset_index()))
    output.write("summary.md", table.report("markdown"))
    output.write("summary.tex", table.report("latex"))
    output.write("activity.csv", to_csv(table.by_activity()))
    if tests:
        output.write("comparisons.csv", to_csv(pd.concat(tests, names=["setting_a", "setting_b"]).reset_index()))
    if sweep.outline.columns:
        output.plot("lines.png", table.plot_lines)
    if len(sweep.outline.keys) >= 2:
        with suppress(Incomparable):
            output.plot("heatmap.png", table.plot_heatmap)
