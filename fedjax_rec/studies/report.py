"""`fr.report`: one table for a paper, from any runs, sweeps and tunings."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd

from fedjax_rec.config import selection, value_of
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.evaluation.groups import Groups, Trait, feature_groups
from fedjax_rec.evaluation.metrics import baseline_of, direction
from fedjax_rec.key import Key, as_list
from fedjax_rec.methods import Popularity
from fedjax_rec.noise.accounting import epsilon_text
from fedjax_rec.reports import Figure, Report, TableAndNotes, holm, mean_and_margin, paired_test, with_margin
from fedjax_rec.reports.paper import Cell, as_csv, as_latex, as_markdown, header_of, plain_table
from fedjax_rec.runs.results.result import Result
from fedjax_rec.storage import Folder

from .sweep.runs import Names, SettingRuns, Sweep, floor_of, labels
from .sweep.sweep import table_of
from .sweep.table import SweepTable
from .tune.tune import Tuning

_LEVEL = 0.05
_LEAKS = " (leaks)"
_CONTEXTS = ("train", "validation")
_SPREADS = {"ci": "the half-width of a 95% interval over seeds", "sd": "the standard deviation over seeds", "none": ""}
_OF_THE_GAP = "p is the smallest of Welch's tests of a group against all other users, after Holm's correction."
Rows = dict[str, SettingRuns]  # the settings on one data set, by their rows' labels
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
        by: a feature of the users, or `activity` for the length of their training history. Each of its groups gets a
            column, and so does the test of their gap.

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
    if isinstance(metrics, str):
        metrics = metrics.split(",")
    shown = as_list(metrics or list(sweep.settings[0].first.summary["test"])[:4])
    apart = _other_context(sweep)
    by_data = _rows(sweep, names, apart)
    cells = {}
    tested = set()
    for data, rows in by_data.items():
        for metric in map(sweep.metric, shown):
            header = header_of(metric)
            groups = _groups(rows, by) if by else []
            columns: dict[str, np.ndarray | None] = {f"{header}, {by}={group}": mask for group, mask in groups}
            for heading, members in (columns or {header: None}).items():
                cells[data, heading], over = _column(_entries(rows, metric, members, apart), metric, digits, spread)
                tested |= over
            if by:
                cells[data, f"{header}, p of the gap"] = {
                    label: _gap(setting, metric, groups) for label, setting in rows.items() if setting.sound(metric)
                }
        epsilons = {label: _epsilon(setting) for label, setting in rows.items()}
        if not all(np.isnan(cell.value) for cell in epsilons.values()):
            cells[data, "ε"] = epsilons
    order = list(dict.fromkeys(chain(*by_data.values(), *cells.values())))  # the baselines come last
    frame = pd.DataFrame(
        {key: [column.get(label, Cell("")) for label in order] for key, column in cells.items()}, order
    )
    notes = _explained(sweep, spread, tested, best) + ([_OF_THE_GAP] if by else [])
    return PaperTable(frame, notes + sweep.notes(), table, names)


def _check_splits(sweep: Sweep) -> None:
    """Refuse results that would share a column, but were tested on different users or items."""
    seen: dict[str, tuple[SettingRuns, str]] = {}
    for setting, (data, label) in labels(sweep).items():
        first, name = seen.setdefault(data, (setting, label))
        for what, ours, theirs in zip(
            ("the split ", "eval.users="), first.evaluation_set, setting.evaluation_set, strict=True
        ):
            if ours != theirs:
                raise InputError(
                    f"These results on {data} cannot stand in one column: {name} has {what}{ours}, "
                    f"but {label} has {theirs}."
                )


def _best_of_each(sweep: Sweep) -> list[str]:
    """For each data set and each name or method, the id of the setting that validated best and never diverged."""
    outline = sweep.outline
    summary = sweep.with_merits(sweep.summary())
    groups = [
        str((data, outline.names[setting.place] or setting.keys["method"], setting.contest))
        for setting, (data, _) in labels(sweep).items()
    ]
    merits = summary["merit"].where(summary["diverged"] == 0).fillna(-np.inf)
    return [outline.ids[place] for place in merits.groupby(groups).idxmax()]


def _other_context(sweep: Sweep) -> dict[SettingRuns, str]:
    """The settings that are not of the commonest `eval.context`, each with its own. No context changes popularity."""
    contexts = {x: value_of("eval.context", x.keys) for x in sweep.settings if x.keys["method"] != Popularity.name}
    commonest = max(reversed(_CONTEXTS), key=list(contexts.values()).count)
    return {setting: context for setting, context in contexts.items() if context != commonest}


def _rows(sweep: Sweep, names: Names | None, apart: dict[SettingRuns, str]) -> dict[str, Rows]:
    """Each data set's rows. A label says if its row leaks the test, or is of another context."""
    by_data: dict[str, Rows] = {}
    for setting, (data, label) in labels(sweep, names).items():
        rows = by_data.setdefault(data, {})
        label += _LEAKS if setting.keys["protocol"] == "published" else ""
        label += f" (context: {apart[setting]})" if setting in apart else ""
        while label in rows:  # the same keys, and other code
            label += "'"
        rows[label] = setting
    return by_data


