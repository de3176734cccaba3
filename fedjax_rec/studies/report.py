"""`fr.report`: one table for a paper, from any runs, sweeps and tunings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError, nearest
from fedjax_rec.evaluation.ranking import LOWER_IS_BETTER
from fedjax_rec.key import Key, as_list
from fedjax_rec.reports.paper import Cell, as_csv, as_latex, as_markdown, header_of, plain_table
from fedjax_rec.reports.report import Figure, Report
from fedjax_rec.reports.statistics import epsilon_text, holm, mean_and_margin, paired_test, with_margin
from fedjax_rec.storage.folder import Folder
from fedjax_rec.studies.sweep.labels import labels
from fedjax_rec.studies.sweep.sweep import load_sweep
from fedjax_rec.studies.sweep.table import SweepTable

_LEVEL = 0.05
_SPREADS = {"ci": "the half-width of a 95% interval over seeds", "sd": "the standard deviation over seeds", "none": ""}
_FORMATS = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}


@dataclass(frozen=True, repr=False, eq=False)
class PaperTable(Report):
    """What `fr.report` returns. `cells` has a row for each method and a column for each (data set, metric)."""

    cells: pd.DataFrame
    notes: list[str]
    runs: SweepTable  # those that the table shows

    def text(self, format: str = "markdown") -> str:
        """The table as `markdown`, `csv` or `latex`. The LaTeX needs the packages booktabs and graphicx."""
        if format not in _FORMATS:
            raise InputError(f"Unknown format {format!r}. {nearest(format, _FORMATS)}")
        return _FORMATS[format](self.cells, self.notes)

    def plot(self, against: str = "rounds", metric: str | None = None) -> Figure:
        """The validation curves of its rows, against `rounds`, `seconds` or `bytes`."""
        return self.runs.plot_curves(against, metric)

    def _as_text(self) -> tuple[pd.DataFrame, list[str]]:
        return plain_table(self.cells), self.notes


def report(
    *sources: Folder | SweepTable,
    metrics: str | Sequence[str] | None = None,
    digits: int = 4,
    best: bool = False,
    spread: str = "ci",
) -> PaperTable:
    """One table of methods by data sets. In each column the best is bold, and the second underlined.

    Args:
        *sources: the folders of runs, sweeps and tunings, or sweeps' tables.
        metrics: the test metrics to show. By default HR and NDCG, sampled and full.
        digits: after the point.
        best: give each name or method one row: on each data set, the point of its grid that validated best.
        spread: what ± means: `ci`, `sd` or `none`.

    Returns:
        A report with `text(form)`, for `markdown`, `csv` or `latex`, and `plot(against)`.

    Examples:
        >>> fr.report(table, metrics=["hr@10", "ndcg@10"], digits=3).text("latex")
    """
    if not sources:
        raise InputError("Name at least one folder of a run, a sweep or a tuning.")
    digits, spread = Key(4, most=12).check("digits", digits), Key("", choices=tuple(_SPREADS)).check("spread", spread)
    table = pd.concat([x if isinstance(x, SweepTable) else load_sweep(x) for x in sources], ignore_index=True)
    _check_splits(table)
    table = _best_of_each(table) if best else table
    names = as_list(
        metrics.split(",")
        if isinstance(metrics, str)
        else metrics or list(next(iter(table._records.values())).summary["test"])[:4]
    )
    columns: dict[str, dict[str, int]] = {}
    for setting, (data, label) in labels(table._plan, table._settings()).items():
        while label in columns.setdefault(data, {}):  # the same keys, and other code
            label += "'"
        columns[data][label] = setting
    cells, tested, epsilons = {}, set(), table.summary()["epsilon_total"]
    for data, rows in columns.items():
        for metric in map(table._metric, names):
            cells[data, header_of(metric)], over = _column(table, rows, metric, digits, spread)
            tested |= over
        if epsilons[list(rows.values())].notna().any():
            cells[data, "ε"] = {label: Cell(epsilon_text(epsilons[i]), epsilons[i]) for label, i in rows.items()}
    order = list(dict.fromkeys(label for rows in columns.values() for label in rows))
    frame = pd.DataFrame(
        {key: [column.get(label, Cell("")) for label in order] for key, column in cells.items()}, order
    )
    return PaperTable(frame, [*_explained(table, spread, tested, best), *table._notes()], table)


def _check_splits(table: SweepTable) -> None:
    seen: dict[str, tuple[Any, str]] = {}
    for setting, (data, label) in labels(table._plan, table._settings()).items():
        (split, users), first = seen.setdefault(data, (now := table._evaluation_set(setting), label))
        if now != (split, users):
            cause = (
                f"the split {split}, but {label} has {now[0]}"
                if split != now[0]
                else f"eval.users={users}, but {label} has {now[1]}"
            )
            raise InputError(f"These results on {data} cannot stand in one column: {first} has {cause}.")


def _best_of_each(table: SweepTable) -> SweepTable:
    plan, summary, named = table._plan, table.summary(), labels(table._plan, table._settings())
    groups = [
        (named[i][0], plan.names[i] or plan.settings[i]["method"], plan.settings[i]["protocol"]) for i in summary.index
    ]
    scores = summary["validation"].where(summary["diverged"] == 0).fillna(-np.inf)
    winners = scores.groupby(list(map(str, groups)), sort=False).idxmax()
    return table[table["setting_id"].isin([plan.ids[i] for i in winners])]


def _column(
    table: SweepTable, rows: dict[str, int], metric: str, digits: int, spread: str
) -> tuple[dict[str, Cell], set[str]]:
    """The cells, and what the tests against the best were paired over."""
    runs = {label: table._runs(setting, metric) for label, setting in rows.items()}
    values = {
        label: pd.Series({seed: r.summary["test"][metric] for seed, r in own.items()}, dtype=float)
        for label, own in runs.items()
    }
    sign = -1 if metric.partition("@")[0] in LOWER_IS_BETTER else 1
    order = sorted((label for label in rows if runs[label]), key=lambda label: -sign * values[label].mean())
    by_user = {label: table._by_user(rows[label], list(runs[label]), metric) for label in order}
    tests, over = {}, set()
    for label in order[1:]:
        ours, theirs = by_user[order[0]], by_user[label]
        paired = (
            (values[order[0]] - values[label]).dropna()
            if ours is None or theirs is None
            else ours.mean(0) - theirs.mean(0)
        )
        over.add("seeds" if ours is None or theirs is None else "users")
        tests[label] = paired_test(paired)["p"]
    corrected = dict(zip(tests, holm(list(tests.values())), strict=True))
    shown = list(dict.fromkeys(f"{values[label].mean():.{digits}f}" for label in order))
    cells = {}
    for label, own in values.items():
        mean, margin = mean_and_margin(own)
        margin = {"ci": margin, "sd": own.std(), "none": np.nan}[spread]
        lost = sum(r.summary["status"] != "ok" for r in table._runs(rows[label]).values())
        text = with_margin(mean, margin, f".{digits}f") + (f" ({lost} diverged)" if lost else "")
        place, p = shown.index(f"{mean:.{digits}f}") + 1 if label in order else 0, corrected.get(label, np.nan)
        cells[label] = Cell(text, mean, margin, place, p, p < _LEVEL)
    return cells, over


def _explained(table: SweepTable, spread: str, tested: set[str], best: bool) -> list[str]:
    counts = sorted({len(table._runs(setting)) for setting in table._settings()})
    seeds = (
        f"{counts[0]} to {counts[-1]} seeds"
        if len(counts) > 1
        else f"{counts[0]} seeds"
        if counts[0] > 1
        else "one seed"
    )
    notes = [
        f"Test metrics, as means over {seeds}."
        + (f" ± is {_SPREADS[spread]}." if spread != "none" and counts[-1] > 1 else "")
    ]
    notes += ["Each row is the point of its grid that validated best."] if best else []
    notes.append("The best is bold, and the second underlined.")
    if tested:
        over = " or ".join(sorted(tested, reverse=True))
        notes.append(
            f"† marks a value worse than the best in a paired t-test over {over}, "
            f"at {_LEVEL} after Holm's correction within its column."
        )
    return notes
