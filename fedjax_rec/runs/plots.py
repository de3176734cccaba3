"""The learning curve."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedjax_rec.key import as_list
from fedjax_rec.reports.figures import panels
from fedjax_rec.runs.result import Result


def learning_curve(result: Result) -> Figure:
    history, k = result.history, as_list(result.config["eval.k"])[0]
    figure, axes = panels(3, result.title(), result.config["protocol"])
    shown = {f"hr@{k}": f"HR@{k} among {result.data.sampled + 1}", f"full_ndcg@{k}": f"NDCG@{k}, whole catalogue"}
    for axis, (metric, label) in zip(axes, shown.items(), strict=False):
        if f"val_{metric}" in history:
            points = history.dropna(subset=f"val_{metric}")
            axis.plot(points["round"], points[f"val_{metric}"], marker=".", label="validation")
        if result.best_round:
            axis.plot(result.best_round, result.test[metric], "*", color="C3", markersize=11, label="test, best round")
        axis.axhline(result.baselines["popularity"][metric], color="grey", linestyle="--", label="popularity, test")
        axis.set(ylabel=label, ylim=(0, 1.06 * axis.get_ylim()[1]))
    axes[0].legend(frameon=False)
    axes[2].plot(history["round"], history["loss"], marker="." if len(history) < 20 else "")
    axes[2].set(ylabel="training loss after local steps")
    for axis in axes:
        axis.set(xlabel="round", xlim=(0, len(history) * 1.04))
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure
