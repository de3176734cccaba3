"""`fr.report`: one table for a paper, from any runs, sweeps and tunings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config import selection
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.evaluation.ranking import LOWER_IS_BETTER
from fedjax_rec.key import Key, as_list
from fedjax_rec.methods import Popularity
from fedjax_rec.noise.accounting import epsilon_text
from fedjax_rec.reports import Figure, Report, TableAndNotes, holm, mean_and_margin, paired_test, with_margin
from fedjax_rec.reports.paper import Cell, as_csv, as_latex, as_markdown, header_of, plain_table
from fedjax_rec.storage import Folder

from .sweep.labels import Names, labels
from .sweep.runs import Sweep
from .sweep.sweep import load_sweep
from .sweep.table import SweepTable

_LEVEL = 0.05
_LEAKS = " (leaks)"
_CONTEXTS = ("train", "validation")
_SPREADS = {"ci": "the half-width of a 95% interval over seeds", "sd": "the standard deviation over seeds", "none": ""}
_FORMATS = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}


@dataclass(frozen=True, repr=False, eq=False)
class PaperTable(Report):
    """What `fr.report` returns. `cells` has a row for each method and a column for each (data set, metric)."""

    cells: pd.DataFrame
    notes: list[str]
    runs: SweepTable  # those that the table shows
    names: Names | None

    def text(self, format: str = "markdown") -> str:
        """The table as `markdown`, `csv` or `latex`. The LaTeX needs the packages booktabs and graphicx."""
        if format not in _FORMATS:
            raise InputError(f"Unknown format {format!r}. {nearest(format, _FORMATS)}")
        return _FORMATS[format](self.cells, self.notes)

    def plot(self, against: str = "rounds", metric: str | None = None) -> Figure:
        """The validation curves of its rows, against `rounds`, `seconds` or `bytes`."""
        return self.runs.plot_curves(against, metric, self.names)

    def as_text(self) -> TableAndNotes:
        return plain_table(self.cells), self.notes


def report(
    *sources: Folder | SweepTable,
    metrics: str | Sequence[str] | None = None,
    digits: int = 4,
    best: bool = False,
    spread: str = "ci",
    names: Names | None = None,
) -> PaperTable:
    """One table of methods by data sets. In each column the best is bold, and the second underlined.

    Popularity is always a row. A row that leaks the test says so, and does not compete with one that does not.
    Only the rows of one `eval.context` compete: the commonest.

    Args:
        *sources: the folders of runs, sweeps and tunings, or sweeps' tables.
        metrics: the test metrics to show. By default HR and NDCG, sampled and full.
        digits: after the point.
        best: give each name or method one row: on each data set, the point of its grid that validated best.
        spread: what ± means: `ci`, `sd` or `none`.
        names: titles for data sets, such as `{"u.data": "ML-100K"}`.

    Returns:
        A report with `text(form)`, for `markdown`, `csv` or `latex`, and `plot(against)`.

    Examples:
        >>> fr.report(table, metrics=["hr@10", "ndcg@10"], digits=3).text("latex")
    """
    if not sources:
        raise InputError("Name at least one folder of a run, a sweep or a tuning.")
    digits = Key(4, most=12).check("digits", digits)
    spread = Key("", choices=tuple(_SPREADS)).check("spread", spread)
    table = pd.concat([x if isinstance(x, SweepTable) else load_sweep(x) for x in sources], ignore_index=True)
    _check_splits(table.sweep)
    if best:
        table = table[table["setting_id"].isin(_best_of_each(table.sweep))]
    sweep = table.sweep
    shown = as_list(
        metrics.split(",")
        if isinstance(metrics, str)
        else metrics or list(next(iter(sweep.records.values())).summary["test"])[:4]
    )
    columns: dict[str, dict[str, int]] = {}
    apart = _other_context(sweep)
    for setting, (data, label) in labels(sweep.outline, sweep.settings(), names).items():
        label += _LEAKS if sweep.outline.settings[setting]["protocol"] == "published" else ""
        label += f" (context: {apart[setting]})" if setting in apart else ""
        while label in columns.setdefault(data, {}):  # the same keys, and other code
            label += "'"
        columns[data][label] = setting
    cells = {}
    tested = set()
    epsilons = table.summary()["epsilon_total"]
    for data, rows in columns.items():
        for metric in map(sweep.metric, shown):
            cells[data, header_of(metric)], over = _column(_entries(sweep, rows, metric), metric, digits, spread)
            tested |= over
        if epsilons[list(rows.values())].notna().any():
            cells[data, "ε"] = {
                label: Cell(epsilon_text(epsilons[i]), epsilons[i], protocol=sweep.outline.settings[i]["protocol"])
                for label, i in rows.items()
            }
    asked = [label for rows in columns.values() for label in rows]
    order = list(dict.fromkeys([*asked, *(label for column in cells.values() for label in column)]))
    frame = pd.DataFrame(
        {key: [column.get(label, Cell("")) for label in order] for key, column in cells.items()}, order
    )
    return PaperTable(frame, [*_explained(sweep, spread, tested, best), *sweep.notes()], table, names)


def _check_splits(sweep: Sweep) -> None:
    seen: dict[str, tuple[Any, str]] = {}
    for setting, (data, label) in labels(sweep.outline, sweep.settings()).items():
        (split, users), first = seen.setdefault(data, (now := sweep.evaluation_set(setting), label))
        if now != (split, users):
            cause = (
                f"the split {split}, but {label} has {now[0]}"
                if split != now[0]
                else f"eval.users={users}, but {label} has {now[1]}"
            )
            raise InputError(f"These results on {data} cannot stand in one column: {first} has {cause}.")


def _best_of_each(sweep: Sweep) -> list[str]:
    outline = sweep.outline
    summary = sweep.summary()
    named = labels(sweep.outline, sweep.settings())
    groups = [(named[i][0], outline.names[i] or outline.settings[i]["method"], sweep.contest(i)) for i in summary.index]
    scores = summary["validation"].where(summary["diverged"] == 0).fillna(-np.inf)
    winners = scores.groupby(list(map(str, groups)), sort=False).idxmax()
    return [outline.ids[i] for i in winners]


def _other_context(sweep: Sweep) -> dict[int, str]:
    """The settings that are not of the commonest `eval.context`, each with its own. None changes popularity."""
    settings = sweep.outline.settings
    contexts = {i: settings[i]["eval.context"] for i in sweep.settings() if settings[i]["method"] != Popularity.name}
    commonest = max(reversed(_CONTEXTS), key=list(contexts.values()).count)
    return {i: context for i, context in contexts.items() if context != commonest}


@dataclass(frozen=True)
class _Entry:
    """One row's results in one column."""

    by_seed: pd.Series  # without the seeds that diverged
    by_user: np.ndarray | None  # as a mean over those seeds, if the stored ranks give it
    protocol: str  # empty for popularity, which no protocol changes
    diverged: int = 0
    in_context: bool = True


