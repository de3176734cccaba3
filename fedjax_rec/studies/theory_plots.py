"""Plots of skew, gamma and counterfactual paths."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedjax_rec.config import selection
from fedjax_rec.evaluation.metrics import baseline_of
from fedjax_rec.reports.figures import (
    BASELINE,
    in_words,
    legend_above,
    legend_below,
    log_axis,
    panels,
    plain,
    round_axis,
    series,
)
from fedjax_rec.reports.statistics import mean_and_margin
from fedjax_rec.runs.results.result import Result

_MOST_BOXES = 20
_SKEWS = {
    "skew_mean": "skew",
    "skew_scaling": "scaling term",
    "skew_shift": "shift term",
    "skew_remainder": "remainder",
    "skew_left": "left after calibration",
}


def skew_and_gamma(table: pd.DataFrame, result: Result) -> Figure:
    rounds = table["round"]
    figure, (gap, gamma, skew) = panels(3, _title(result), result.config["protocol"])
    gap.plot(rounds, table["gap_mean"], label="a client's trained rows", **series(0, len(table)))
    gap.plot(rounds, table["gap_untrained"], label="one untrained row", **series(1, len(table)))
    gap.set(ylabel="mean gap ‖δ‖", yscale="log")

    gamma.fill_between(
        rounds,
        table["gamma_q10"],
        table["gamma_q90"],
        color=series(0)["color"],
        alpha=0.25,
        linewidth=0,
        label="10% to 90%",
    )
    gamma.plot(rounds, table["gamma_median"], label="median", **series(0, len(table)))
    gamma.plot(rounds, table["gamma_max"], label="largest", **series(1, len(table)))
    gamma.axhline(1, **BASELINE)
    gamma.set(ylabel="ratio γ of a client")

    for i, (column, label) in enumerate(_SKEWS.items()):
        if column in table:
            skew.plot(rounds, table[column], label=label, **series(i, len(table)))
    skew.set(ylabel="mean norm", yscale="log")
    for axis in (gap, skew):
        log_axis(axis.yaxis)
    for axis in figure.axes:
        round_axis(axis)
        legend_above(axis)
    return figure


def by_client(result: Result) -> Figure:
    clients = result.clients.reindex(columns=["round", "user", "history", "gamma", "skew", "skew_left"])
    measured = clients["user"].nunique()
    title = _title(result) + (f", of whom {measured:,} are shown" if measured < result.sim.clients else "")
    figure, (gamma, skew) = panels(2, title, result.config["protocol"])

    ratios = clients[clients["gamma"].between(0, np.inf, "neither")].groupby("round")["gamma"]
    if rounds := list(ratios.groups)[:: math.ceil(ratios.ngroups / _MOST_BOXES) or 1]:
        gamma.boxplot(
            [ratios.get_group(round) for round in rounds],
            positions=rounds,
            widths=0.6 * min(np.diff(rounds), default=1),
            whis=(5, 95),
            manage_ticks=False,
            flierprops={"marker": ".", "markersize": 3, "alpha": 0.4, "markeredgewidth": 0, "markerfacecolor": "C3"},
            medianprops={"color": "C0"},
        )
        gamma.set_yscale("log")
        log_axis(gamma.yaxis)
    gamma.axhline(1, **BASELINE)
    gamma.set(ylabel="ratio γ of a client")
    gamma.set_title("quartiles, 5% to 95%, and each client beyond")
    round_axis(gamma)

    means = clients.groupby("user")[["history", "skew", "skew_left"]].mean()
    kinds = {"skew": "skew", "skew_left": "skew left with the buffer"}
    for number, (column, label) in enumerate(kinds.items()):
        if len(shown := means[means[column].between(0, np.inf, "neither")]):
            style = series(number) | {"linestyle": "none", "marker": "o+"[number], "markersize": 3}
            style |= {"markeredgewidth": 0.4, "alpha": 0.6}
            skew.loglog(shown["history"], shown[column], label=label, rasterized=True, **style)
    if skew.lines:
        log_axis(skew.xaxis)
        log_axis(skew.yaxis)
    if len(skew.lines) > 1:
        legend_below(figure)
    skew.set(xlabel="items in the history", ylabel="skew, mean over rounds")
    skew.set_title("a point for each client")
    return figure


def distances(by_seed: Mapping[str, pd.DataFrame], results: Sequence[Mapping[str, Result]], reference: str) -> Figure:
    """`by_seed` has each variant's distances as `[rounds, seeds]`, and `results` each seed's runs."""
    first = results[0][reference]
    over = f", with 95% intervals over {len(results)} seeds" if len(results) > 1 else ""
    title = f"{first.sim.plan.method.name} on the same random numbers{over}"
    figure, (far, score) = panels(2, title, _protocol(results[0]))
    metric = selection(first.config)
    for i, name in enumerate(by_seed):
        if name != reference:
            _band(far, by_seed[name], name, i)
        curves = [x[name].history.set_index("round").filter([f"val_{metric}"]).dropna() for x in results]
        if (curve := pd.concat(curves, axis=1)).size:
            _band(score, curve, name, i)
    if (floor := first.baselines.get(baseline_of(metric), {}).get(metric)) is not None:
        score.axhline(floor, label=f"{baseline_of(metric)}, test", **BASELINE)
    far.set(ylabel=plain(f"distance of p from '{reference}'"))
    score.set(ylabel=f"validation {in_words(metric)}")
    for axis in figure.axes:
        round_axis(axis)
    legend_below(figure)
    return figure


def _band(axis: Axes, by_seed: pd.DataFrame, name: str, number: int) -> None:
    mean, margin = np.transpose([mean_and_margin(row) for row in by_seed.to_numpy()])
    style = series(number, len(mean))
    axis.plot(by_seed.index, mean, label=plain(name), **style)
    axis.fill_between(
        by_seed.index, (mean - margin).clip(0), mean + margin, color=style["color"], alpha=0.2, linewidth=0
    )


def projected_paths(paths: Mapping[str, np.ndarray], results: Mapping[str, Result], users: Mapping[str, int]) -> Figure:
    """A panel for each of `users`, who are numbers by id. Its plane is the one that keeps the most of their paths."""
    figure, axes = panels(
        len(users), "The path of p on its principal axes. A filled marker is the last round", _protocol(results)
    )
    for axis, (name, user) in zip(axes, users.items(), strict=True):
        own = {variant: x[np.isfinite(x[:, user]).all(axis=1), user] for variant, x in paths.items()}
        points = np.concatenate(list(own.values()))
        centre = points.mean(axis=0)
        directions = np.linalg.svd(points - centre, full_matrices=False)[2][:2]
        directions = np.pad(directions, [(0, 2 - len(directions)), (0, 0)])
        for i, (variant, path) in enumerate(own.items()):
            x, y = directions @ (path - centre).T
            style = series(i, len(path))
            axis.plot(x, y, label=plain(variant), **style)
            axis.plot(x[-1:], y[-1:], **style | {"fillstyle": "full", "markersize": 7, "markevery": None})
        axis.set(title=plain(f"user {name}"))
        axis.set(xlabel="first axis", ylabel="second axis")
    legend_below(figure)
    return figure


def _protocol(results: Mapping[str, Result]) -> str:
    return "published" if any(x.config["protocol"] == "published" for x in results.values()) else "strict"


def _title(result: Result) -> str:
    return f"{result.config['method']}, preset {result.config['preset']}, on {result.data.users:,} users"
