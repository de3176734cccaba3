"""The learning curve."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedjax_rec.evaluation.metrics import baseline_of
from fedjax_rec.key import as_list
from fedjax_rec.reports.figures import legend_below, panels


def learning_curve(result: Any) -> Figure:
    """Of a `Result`, whose module imports this one."""
    rows = result.history
    k = as_list(result.config["eval.k"])[0]
    ranked = "whole catalogue" if result.config["eval.items"] == "all" else "all new items"
    shown = {f"hr@{k}": f"HR@{k} among {result.data.sampled + 1}", f"full_ndcg@{k}": f"NDCG@{k}, {ranked}"}
    if "biases" in result.baselines:
        shown = {"rmse": "RMSE", "mae": "MAE"}
    shown = shown if result.data.has_held_out else {}
    figure, axes = panels(len(shown) + 1, result.title(), result.config["protocol"])
    for axis, (metric, label) in zip(axes, shown.items(), strict=False):
        if f"val_{metric}" in rows:
            points = rows.dropna(subset=f"val_{metric}")
            axis.plot(points["round"], points[f"val_{metric}"], marker=".", label="validation")
        if result.best_round:
            axis.plot(result.best_round, result.test[metric], "*", color="C3", markersize=11, label="test")
        baseline = baseline_of(metric)
        floor = result.baselines[baseline][metric]
        axis.axhline(floor, color="grey", linestyle="--", label=f"{baseline}, test")
        axis.set(ylabel=label, ylim=_near(floor, axis) if baseline == "biases" else (0, 1.06 * axis.get_ylim()[1]))
    legend_below(figure)
    axes[-1].plot(rows["round"], rows["loss"], marker="." if len(rows) < 20 else "")
    axes[-1].set(ylabel="training loss after local steps")
    for axis in axes:
        axis.set(xlabel="round", xlim=(0, len(rows) * 1.04))
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


def _near(floor: float, axis: Axes) -> tuple[float, float]:
    """Limits for an error. A first round's can be many times the baseline's, and would flatten the rest."""
    best = np.nanmin(np.concatenate([np.asarray(line.get_ydata(), float) for line in axis.lines]))
    return 0.98 * best, min(axis.get_ylim()[1], 1.3 * max(floor, np.nanmin(axis.lines[0].get_ydata())))
