"""A run's plots: its learning curve, and a projection of its embeddings."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.metrics import baseline_of
from fedjax_rec.key import as_list
from fedjax_rec.reports.figures import BASELINE, legend_below, log_axis, panels, series, small_type

from .embeddings import NoInnerProduct

_MOST_POINTS = 5000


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
            axis.plot(points["round"], points[f"val_{metric}"], label="validation", **series(0, len(points)))
        if result.best_round:
            axis.plot(result.best_round, result.test[metric], "*", color="black", markersize=8, label="test")
        baseline = baseline_of(metric)
        floor = result.baselines[baseline][metric]
        axis.axhline(floor, label=f"{baseline}, test", **BASELINE)
        axis.set(ylabel=label, ylim=_near(floor, axis) if baseline == "biases" else (0, 1.06 * axis.get_ylim()[1]))
    legend_below(figure)
    axes[-1].plot(rows["round"], rows["loss"], **series(0, len(rows)))
    axes[-1].set(ylabel="training loss after local steps")
    for axis in axes:
        axis.set(xlabel="round", xlim=(0, len(rows) * 1.04))
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def _near(floor: float, axis: Axes) -> tuple[float, float]:
    """Limits for an error. A first round's can be many times the baseline's, and would flatten the rest."""
    best = np.nanmin(np.concatenate([np.asarray(line.get_ydata(), float) for line in axis.lines]))
    return 0.98 * best, min(axis.get_ylim()[1], 1.3 * max(floor, np.nanmin(axis.lines[0].get_ydata())))


def projected_embeddings(result: Any) -> Figure:
    """The items, and then the users, along the two principal axes of the items."""
    data = result.data
    users, items = _vectors(result)
    centre = items.mean(axis=0)
    directions = np.linalg.eigh((items - centre).T @ (items - centre))[1][:, :-3:-1]
    directions = np.pad(directions, [(0, 0), (0, 2 - directions.shape[1])])
    shown = {"items": (items, np.bincount(data.train.items, minlength=data.items), "users of the item")}
    if users is not None:
        shown["users"] = users, data.train.sizes[~data.forgotten], "items in the history"
    title = f"The embeddings of {result.config['method']}, on the items' principal axes"
    figure, axes = panels(len(shown), title, result.config["protocol"])
    for axis, (name, (vectors, counts, counted)) in zip(axes, shown.items(), strict=True):
        some = np.argsort(counts)[:: -(-len(counts) // _MOST_POINTS)]
        x, y = (vectors[some] @ directions).T
        points = axis.scatter(x, y, 4, counts[some].clip(1), norm=LogNorm(), cmap="viridis_r", linewidths=0)
        part = f"{len(some):,} of the " if len(some) < len(counts) else ""
        axis.set(title=f"{part}{len(counts):,} {name}", xlabel="first axis", ylabel="second axis")
        scale = figure.colorbar(points, label=counted).ax
        small_type(scale)
        log_axis(scale.yaxis)
    return figure


def _vectors(result: Any) -> tuple[np.ndarray | None, np.ndarray]:
    """The users' and the items'. Where a score is no inner product, they are p and the server's table Q."""
    try:
        users, items = result.embeddings()
        return users.to_numpy(), items.to_numpy()
    except NoInnerProduct as error:
        if np.ndim(table := result.state.shared.get("Q")) != 2:
            raise InputError(f"{error.cause} Nor does its server hold an item table to draw.") from None
    items = np.asarray(table)
    storage = result.sim.plan.storage
    if "p" not in storage or storage["p"].declared.shape != items.shape[1:]:
        return None, items
    return result.sim.private(result.state, ["p"])["p"][~result.data.forgotten], items
