"""The tables and plots of a finished sweep."""

import itertools
from contextlib import suppress

import pandas as pd

from fedjax_rec.reports import to_csv
from fedjax_rec.storage import Output

from .labels import Incomparable
from .table import SweepTable

_ALL_PAIRS_UP_TO = 20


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
