"""The plots of vertical runs."""

import pandas as pd
from matplotlib.figure import Figure

from fedjax_rec.reports.figures import panels

from .keys import OPTIMIZERS

_LINES = {"scratch": "-", "rollback": "--", "warm": ":"}


def learning_curve(rows: pd.DataFrame, title: str) -> Figure:
    figure, [axis] = panels(1, title)
    axis.plot(rows["epoch"], rows["val_auc"])
    axis.set(xlabel="epoch", ylabel="validation AUC")
    return figure


def quality_against_time(table: pd.DataFrame, curves: pd.DataFrame, party: str) -> Figure:
    table, curves = (frame[frame["seed"] == table["seed"].iloc[0]] for frame in (table, curves))
    target = table["target_auc"].iloc[0]
    longest = table["seconds"].max()
    figure, axes = panels(table["joined"].nunique(), f"Retraining without {party}")
    for axis, (joined, cases) in zip(axes, curves.groupby("joined"), strict=True):
        for (strategy, optimizer), curve in cases.groupby(["strategy", "optimizer"], sort=False):
            colour = f"C{OPTIMIZERS.index(optimizer)}"
            axis.plot(curve["seconds"], curve["auc"], _LINES[strategy], color=colour, label=f"{strategy}, {optimizer}")
        axis.axhline(target, color="grey", linewidth=1, label="target")
        axis.set(title=f"joined at {joined:.0%}", xlabel="seconds", ylabel="validation AUC")
        axis.set(xlim=(0, 1.4 * longest), ylim=(target - 0.04, curves["auc"].max() + 0.003))
    figure.legend(*axes[0].get_legend_handles_labels(), frameon=False, fontsize="small", loc="outside right center")
    return figure
