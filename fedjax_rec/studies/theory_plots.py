"""Plots of skew, gamma and counterfactual paths."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedjax_rec.key import as_list
from fedjax_rec.reports.figures import legend_above, legend_below, log_axis, panels, plain, round_axis
from fedjax_rec.runs.results.result import Result

_MOST_BOXES = 30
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
    gap.plot(rounds, table["gap_mean"], label="a client's trained rows")
    gap.plot(rounds, table["gap_untrained"], label="one untrained row")
    gap.set(ylabel="mean gap ‖δ‖", yscale="log")

    gamma.fill_between(rounds, table["gamma_q10"], table["gamma_q90"], alpha=0.25, label="10% to 90%")
    gamma.plot(rounds, table["gamma_median"], label="median")
    gamma.plot(rounds, table["gamma_max"], color="C3", linewidth=1, label="largest")
    gamma.axhline(1, color="grey", linestyle="--")
    gamma.set(ylabel="ratio γ of a client")

    for column, label in _SKEWS.items():
        if column in table:
            skew.plot(rounds, table[column], "-" if column in ("skew_mean", "skew_left") else ":", label=label)
    skew.set(ylabel="mean norm", yscale="log")
    for axis in (gap, skew):
        log_axis(axis.yaxis)
    for axis in figure.axes:
        round_axis(axis)
        legend_above(axis)
    return figure


def by_client(result: Result) -> Figure:
    clients = result.clients.reindex(columns=["round", "user", "history", "gamma", "skew"])
    measured = clients["user"].nunique()
    title = _title(result) + (f", of whom {measured:,} are shown" if measured < result.sim.clients else "")
    figure, (gamma, skew) = panels(2, title, result.config["protocol"])
    figure.set_figwidth(10)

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
    gamma.axhline(1, color="grey", linestyle="--", linewidth=1)
    gamma.set(ylabel="ratio γ of a client")
    gamma.set_title("quartiles, 5% to 95%, and each client beyond", fontsize="small")
    round_axis(gamma)

    means = clients.groupby("user")[["history", "skew"]].mean()
    if len(means := means[means["skew"].between(0, np.inf, "neither")]):
        skew.loglog(means["history"], means["skew"], ".", markersize=5, alpha=0.4, markeredgewidth=0, rasterized=True)
        log_axis(skew.xaxis)
        log_axis(skew.yaxis)
    skew.set(xlabel="items in the history", ylabel="skew, mean over rounds")
    skew.set_title("a point for each client", fontsize="small")
    return figure


def distances(paths: Mapping[str, pd.Series], results: Mapping[str, Result], reference: str) -> Figure:
    config = results[reference].config
    leaks = any(result.config["protocol"] == "published" for result in results.values())
    title = f"{results[reference].sim.plan.method.name} on the same random numbers"
    figure, (far, score) = panels(2, plain(title), "published" if leaks else "strict")
    k = as_list(config["eval.k"])[0]
    metric = f"val_hr@{k}"
    for i, (name, result) in enumerate(results.items()):
        if name != reference:
            far.plot(paths[name], color=f"C{i}", label=plain(name))
        if metric in result.history:
            score.plot(result.history.set_index("round")[metric].dropna(), ".-", color=f"C{i}", label=plain(name))
    if (floor := results[reference].baselines["popularity"].get(f"hr@{k}")) is not None:
        score.axhline(floor, color="grey", linestyle="--", label="popularity, test")
    far.set(ylabel=plain(f"distance of p from '{reference}'"))
    score.set(ylabel=f"validation HR@{k}")
    for axis in figure.axes:
        round_axis(axis)
    legend_below(figure)
    return figure


def _title(result: Result) -> str:
    return f"{result.config['method']}, preset {result.config['preset']}, on {result.data.users:,} users"
