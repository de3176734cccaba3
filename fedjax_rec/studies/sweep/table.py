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
from fedjax_rec.runs.results.by_group import group_table
from fedjax_rec.storage import Output

from .runs import Incomparable, Names, Setting, Sweep, floor_column, floor_of, labels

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
        sweep = sweep.ordered()
        table = cls(map(sweep.row, sweep.records))
        table.whole = sweep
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
        pair = [sweep.find(setting) for setting in (a, b)]
        metric = sweep.metric(metric)
        first, second = (sweep.runs(setting, metric) for setting in pair)
        seeds = [seed for seed in first if seed in second]
        tests = {
            "seeds": paired_test([first[s].summary["test"][metric] - second[s].summary["test"][metric] for s in seeds])
        }
        if seeds and sweep.evaluation_set(pair[0]) == sweep.evaluation_set(pair[1]):
            ours, theirs = (sweep.by_user(setting, seeds, metric) for setting in pair)
            if ours is not None and theirs is not None:
                tests["users"] = paired_test((ours - theirs).mean(axis=0))
        return pd.DataFrame.from_dict(tests, orient="index").rename_axis("over")

    def by_activity(
        self, metric: str | None = None, groups: int = 4, bounds: Sequence[float] | None = None
    ) -> pd.DataFrame:
        """A test metric by the length of the training history, in about equal `groups` or up to each of `bounds`."""
        sweep = self.sweep
        metric = sweep.metric(metric)
        rows = []
        for setting in sweep.settings():
            if runs := sweep.runs(setting, metric):
                k = sweep.outline.settings[setting]["eval.k"]
                for members, row in activity_groups(next(iter(runs.values())).activity, groups, bounds):
                    means = [run.ranks.of_groups([members], k, metric)[0].mean() for run in runs.values()]
                    mean, margin = mean_and_margin(means)
                    rows.append(sweep.outline.point(setting) | row | {metric: mean, f"{metric}_ci": margin})
        return pd.DataFrame(rows)

    def by_group(
        self, column: str, metric: str | None = None, groups: int = 4, bounds: Sequence[float] | None = None
    ) -> pd.DataFrame:
        """As `Result.by_group`, for each setting. A user's value is their mean over the seeds."""
        sweep = self.sweep
        metric = sweep.metric(metric)
        rows = []
        for setting in sweep.settings():
            if runs := list(sweep.runs(setting, metric).values()):
                found = feature_groups(runs[0].traits, column, groups, bounds)
                table = group_table(
                    [run.ranks for run in runs], sweep.outline.settings[setting]["eval.k"], metric, found
                )
                rows += [sweep.outline.point(setting) | row for row in table.to_dict("records")]
        return pd.DataFrame(rows)

    def report(self, form: str = "markdown") -> str:
        """The summary and its notes as `markdown` or `latex`."""
        writers = {"markdown": to_markdown, "latex": to_latex}
        if form not in writers:
            raise InputError(f"Unknown form {form!r}. {nearest(form, writers)}")
        return writers[form](*self.as_text())

    def plot_lines(self, x: str | None = None, metric: str | None = None) -> Figure:
        """A test metric against one grid key, with a line for each combination of the others."""
        from .plots import lines

        sweep = self.sweep
        return lines(sweep.summary(), sweep.outline, x, sweep.metric(metric))

    def plot_heatmap(self, x: str | None = None, y: str | None = None, metric: str | None = None) -> Figure:
        """A test metric over two grid keys. Any other keys take the values that validated best in each cell."""
        from .plots import heatmap

        sweep = self.sweep
        summary = sweep.summary()
        summary = summary.assign(contest=summary.index.map(sweep.contest), merit=sweep.merits(summary))
        return heatmap(summary, sweep.outline, x, y, sweep.metric(metric))

    def plot_curves(self, against: str = "rounds", metric: str | None = None, names: Names | None = None) -> Figure:
        """Each setting's validation metric against `rounds`, `seconds` or `bytes`, with a panel for each data set.

        `names` gives data sets other titles, as in `fr.report`.
        """
        from .plots import Curves, curves

        sweep = self.sweep
        metric = sweep.metric(metric)
        if not any(sweep.runs(setting, metric) for setting in sweep.settings()):
            raise InputError("Every run diverged, so there is no curve.")
        by_data: dict[str, Curves] = {}
        for setting, (data, label) in labels(sweep.outline, sweep.settings(), names).items():
            summary = next(iter(sweep.runs(setting).values())).summary
            panel = by_data.setdefault(data, Curves({}, floor_of(summary, metric)))
            if metric in summary["test"]:
                panel.by_label[label] = [record.curve for record in sweep.runs(setting, metric).values()]
        return curves(by_data, against, metric, sweep.outline.protocol())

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
        text["validation"] = [with_margin(x, np.nan) for x in summary["validation"]]
        metrics = [name for name in summary if f"{name}_ci" in summary]
        for metric in metrics:
            text[metric] = list(map(with_margin, summary[metric], summary[f"{metric}_ci"]))
        text[f"{baseline_of(metrics[0])} {metrics[0]}"] = summary[floor_column(metrics[0])].map("{:.4f}".format)
        if summary["epsilon_total"].notna().any():
            text["ε a round"], text["ε in all"] = (
                summary[x].map(epsilon_text) for x in ("epsilon_per_round", "epsilon_total")
            )
        text["best"] = np.where(summary["best"], "yes", "")
        selections = " or ".join(dict.fromkeys(selection(sweep.outline.settings[i]) for i in sweep.settings()))
        apart = len(set(map(sweep.contest, summary.index))) > 1
        notes = [
            "Test metrics: means over seeds, ± a 95% interval if there are two or more. "
            f"Best is by validation {selections}"
            + (", among the settings that share the data, the protocol and that metric." if apart else ".")
        ]
        return text, [*notes, *sweep.notes(), sweep.where()]


def save_results(table: SweepTable, output: Output) -> None:
    output.write("results.csv", to_csv(table))


def save_reports(table: SweepTable, output: Output) -> None:
    sweep = table.sweep
    summary = sweep.summary()
    few = len(summary) <= _ALL_PAIRS_UP_TO
    settings = sweep.outline.settings
    arena = {i: (sweep.evaluation_set(i), settings[i]["protocol"], settings[i]["eval.context"]) for i in summary.index}
    pairs = [(a, b) for a, b in itertools.combinations(summary.index, 2) if arena[a] == arena[b]]
    pairs = [pair for pair in pairs if few or summary["best"][list(pair)].any()]
    texts = {
        "summary.csv": to_csv(summary.reset_index()),
        "summary.md": table.report("markdown"),
        "summary.tex": table.report("latex"),
        "activity.csv": to_csv(table.by_activity()),
    }
    if pairs:
        tests = pd.concat({pair: table.compare(*pair) for pair in pairs}, names=["setting_a", "setting_b"])
        texts["comparisons.csv"] = to_csv(tests.reset_index())
    save_results(table, output)
    output.remove("comparisons.csv", "heatmap.png")  # a grown sweep may no longer have them
    for name, text in texts.items():
        output.write(name, text)
    if sweep.outline.columns:
        output.plot("lines.png", table.plot_lines)
    if len(sweep.outline.keys) >= 2:
        with suppress(Incomparable):
            output.plot("heatmap.png", table.plot_heatmap)
