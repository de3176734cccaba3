"""Plots of skew, gamma and counterfactual paths."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedjax_rec.key import as_list
from fedjax_rec.reports.figures import panels, plain
from fedjax_rec.runs.results.result import Result

_SKEWS = {
    "skew_mean": "skew",
    "skew_scaling": "scaling term",
    "skew_shift": "shift term",
    "skew_remainder": "remainder",
    "skew_left": "left after calibration",
}


def skew_and_gamma(table: pd.DataFrame, result: Result) -> Figure:
    config = result.config
    rounds = table["round"]
    title = f"{config['method']}, preset {config['preset']}, on {result.data.users:,} users"
    figure, (gap, gamma, skew) = panels(3, title, config["protocol"])
    gap.plot(rounds, table["gap_mean"], label="a client's trained rows, together")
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
    _finish(figure)
    return figure


def distances(paths: Mapping[str, pd.Series], results: Mapping[str, Result], reference: str) -> Figure:
    config = results[reference].config
    leaks = any(result.config["protocol"] == "published" for result in results.values())
    figure, (far, score) = panels(
        2, f"{config['method']} on the same random numbers", "published" if leaks else "strict"
    )
    k = as_list(config["eval.k"])[0]
    metric = f"val_hr@{k}"
    for i, (name, result) in enumerate(results.items()):
        if name != reference:
            far.plot(paths[name], color=f"C{i}", label=plain(name))
        if metric in result.history:
            score.plot(result.history.set_index("round")[metric].dropna(), ".-", color=f"C{i}", label=plain(name))
    far.set(ylabel=plain(f"distance of p from '{reference}'"))
    score.set(ylabel=f"validation HR@{k}")
    _finish(figure)
    return figure


def _finish(figure: Figure) -> None:
    for axis in figure.axes:
        axis.set(xlabel="round")
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if axis.lines:
            axis.legend(frameon=False, fontsize="small")
