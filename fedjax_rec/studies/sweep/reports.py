"""The tables and plots of a finished sweep."""

import itertools

import pandas as pd

from fedjax_rec.reports.tables import to_csv
from fedjax_rec.storage.folder import Output
from fedjax_rec.studies.sweep.table import SweepTable

_ALL_PAIRS_UP_TO = 20


def save_results(table: SweepTable, output: Output) -> None:
    output.write("results.csv", to_csv(table))


def save_reports(table: SweepTable, output: Output) -> None:
    summary, grid_keys = table.summary(), len(table._plan.columns)
    few = len(summary) <= _ALL_PAIRS_UP_TO
    pairs = [pair for pair in itertools.combinations(summary.index, 2) if few or summary["best"][list(pair)].any()]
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
    for name, text in texts.items():
        output.write(name, text)
    if grid_keys >= 1:
        output.plot("lines.png", table.plot_lines)
    if len(table._plan.keys) >= 2:
        output.plot("heatmap.png", table.plot_heatmap)
