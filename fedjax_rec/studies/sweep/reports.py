"""The tables and plots of a finished sweep."""

import itertools
from contextlib import suppress

import pandas as pd

from fedjax_rec.reports.tables import to_csv
from fedjax_rec.storage.folder import Output
from fedjax_rec.studies.sweep.labels import Incomparable
from fedjax_rec.studies.sweep.table import SweepTable

_ALL_PAIRS_UP_TO = 20


def save_results(table: SweepTable, output: Output) -> None:
    output.write("results.csv", to_csv(table))


def save_reports(table: SweepTable, output: Output) -> None:
    summary, grid_keys = table.summary(), len(table._plan.columns)
    few = len(summary) <= _ALL_PAIRS_UP_TO
    arena = {i: (table._evaluation_set(i), table._plan.settings[i]["protocol"]) for i in summary.index}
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
    if grid_keys >= 1:
        output.plot("lines.png", table.plot_lines)
    if len(table._plan.keys) >= 2:
        with suppress(Incomparable):
            output.plot("heatmap.png", table.plot_heatmap)
