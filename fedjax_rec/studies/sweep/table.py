"""What a sweep gives back: a DataFrame of runs that can summarise itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config.config import selection
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.evaluation.activity import activity_groups
from fedjax_rec.reports.report import Figure
from fedjax_rec.reports.statistics import epsilon_text, mean_and_margin, paired_test, with_margin
from fedjax_rec.reports.tables import to_latex, to_markdown
from fedjax_rec.storage.environment import devices_in_words
from fedjax_rec.studies.sweep.grid import describe
from fedjax_rec.studies.sweep.labels import labels
from fedjax_rec.studies.sweep.store import Plan, Record, RunId

Setting = Mapping[str, Any] | int | str
_OF_ONE_RUN = ("Diverged", "Stopped early", "Validation chose")
_OF_ONE_RUN_ALONE = "An ε covers one run. Runs that share a seed share their noise, so together they have none."


class SweepTable(pd.DataFrame):
    """One row a run. Select rows, or join tables with `pd.concat`: the result summarises the runs that it has.

    A setting is named by its row in `summary()`, by its name, or by enough of its grid values to tell it from the
    others. Statistics leave out diverged runs, and say how many there were.

    Examples:
        >>> table.summary(), table.compare({"client.lr": 1.0}, {"client.lr": 3.0}), table.plot_lines()
    """

    _metadata = ["_plan", "_stored"]
    _plan: Plan
    _stored: dict[RunId, Record]

    @classmethod
    def _of(cls, plan: Plan, records: Mapping[RunId, Record]) -> SweepTable:
        runs = sorted(records, key=lambda run: (run[0], plan.seeds.index(run[1])))
        table = cls([_row(plan, run, records[run]) for run in runs])
        table._plan, table._stored = plan, {run: records[run] for run in runs}
        return table

    @property
    def _constructor(self) -> type[SweepTable]:
        return SweepTable

    def __finalize__(self, other: Any, method: str | None = None, **options: Any) -> SweepTable:
        super().__finalize__(other, method, **options)
        sources = getattr(other, "objs", []) if method == "concat" else [other.left] if method == "merge" else []
        if tables := [x for x in sources if isinstance(x, SweepTable) and "_plan" in vars(x)]:
            self._plan, self._stored = tables[0]._plan, dict(tables[0]._stored)
            for table in tables[1:]:
                known = {word: i for i, word in enumerate(self._plan.ids)}
                self._plan, places = self._plan.joined(table._plan, list(map(known.get, table._plan.ids)))
                self._stored |= {(places[setting], seed): x for (setting, seed), x in table._stored.items()}
        return self

    @property
    def _records(self) -> dict[RunId, Record]:
        """Those of the rows that are left."""
        if "_plan" not in vars(self) or not {"setting_id", "seed"} <= set(self.columns) or self.empty:
            raise InputError("To summarise runs, a table must keep some rows, and the columns setting_id and seed.")
        left = set(zip(self["setting_id"].tolist(), self["seed"].tolist(), strict=True))
        return {run: x for run, x in self._stored.items() if (self._plan.ids[run[0]], run[1]) in left}

    def summary(self) -> pd.DataFrame:
        """A row for each setting: means over seeds, with `_ci`, the half-width of their 95% intervals.

        `best` marks the highest mean validation score among the settings that share data, protocol and
        metric, and never diverged.
        """
        rows = {}
        for setting in self._settings():
            runs, config = self._runs(setting), self._plan.settings[setting]
            finished = [r.summary for r in runs.values() if r.summary["status"] == "ok"]
            first = next(iter(runs.values())).summary
            row = self._plan.point(setting) | {"seeds": len(finished), "diverged": len(runs) - len(finished)}
            row["validation"] = mean_and_margin([_selection(config, run) for run in finished])[0]
            for metric, popularity in first["baselines"]["popularity"].items():
                row[metric], row[f"{metric}_ci"] = mean_and_margin([run["test"][metric] for run in finished])
                row[f"popularity_{metric}"] = popularity
            for key in ("epsilon_per_round", "epsilon_total"):
                row[key] = max(
                    (x for r in runs.values() if (x := r.summary["privacy"][key]) is not None), default=np.nan
                )
            rows[setting] = row
        summary = pd.DataFrame.from_dict(rows, orient="index").rename_axis("setting")
        sound = summary[summary["diverged"] == 0]
        winners = sound["validation"].groupby(sound.index.map(self._contest)).idxmax()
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
            ours, theirs = (self._by_user(setting, seeds, metric) for setting in pair)
            if ours is not None and theirs is not None:
                tests["users"] = paired_test((ours - theirs).mean(axis=0))
        return pd.DataFrame.from_dict(tests, orient="index").rename_axis("over")

    def by_activity(
        self, metric: str | None = None, groups: int = 4, bounds: Sequence[float] | None = None
    ) -> pd.DataFrame:
        """A test metric by the length of the training history, in about equal `groups` or up to each of `bounds`."""
        metric, rows = self._metric(metric), []
        for setting in self._settings():
            if runs := self._runs(setting, metric):
                if (scores := self._by_user(setting, list(runs), metric)) is None:
                    raise InputError(f"{metric} has no value for each user.")
                for members, row in activity_groups(next(iter(runs.values())).activity, groups, bounds):
                    mean, margin = mean_and_margin(scores[:, members].mean(axis=1))
                    rows.append(self._plan.point(setting) | row | {metric: mean, f"{metric}_ci": margin})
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

        summary = self.summary()
        return heatmap(summary.assign(contest=summary.index.map(self._contest)), self._plan, x, y, self._metric(metric))

    def plot_curves(self, against: str = "rounds", metric: str | None = None) -> Figure:
        """Each setting's validation metric against `rounds`, `seconds` or `bytes`, with a panel for each data set."""
        from fedjax_rec.studies.sweep.plots import curves

        metric, panels = self._metric(metric), {}  # type: ignore[var-annotated]
        for setting, (data, label) in labels(self._plan, self._settings()).items():
            if runs := self._runs(setting, metric):
                panels.setdefault(data, {})[label] = [record.curve for record in runs.values()]
        if not panels:
            raise InputError("Every run diverged, so there is no curve.")
        return curves(panels, against, metric, self._plan.protocol())

    def _as_text(self) -> tuple[pd.DataFrame, list[str]]:
        summary = self.summary()
        text = summary[[*self._plan.columns, "seeds"]].astype(str)
        if summary["diverged"].any():
            text["diverged"] = summary["diverged"]
        text["validation"] = [with_margin(x, np.nan) for x in summary["validation"]]
        metrics = [name for name in summary if f"{name}_ci" in summary]
        for metric in metrics:
            text[metric] = list(map(with_margin, summary[metric], summary[f"{metric}_ci"]))
        text[f"popularity {metrics[0]}"] = summary[f"popularity_{metrics[0]}"].map("{:.4f}".format)
        if summary["epsilon_total"].notna().any():
            text["ε a round"], text["ε in all"] = (
                summary[x].map(epsilon_text) for x in ("epsilon_per_round", "epsilon_total")
            )
        text["best"] = np.where(summary["best"], "yes", "")
        selections = " or ".join(dict.fromkeys(selection(self._plan.settings[i]) for i in self._settings()))
        apart = len(set(map(self._contest, summary.index))) > 1
        notes = [
            "Test metrics: means over seeds, ± a 95% interval if there are two or more. "
            f"Best is by validation {selections}"
            + (", among the settings that share the data, the protocol and that metric." if apart else ".")
        ]
        return text, [*notes, *self._notes(), self._where()]

    def _notes(self) -> list[str]:
        """What holds for the runs, each said once. The ε of each is a column."""
        notes = []
        for summary in (record.summary for record in self._records.values()):
            privacy = summary["privacy"]
            notes += [x for x in summary["notes"] if x != privacy["statement"] and not x.startswith(_OF_ONE_RUN)]
            if privacy["epsilon_total"] is not None:
                delta = f" at δ = {privacy['delta']:g}" if privacy["delta"] else ""
                notes.append(
                    f"Under {privacy['mechanism']}, ε is the largest over seeds{delta}. {privacy['neighbouring']}"
                )
                notes.append(_OF_ONE_RUN_ALONE)
                notes += ["An ε above 10 in all is no real guarantee."] if privacy["epsilon_total"] > 10 else []
            elif privacy["statement"].startswith("No privacy"):
                notes.append("A run with no ε has no privacy guarantee.")
        return list(dict.fromkeys(notes))

    def _where(self) -> str:
        used = dict.fromkeys(devices_in_words(record.summary["environment"]) for record in self._records.values())
        return f"Run on {', and on '.join(used)}."

    def _settings(self) -> list[int]:
        return list(dict.fromkeys(setting for setting, _ in self._records))

    def _runs(self, setting: int, metric: str | None = None) -> dict[int, Record]:
        """A setting's runs by seed; with `metric`, only those that have it and did not diverge."""
        runs = {seed: record for (own, seed), record in self._records.items() if own == setting}
        sound = {
            seed
            for seed, r in runs.items()
            if r.summary["status"] == "ok" and r.summary["test"].get(metric) is not None
        }
        return {seed: r for seed, r in runs.items() if metric is None or seed in sound}

    def _evaluation_set(self, setting: int) -> tuple[str, int]:
        run = next(iter(self._runs(setting).values()))
        return run.summary["data"]["fingerprint"], self._plan.settings[setting]["eval.users"]

    def _contest(self, setting: int) -> str:
        """Settings may be compared by their validation scores only if this is the same."""
        config = self._plan.settings[setting]
        return f"{self._evaluation_set(setting)} {config['protocol']} {selection(config)}"

    def _by_user(self, setting: int, seeds: list[int], metric: str) -> np.ndarray | None:
        """`[seeds, users]`, if the stored ranks give the metric for each user."""
        k = self._plan.settings[setting]["eval.k"]
        found = [self._stored[setting, seed].ranks.per_user(k).get(metric) for seed in seeds]
        return None if found[0] is None else np.array(found)

    def _metric(self, metric: str | None) -> str:
        names = list(dict.fromkeys(name for record in self._records.values() for name in record.summary["test"]))
        if metric is not None and metric not in names:
            raise InputError(f"Unknown metric {metric!r}. {nearest(metric, names)}")
        return metric or names[0]

    def _find(self, wanted: Setting) -> int:
        wanted = {"name": wanted} if isinstance(wanted, str) else wanted
        if isinstance(wanted, Mapping):
            found = [s for s in self._settings() if wanted.items() <= self._plan.point(s).items()]
        else:
            found = [s for s in self._settings() if s == wanted]
        if len(found) != 1:
            name = describe(wanted) if isinstance(wanted, Mapping) else f"setting {wanted}"
            raise InputError(f"{name} matches {len(found)} settings of the grid {self._plan.grid()}, not one.")
        return found[0]


def _selection(config: Mapping[str, Any], summary: Mapping[str, Any]) -> float:
    return summary["validation"].get(selection(config), np.nan)


def _row(plan: Plan, run: RunId, record: Record) -> dict[str, Any]:
    config, summary = plan.settings[run[0]], record.summary
    row = plan.point(run[0]) | {"seed": run[1], "status": summary["status"]}
    row |= {name: np.nan if value is None else value for name, value in summary["test"].items()}
    row |= {"validation": _selection(config, summary), "best_round": summary["best_round"]}
    row |= {key: summary["privacy"][key] for key in ("epsilon_per_round", "epsilon_total")}
    row |= summary.get(plan.inspection, {})
    row |= {f"bytes_{name}": count for name, count in summary.get("bytes", {}).items()}
    evaluated = summary.get("evaluated_users", len(record.activity))
    row |= {"protocol": summary["protocol"], "evaluated_users": evaluated, "round_s": summary["timing"]["round_s"]}
    return row | {"device": summary["environment"]["device"], "setting_id": plan.ids[run[0]]}