def _entries(sweep: Sweep, rows: dict[str, int], metric: str) -> dict[str, _Entry]:
    entries = {}
    apart = _other_context(sweep)
    for label, setting in rows.items():
        runs = sweep.runs(setting, metric)
        keys = sweep.outline.settings[setting]
        by_user = sweep.by_user(setting, list(runs), metric) if runs else None
        entries[label] = _Entry(
            by_seed=pd.Series({seed: run.summary["test"][metric] for seed, run in runs.items()}, dtype=float),
            by_user=None if by_user is None else by_user.mean(axis=0),
            protocol=keys["protocol"],
            diverged=sum(run.summary["status"] != "ok" for run in sweep.runs(setting).values()),
            in_context=setting not in apart,
        )
    chosen = [sweep.outline.settings[setting] for setting in rows.values()]
    if Popularity.name in rows or any((x["method"], x["protocol"]) == (Popularity.name, "strict") for x in chosen):
        return entries
    return entries | _popularity(sweep, rows, metric)


def _popularity(sweep: Sweep, rows: dict[str, int], metric: str) -> dict[str, _Entry]:
    """Every run holds popularity's result in its own test."""
    known = [
        (run, sweep.outline.settings[setting]["eval.k"])
        for setting in rows.values()
        for run in sweep.runs(setting).values()
        if run.summary["baselines"]["popularity"].get(metric) is not None
    ]
    if not known:
        return {}
    run, k = max(known, key=lambda pair: pair[0].popularity is not None)
    by_seed = pd.Series([run.summary["baselines"]["popularity"][metric]], dtype=float)
    return {Popularity.name: _Entry(by_seed, run.popularity.per_user(k).get(metric) if run.popularity else None, "")}