def _groups(rows: Rows, by: str) -> Groups:
    """The rows of a column share their test's users, so any run that has the feature will do."""
    runs = [run for setting in rows.values() for run in setting.runs.values()]
    traits = [run.traits for run in runs]
    if by == "activity" and not any(by in own for own in traits):
        traits = [{by: Trait(runs[0].activity.astype(float), ())}]
    return feature_groups(max(traits, key=lambda own: (by in own, len(own))), by)


def _gap(setting: SettingRuns, metric: str, groups: Groups) -> Cell:
    p = setting.by_group(metric, groups)["p"].min()
    return Cell(with_margin(p, form=".2g"), p, protocol=setting.keys["protocol"])


def _epsilon(setting: SettingRuns) -> Cell:
    epsilon = setting.epsilon("epsilon_total")
    return Cell(epsilon_text(epsilon), epsilon, protocol=setting.keys["protocol"])


@dataclass(frozen=True)
class _Entry:
    """One row's results in one column."""

    by_seed: pd.Series  # without the seeds that diverged
    by_user: np.ndarray  # the mean over those seeds. Empty if the stored ranks do not give it
    protocol: str = ""  # empty for a baseline, which no protocol changes
    diverged: int = 0
    in_context: bool = True


def _entries(rows: Rows, metric: str, members: np.ndarray | None, apart: Container[SettingRuns]) -> dict[str, _Entry]:
    """A column's results, on all users or on the mask `members`. The baseline is added, unless a row stands for it."""
    entries = {}
    for label, setting in rows.items():
        by_user = setting.by_user(metric, members)
        entries[label] = _Entry(
            by_seed=setting.by_seed(metric) if members is None else by_user.mean(),
            by_user=by_user.mean(axis=1).to_numpy(),
            protocol=setting.keys["protocol"],
            diverged=setting.diverged,
            in_context=setting not in apart,
        )
    baseline = baseline_of(metric)
    if baseline in rows or any(x.keys["method"] == baseline and x.keys["protocol"] == "strict" for x in rows.values()):
        return entries
    return entries | _baseline(rows, metric, members)


def _baseline(rows: Rows, metric: str, members: np.ndarray | None) -> dict[str, _Entry]:
    """The baseline's entry. Every run holds its mean, and all but those of older formats hold its ranks too."""
    runs = [(x, run) for x in rows.values() for run in x.runs.values() if floor_of(run, metric) is not None]
    for setting, run in runs:
        if run.popularity:
            by_user = setting.per_user(run.popularity, metric, members)
            mean = floor_of(run, metric) if members is None else by_user.mean()
            return {baseline_of(metric): _Entry(pd.Series([mean]), by_user)}
    if runs and members is None:
        _, run = runs[0]
        return {baseline_of(metric): _Entry(pd.Series([floor_of(run, metric)]), np.zeros(0))}
    return {}


def _column(entries: dict[str, _Entry], metric: str, digits: int, spread: str) -> tuple[dict[str, Cell], set[str]]:
    """A column's cells, each ranked and tested against the best; and what the tests were paired over."""
    barred = "published" if any(x.protocol == "strict" for x in entries.values()) else None
    competing = [label for label, x in entries.items() if len(x.by_seed) and x.protocol != barred and x.in_context]
    order = sorted(competing, key=lambda label: -direction(metric) * entries[label].by_seed.mean())
    tests = {}
    over = set()
    for label in order[1:]:
        differences, unit = _differences(entries[order[0]], entries[label])
        tests[label] = paired_test(differences)["p"]
        if len(differences) > 1:
            over.add(unit)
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
    """a - b for each user if both have such values, and otherwise for each seed; and which of the two it is."""
    if len(a.by_user) and len(b.by_user):
        return a.by_user - b.by_user, "users"
    first, second = (x.by_seed if x.protocol else x.by_seed.iloc[0] for x in (a, b))  # a baseline has no seed
    return (first - second).dropna().to_numpy(), "seeds"


def _explained(sweep: Sweep, spread: str, tested: set[str], best: bool) -> list[str]:
    """The notes that say how to read the table."""
    counts = [len(setting.runs) for setting in sweep.settings]
    fewest, most = min(counts), max(counts)
    seeds = "one seed" if most == 1 else f"{most} seeds" if fewest == most else f"{fewest} to {most} seeds"
    margin = f" ± is {_SPREADS[spread]}." if spread != "none" and most > 1 else ""
    notes = [f"Test metrics, as means over {seeds}.{margin}"]
    if best:
        notes.append("Each row is the point of its grid that validated best.")
    notes.append("The best is bold, and the second underlined.")
    if len({setting.keys["protocol"] for setting in sweep.settings}) > 1:
        notes.append("A row that leaks does not compete with those that do not.")
    if apart := set(_other_context(sweep).values()):
        [commonest] = set(_CONTEXTS) - apart
        notes.append(
            f"A row of the context {apart.pop()} had other input at the test, so it is neither ranked nor tested. "
            f"To compare it, run it again with eval.context={commonest}."
        )
    if len(chosen_by := {selection(setting.keys) for setting in sweep.settings}) > 1:
        notes.append(f"The rows' rounds were chosen by different validation metrics: {', '.join(sorted(chosen_by))}.")
    if tested:
        over = " or ".join(sorted(tested, reverse=True))
        notes.append(
            f"† marks a value worse than the best in a paired t-test over {over}, "
            f"at {_LEVEL} after Holm's correction within its column."
        )
    return notes
