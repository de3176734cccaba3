"""What a sweep gives back: a DataFrame of runs that can summarise itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError, nearest
from fedjax_rec.reports.report import Figure
from fedjax_rec.reports.statistics import mean_and_margin, paired_test, with_margin
from fedjax_rec.reports.tables import to_latex, to_markdown
from fedjax_rec.storage.environment import devices_in_words
from fedjax_rec.studies.sweep.grid import describe
from fedjax_rec.studies.sweep.store import Plan, Record, RunId

Setting = Mapping[str, Any] | int


class SweepTable(pd.DataFrame):
    """One row a run. A slice of it is a plain DataFrame.

    A setting is named by its row in `summary()`, or by enough of its grid values to tell it from the others.
    Statistics leave out diverged runs, and say how many there were.
    """

    _metadata = ["_plan", "_records"]
    _plan: Plan
    _records: dict[RunId, Record]

    @classmethod
    def _of(cls, plan: Plan, records: Mapping[RunId, Record]) -> SweepTable:
        runs = [run for run in plan.runs() if run in records]
        table = cls([_row(plan, run, records[run].summary) for run in runs])
        table._plan, table._records = plan, {run: records[run] for run in runs}
        return table

    def summary(self) -> pd.DataFrame:
        """A row for each setting: means over seeds, with `_ci`, the half-width of their 95% intervals.

        `best` marks the highest mean validation score among the settings that share data, protocol and
        metric, and never diverged.
        """
        rows, contests = {}, {}
        for setting in self._settings():
            runs, config = self._runs(setting), self._plan.settings[setting]
            finished = [r.summary for r in runs.values() if r.summary["status"] == "ok"]
            first = next(iter(runs.values())).summary
            row = self._plan.point(setting) | {"seeds": len(finished), "diverged": len(runs) - len(finished)}
            row["validation"] = mean_and_margin([_selection(config, run) for run in finished])[0]
            for metric, popularity in first["baselines"]["popularity"].items():
                row[metric], row[f"{metric}_ci"] = mean_and_margin([run["test"][metric] for run in finished])
                row[f"popularity_{metric}"] = popularity
            rows[setting] = row | {"epsilon_per_round": first["privacy"]["epsilon_per_round"]}
            contests[setting] = f"{self._evaluation_set(setting)} {config['protocol']} {config['eval.select']}"
        summary = pd.DataFrame.from_dict(rows, orient="index").rename_axis("setting")
        sound = summary[summary["diverged"] == 0]
        winners = sound["validation"].groupby(sound.index.map(contests)).idxmax()
        return summary.assign(best=summary.index.isin(winners))

    def best(self) -> dict[str, Any]:
        """The grid values of the setting that validated best."""
        summary = self.summary()
        winners = summary.index[summary["best"]]
        if len(winners) == 0:
            raise InputError("Every setting diverged with some seed, so none is best.")
        if len(winners) > 1:
            raise InputError("The settings differ in data, protocol or metric: summary() marks the best for each.")
        return self._plan.point(winners[0])

    def compare(self, a: Setting, b: Setting, metric: str | None = None) -> pd.DataFrame:
        """Paired t-tests of a - b on a test metric: over seeds, and over users after averaging the seeds.

        The test over users needs both settings to be evaluated on the same users.
        """
        pair, metric = [self._find(setting) for setting in (a, b)], self._metric(metric)
        first, second = (self._runs(setting, metric) for setting in pair)
        seeds = [seed for seed in first if seed in second]
        tests = {
            "seeds": paired_test([first[s].summary["test"][metric] - second[s].summary["test"][metric] for s in seeds])
        }
        if seeds and self._evaluation_set(pair[0]) == self._evaluation_set(pair[1]):
            tests["users"] = paired_test(self._by_user(pair[0], seeds, metric) - self._by_user(pair[1], seeds, metric))
        return pd.DataFrame.from_dict(tests, orient="index").rename_axis("over")

    def by_activity(self, metric: str | None = None, groups: int = 4) -> pd.DataFrame:
        """A test metric for `groups` about equal groups of users, by the length of their training history."""
        metric, rows = self._metric(metric), []
        for setting in self._settings():
            if runs := self._runs(setting, metric):
                activity = next(iter(runs.values())).activity
                scores = np.array([self._by_user(setting, [seed], metric) for seed in runs])
                group = np.searchsorted(np.quantile(activity, np.arange(1, groups) / groups), activity)
                for members in (group == g for g in np.unique(group)):
                    mean, margin = mean_and_margin(scores[:, members].mean(axis=1))
                    sizes = {"shortest": activity[members].min(), "longest": activity[members].max()}
                    rows.append(
                        self._plan.point(setting)
                        | sizes
                        | {"users": members.sum(), metric: mean, f"{metric}_ci": margin}
                    )
        return pd.DataFrame(rows)

    def report(self, form: str = "markdown") -> str:
        """The summary and its notes as `markdown` or `latex`."""
        writers = {"markdown": to_markdown, "latex": to_latex}
        if form not in writers:
            raise InputError(f"Unknown form {form!r}. {nearest(form, writers)}")
        return writers[form](*self._as_text())

    def plot_lines(self, x: str | None = None, metric: str | None = None) -> Figure:
        """A test metric against one grid key, with a line for each combination of the others."""
        from fedjax_rec.studies.sweep.plots import lines

        return lines(self.summary(), self._plan, x, self._metric(metric))

    def plot_heatmap(self, x: str | None = None, y: str | None = None, metric: str | None = None) -> Figure:
        """A test metric over two grid keys. Any other keys take the values that validated best in each cell."""
        from fedjax_rec.studies.sweep.plots import heatmap

        return heatmap(self.summary(), self._plan, x, y, self._metric(metric))

    def _as_text(self) -> tuple[pd.DataFrame, list[str]]:
        summary = self.summary()
        text = summary[[*self._plan.keys, "seeds"]].astype(str)
        if summary["diverged"].any():
            text["diverged"] = summary["diverged"]
        metrics = [name for name in summary if f"{name}_ci" in summary]
        for metric in metrics:
            text[metric] = list(map(with_margin, summary[metric], summary[f"{metric}_ci"]))
        text[f"popularity {metrics[0]}"] = summary[f"popularity_{metrics[0]}"].map("{:.4f}".format)
        text["best"] = np.where(summary["best"], "yes", "")
        notes = ["Test metrics: means over seeds, ± a 95% interval if there are two or more. Best is on validation."]
        said = (note for record in self._records.values() for note in record.summary["notes"])
        notes += [note for note in dict.fromkeys(said) if not note.startswith("Diverged")]
        return text, [*notes, self._where()]

    def _where(self) -> str:
        used = dict.fromkeys(devices_in_words(record.summary["environment"]) for record in self._records.values())
        return f"Run on {', and on '.join(used)}."

    def _settings(self) -> list[int]:
        return list(dict.fromkeys(setting for setting, _ in self._records))

    def _runs(self, setting: int, metric: str | None = None) -> dict[int, Record]:
        """A setting's runs by seed; with `metric`, only those that have it and did not diverge."""
        runs = {seed: self._records[setting, seed] for seed in self._plan.seeds if (setting, seed) in self._records}
        return {
            seed: r
            for seed, r in runs.items()
            if metric is None or (r.summary["status"] == "ok" and metric in r.summary["test"])
        }

    def _evaluation_set(self, setting: int) -> tuple[str, int, int]:
        config, run = self._plan.settings[setting], next(iter(self._runs(setting).values()))
        return run.summary["data"]["fingerprint"], config["eval.users"], config["eval.k"]

    def _by_user(self, setting: int, seeds: list[int], metric: str) -> np.ndarray:
        k = self._plan.settings[setting]["eval.k"]
        return np.mean([self._records[setting, seed].ranks.per_user(k)[metric] for seed in seeds], axis=0)

    def _metric(self, metric: str | None) -> str:
        names = list(dict.fromkeys(name for record in self._records.values() for name in record.summary["test"]))
        if metric is not None and metric not in names:
            raise InputError(f"Unknown metric {metric!r}. {nearest(metric, names)}")
        return metric or names[0]

    def _find(self, wanted: Setting) -> int:
        if isinstance(wanted, Mapping):
            found = [s for s in self._settings() if wanted.items() <= self._plan.point(s).items()]
        else:
            found = [s for s in self._settings() if s == wanted]
        if len(found) != 1:
            name = describe(wanted) if isinstance(wanted, Mapping) else f"setting {wanted}"
            raise InputError(f"{name} matches {len(found)} settings of the grid {self._plan.grid()}, not one.")
        return found[0]


def _selection(config: Mapping[str, Any], summary: Mapping[str, Any]) -> float:
    return summary["validation"].get(f"{config['eval.select']}@{config['eval.k']}", np.nan)


def _row(plan: Plan, run: RunId, summary: Mapping[str, Any]) -> dict[str, Any]:
    config = plan.settings[run[0]]
    row = plan.point(run[0]) | {"seed": run[1], "status": summary["status"]}
    row |= {name: np.nan if value is None else value for name, value in summary["test"].items()}
    row |= {"validation": _selection(config, summary), "best_round": summary["best_round"]}
    row |= {key: summary["privacy"][key] for key in ("epsilon_per_round", "epsilon_total")}
    row |= summary.get(plan.inspection, {})
    row |= {f"bytes_{name}": count for name, count in summary.get("bytes", {}).items()}
    evaluated = min(config["eval.users"] or np.inf, summary["data"]["users"])
    row |= {"protocol": summary["protocol"], "evaluated_users": evaluated, "round_s": summary["timing"]["round_s"]}
    return row | {"device": summary["environment"]["device"]}
