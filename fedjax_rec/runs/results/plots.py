"""The learning curve."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedjax_rec.key import as_list
from fedjax_rec.reports.figures import legend_below, panels


def learning_curve(result: Any) -> Figure:
    """Of a `Result`, whose module imports this one."""
    rows = result.history
    k = as_list(result.config["eval.k"])[0]
    shown = {f"hr@{k}": f"HR@{k} among {result.data.sampled + 1}", f"full_ndcg@{k}": f"NDCG@{k}, whole catalogue"}
    shown = shown if result.data.has_held_out else {}
    figure, axes = panels(len(shown) + 1, result.title(), result.config["protocol"])
    for axis, (metric, label) in zip(axes, shown.items(), strict=False):
        if f"val_{metric}" in rows:
            points = rows.dropna(subset=f"val_{metric}")
            axis.plot(points["round"], points[f"val_{metric}"], marker=".", label="validation")
        if result.best_round:
            axis.plot(result.best_round, result.test[metric], "*", color="C3", markersize=11, label="test")
        axis.axhline(result.baselines["popularity"][metric], color="grey", linestyle="--", label="popularity, test")
        axis.set(ylabel=label, ylim=(0, 1.06 * axis.get_ylim()[1]))
    legend_below(figure)
    axes[-1].plot(rows["round"], rows["loss"], marker="." if len(rows) < 20 else "")
    axes[-1].set(ylabel="training loss after local steps")
    for axis in axes:
        axis.set(xlabel="round", xlim=(0, len(rows) * 1.04))
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure
