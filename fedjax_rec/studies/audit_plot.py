"""An audit's accuracy and leakage against ε."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedjax_rec.evaluation.metrics import baseline_of
from fedjax_rec.noise.accounting import NOISE_KEYS
from fedjax_rec.reports.figures import legend_above, panels, plain

from .sweep.grid import describe
from .sweep.runs import Sweep, floor_column


def accuracy_and_leakage(table: pd.DataFrame, runs: Sweep) -> Figure:
    outline = runs.outline
    metric = runs.metric(None)
    figure, axes = panels(3, "Accuracy, and what one upload shows of a client's history", outline.protocol())
    # Runs with no guarantee stand to the right of the others, by their noise.
    rank = -table.get("privacy.noise", pd.Series(0, table.index))
    epsilons = table["epsilon"].fillna(np.inf).map(lambda x: float(f"{x:.3g}"))
    points = list(zip(epsilons, rank.where(np.isinf(epsilons), 0), strict=True))
    ticks = sorted(set(points))
    table = table.assign(place=list(map(ticks.index, points)))
    others = [key for key in outline.columns if key not in NOISE_KEYS]
    groups = table.groupby(others, sort=False) if others else [((), table)]
    for i, (fixed, rows) in enumerate(groups):
        name = plain(describe(dict(zip(others, fixed, strict=True))) if others else outline.settings[0]["method"])
        means = rows.groupby("place").mean(numeric_only=True)
        colour = f"C{i}"
        hidden = "_" if i else ""
        axes[0].plot(means[metric], "o-", color=colour, label=name)
        for axis, kind in zip(axes[1:], ("auc", "tpr"), strict=True):
            axis.plot(means[kind], "o-", color=colour, label=f"{hidden}the upload alone")
            if f"{kind}_rounds" in means:
                axis.plot(means[f"{kind}_rounds"], "^-.", color=colour, label=f"{hidden}several rounds")
            axis.plot(means[f"{kind}_both"], "x:", color=colour, label=f"{hidden}with popularity")
            axis.plot(means[f"{kind}_popularity"], "_--", color="grey", label=f"{hidden}popularity alone")
    for i, floor in enumerate(runs.summary()[floor_column(metric)].unique()):
        axes[0].axhline(floor, color="grey", linestyle="--", label=None if i else baseline_of(metric))
    names = [f"{e:,g}" if e < np.inf else f"none\nnoise {-noise:g}" if noise else "none" for e, noise in ticks]
    labels = f"test {metric}", "AUC (0.5 is chance)", "history found at 1% false positives"
    for axis, label, limits in zip(axes, labels, ((0, None), (0.45, 1.02), (0, 1.02)), strict=True):
        axis.set_xticks(range(len(ticks)), names, fontsize="small")
        axis.set(xlabel="ε a round", ylabel=label, ylim=limits)
    for axis in axes[:2]:
        legend_above(axis)
    return figure