def _column(entries: dict[str, _Entry], metric: str, digits: int, spread: str) -> tuple[dict[str, Cell], set[str]]:
    """The cells, and what the tests against the best were paired over."""
    sign = -1 if metric.partition("@")[0] in LOWER_IS_BETTER else 1
    barred = "published" if any(x.protocol == "strict" for x in entries.values()) else None
    competing = [label for label, x in entries.items() if len(x.by_seed) and x.protocol != barred and x.in_context]
    order = sorted(competing, key=lambda label: -sign * entries[label].by_seed.mean())
    tests = {}
    over = set()
    for label in order[1:]:
        differences, unit = _differences(entries[order[0]], entries[label])
        tests[label] = paired_test(differences)["p"]
        over |= {unit} if len(differences) > 1 else set()
    corrected = dict(zip(tests, holm(list(tests.values())), strict=True))
    shown = list(dict.fromkeys(f"{entries[label].by_seed.mean():.{digits}f}" for label in order))
    cells = {}
    for label, entry in entries.items():
        mean, margin = mean_and_margin(entry.by_seed)
        margin = {"ci": margin, "sd": entry.by_seed.std(), "none": np.nan}[spread]
        p = corrected.get(label, np.nan)
        cells[label] = Cell(
            text=with_margin(mean, margin, f".{digits}f") + (f" ({entry.diverged} diverged)" if entry.diverged else ""),
            value=mean,
            spread=margin,
            place=shown.index(f"{mean:.{digits}f}") + 1 if label in order else 0,
            p=p,
            worse=p < _LEVEL,
            seeds=len(entry.by_seed),
            diverged=entry.diverged,
            protocol=entry.protocol,
        )
    return cells, over


def _differences(a: _Entry, b: _Entry) -> tuple[np.ndarray, str]:
    if a.by_user is not None and b.by_user is not None:
        return a.by_user - b.by_user, "users"
    first, second = (x.by_seed if x.protocol else x.by_seed.iloc[0] for x in (a, b))  # popularity has no seed
    return (first - second).dropna().to_numpy(), "seeds"


def _explained(sweep: Sweep, spread: str, tested: set[str], best: bool) -> list[str]:
    counts = sorted({len(sweep.runs(setting)) for setting in sweep.settings()})
    seeds = "one seed" if counts == [1] else f"{' to '.join(map(str, sorted({counts[0], counts[-1]})))} seeds"
    notes = [
        f"Test metrics, as means over {seeds}."
        + (f" ± is {_SPREADS[spread]}." if spread != "none" and counts[-1] > 1 else "")
    ]
    notes += ["Each row is the point of its grid that validated best."] if best else []
    notes.append("The best is bold, and the second underlined.")
    if len({sweep.outline.settings[i]["protocol"] for i in sweep.settings()}) > 1:
        notes.append("A row that leaks does not compete with those that do not.")
    if apart := set(_other_context(sweep).values()):
        [commonest] = set(_CONTEXTS) - apart
        notes.append(
            f"A row of the context {apart.pop()} had other input at the test, so it is neither ranked nor tested. "
            f"To compare it, run it again with eval.context={commonest}."
        )
    if len(chosen_by := {selection(sweep.outline.settings[i]) for i in sweep.settings()}) > 1:
        notes.append(f"The rows' rounds were chosen by different validation metrics: {', '.join(sorted(chosen_by))}.")
    if tested:
        over = " or ".join(sorted(tested, reverse=True))
        notes.append(
            f"† marks a value worse than the best in a paired t-test over {over}, "
            f"at {_LEVEL} after Holm's correction within its column."
        )
    return notes
