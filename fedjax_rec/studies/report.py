"""`fr.report`: one table for a paper, from any runs, sweeps and tunings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config import selection
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.evaluation.groups import Groups, feature_groups
from fedjax_rec.evaluation.metrics import Ranks, baseline_of, direction
from fedjax_rec.key import Key, KeyValues, as_list
from fedjax_rec.methods import Popularity
from fedjax_rec.noise.accounting import epsilon_text
from fedjax_rec.reports import Figure, Report, TableAndNotes, holm, mean_and_margin, paired_test, with_margin
from fedjax_rec.reports.paper import Cell, as_csv, as_latex, as_markdown, header_of, plain_table
from fedjax_rec.runs.results.by_group import group_table
from fedjax_rec.runs.results.result import Result
from fedjax_rec.storage import Folder

from .sweep.runs import Names, Sweep, floor_of, labels
from .sweep.sweep import table_of
from .sweep.table import SweepTable
from .tune.tune import Tuning

_LEVEL = 0.05
_LEAKS = " (leaks)"
_CONTEXTS = ("train", "validation")
_SPREADS = {"ci": "the half-width of a 95% interval over seeds", "sd": "the standard deviation over seeds", "none": ""}
_OF_THE_GAP = "p is the smallest of Welch's tests of a group against all other users, after Holm's correction."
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
    *sources: Folder | Result | SweepTable | Tuning,
    metrics: str | Sequence[str] | None = None,
    digits: int = 4,
    best: bool = False,
    spread: str = "ci",
    names: Names | None = None,
    by: str | None = None,
) -> PaperTable:
    """One table of methods by data sets. In each column the best is bold, and the second underlined.

    Popularity is always a row, and on ratings so are the biases. A row that leaks the test says so, and does not
    compete with one that does not. Only the rows of one `eval.context` compete: the commonest.

    Args:
        *sources: runs, sweeps and tunings: their folders, or what `fr.run`, `fr.sweep` and `fr.tune` gave.
        metrics: the test metrics to show. By default the first four, such as HR and NDCG, sampled and full.
        digits: after the point.
        best: give each name or method one row: on each data set, the point of its grid that validated best.
        spread: what ± means: `ci`, `sd` or `none`.
        names: titles for data sets, such as `{"u.data": "ML-100K"}`.
        by: a feature of the users. Each of its groups gets a column, and so does the test of their gap.

    Returns:
        A report with `text(form)`, for `markdown`, `csv` or `latex`, and `plot(against)`.

    Examples:
        >>> fr.report(table, metrics=["hr@10", "ndcg@10"], digits=3).text("latex")
    """
    if not sources:
        raise InputError("Name at least one folder of a run, a sweep or a tuning.")
    digits = Key(4, most=12).check("digits", digits)
    spread = Key("", choices=tuple(_SPREADS)).check("spread", spread)
    table = pd.concat(list(map(table_of, sources)), ignore_index=True)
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
            for heading, members in _headings(sweep, rows, metric, by).items():
                cells[data, heading], over = _column(_entries(sweep, rows, metric, members), metric, digits, spread)
                tested |= over
            if by:
                cells[data, f"{header_of(metric)}, p of the gap"] = _gaps(sweep, rows, metric, by)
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
    notes = [*_explained(sweep, spread, tested, best), *([_OF_THE_GAP] if by else []), *sweep.notes()]
    return PaperTable(frame, notes, table, names)


def _groups(sweep: Sweep, rows: dict[str, int], by: str) -> Groups:
    """The rows of a column share their test's users, so any run that has the feature will do."""
    traits = [run.traits for setting in rows.values() for run in sweep.runs(setting).values()]
    return feature_groups(max(traits, key=lambda own: (by in own, len(own))), by)


def _headings(sweep: Sweep, rows: dict[str, int], metric: str, by: str | None) -> dict[str, np.ndarray | None]:
    """A metric's columns, each with the mask of its users unless it has all."""
    if not by:
        return {header_of(metric): None}
    return {f"{header_of(metric)}, {by}={label}": members for label, members in _groups(sweep, rows, by)}


def _gaps(sweep: Sweep, rows: dict[str, int], metric: str, by: str) -> dict[str, Cell]:
    cells = {}
    for label, setting in rows.items():
        keys = sweep.outline.settings[setting]
        if runs := [run.ranks for run in sweep.runs(setting, metric).values()]:
            p = group_table(runs, keys["eval.k"], metric, _groups(sweep, rows, by))["p"].min()
            cells[label] = Cell("none" if np.isnan(p) else f"{p:.2g}", p, protocol=keys["protocol"])
    return cells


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
    scores = sweep.merits(summary).where(summary["diverged"] == 0).fillna(-np.inf)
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
    protocol: str  # empty for a baseline, which no protocol changes
    diverged: int = 0
    in_context: bool = True


def _entries(sweep: Sweep, rows: dict[str, int], metric: str, members: np.ndarray | None) -> dict[str, _Entry]:
    entries = {}
    apart = _other_context(sweep)
    for label, setting in rows.items():
        runs = sweep.runs(setting, metric)
        keys = sweep.outline.settings[setting]
        by_user = {seed: _by_user(run.ranks, keys, metric, members) for seed, run in runs.items()}
        known = [x for x in by_user.values() if x is not None]
        means = {seed: run.summary["test"][metric] for seed, run in runs.items()}
        entries[label] = _Entry(
            by_seed=pd.Series(
                means if members is None else dict(zip(runs, map(np.mean, known), strict=True)), dtype=float
            ),
            by_user=np.mean(known, axis=0) if known else None,
            protocol=keys["protocol"],
            diverged=sum(run.summary["status"] != "ok" for run in sweep.runs(setting).values()),
            in_context=setting not in apart,
        )
    chosen = [sweep.outline.settings[setting] for setting in rows.values()]
    baseline = baseline_of(metric)
    if baseline in rows or any((x["method"], x["protocol"]) == (baseline, "strict") for x in chosen):
        return entries
    return entries | _baseline(sweep, rows, metric, members)


def _by_user(ranks: Ranks, keys: KeyValues, metric: str, members: np.ndarray | None) -> np.ndarray | None:
    if members is None:
        return ranks.per_user(keys["eval.k"]).get(metric)
    return ranks.of_groups([members], keys["eval.k"], metric)[0]


def _baseline(sweep: Sweep, rows: dict[str, int], metric: str, members: np.ndarray | None) -> dict[str, _Entry]:
    """Every run holds the baselines' results in its own test."""
    known = [
        (run, sweep.outline.settings[setting])
        for setting in rows.values()
        for run in sweep.runs(setting).values()
        if floor_of(run.summary, metric) is not None and (members is None or run.popularity)
    ]
    if not known:
        return {}
    run, keys = max(known, key=lambda pair: pair[0].popularity is not None)
    by_user = _by_user(run.popularity, keys, metric, members) if run.popularity else None
    mean = floor_of(run.summary, metric) if members is None or by_user is None else by_user.mean()
    return {baseline_of(metric): _Entry(pd.Series([mean], dtype=float), by_user, "")}


def _column(entries: dict[str, _Entry], metric: str, digits: int, spread: str) -> tuple[dict[str, Cell], set[str]]:
    """The cells, and what the tests against the best were paired over."""
    sign = direction(metric)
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
    first, second = (x.by_seed if x.protocol else x.by_seed.iloc[0] for x in (a, b))  # a baseline has no seed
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
