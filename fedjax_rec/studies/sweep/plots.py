"""A sweep's summary as lines and as a heat map, and its validation curves."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedjax_rec.config import KEYS
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.evaluation.metrics import baseline_of
from fedjax_rec.reports import mean_and_margin
from fedjax_rec.reports.figures import (
    BASELINE,
    in_words,
    legend_below,
    log_axis,
    panels,
    plain,
    round_axis,
    series,
    setting_in_words,
    small_type,
)

from .runs import Incomparable, Names, Sweep, floor_column, floor_of, labels

_SHARES = ("hr", "ndcg", "mrr", "er", "coverage", "gini")  # metrics between 0 and 1


def lines(sweep: Sweep, runs: pd.DataFrame, x: str | None, column: str | None) -> Figure:
    """`runs` is the sweep's table, of which `column` may be any that holds numbers."""
    column = column or sweep.chosen_metric()
    if column not in (numbers := list(runs.select_dtypes("number"))):
        raise InputError(f"The sweep has no column of numbers {column!r}. {nearest(column, numbers)}")
    outline = sweep.outline
    grid = outline.grid()
    numeric_first = sorted(grid, key=lambda key: (isinstance(grid[key][0], str), -len(grid[key])))
    x = _axis(x, numeric_first)
    named = any(isinstance(value, str) for value in grid[x])
    values = grid[x] if named else sorted(grid[x])
    # Numbers that span decades, 0 among them or not, read best evenly spaced.
    spaced = named or values[-1] > 20 * min((abs(value) for value in values if value), default=1)
    place = {value: i if spaced else value for i, value in enumerate(values)}

    summary = sweep.summary()
    sound = runs[runs["status"] == "ok"]
    means = [mean_and_margin(sound.loc[sound["setting_id"] == outline.ids[i], column].dropna()) for i in summary.index]
    summary[["mean", "margin"]] = means
    summary["place"] = summary[x].map(place)
    implied = ("method", "protocol") if "name" in grid else ()
    others = [key for key in grid if key != x and (key in outline.keys or key not in implied)]
    groups = list(summary.groupby(others, sort=False)) if others else [((), summary)]
    # Each line is moved a little sideways, so that no interval covers another.
    shifts = (np.arange(len(groups)) - (len(groups) - 1) / 2) / len(groups)
    gaps = np.diff(list(place.values())) if len(place) > 1 else np.ones(1)
    shifts *= min(0.3 * gaps.min(), 0.1 * gaps.sum())

    figure, [axis] = panels(1, _over_seeds(sweep), outline.protocol())
    for i, (fixed, rows) in enumerate(groups):
        rows = rows.sort_values("place")
        setting = dict(zip(others, map(_written, fixed), strict=True))
        label = " " + plain(setting_in_words(setting) or outline.settings[0]["method"])  # a legend hides a leading _
        mean = rows["mean"].to_numpy()
        errors = abs(_interval(mean, rows["margin"], column) - mean)
        style = series(i) | ({"linestyle": "none"} if named else {})
        axis.errorbar(rows["place"] + shifts[i], mean, errors, elinewidth=0.7, label=label, **style)
    tested = floor_column(column) in summary
    if tested and (floor := summary.groupby("place")[floor_column(column)]).nunique().eq(1).all():
        if floor.first().nunique() == 1:
            axis.axhline(floor.first().iloc[0], label=baseline_of(column), **BASELINE)
        else:
            axis.plot(floor.first(), "_", color="grey", markersize=12, label=baseline_of(column))
    axis.set_xticks(list(place.values()), list(map(_tick, values)))
    if named and sum(len(str(value)) for value in values) > 36:
        axis.set_xticks(list(place.values()), list(map(_tick, values)), rotation=30, horizontalalignment="right")
    axis.set(xlabel="" if x == "name" else plain(in_words(x)), ylabel=plain("test " * tested + in_words(column)))
    legend_below(figure)
    return figure


def _over_seeds(sweep: Sweep) -> str:
    seeds = max(len(setting.sound()) for setting in sweep.settings)
    return f"Mean over {seeds} seeds, with its 95% interval" if seeds > 1 else "One seed"


def heatmap(sweep: Sweep, x: str | None, y: str | None, metric: str | None) -> Figure:
    metric = sweep.metric(metric or sweep.chosen_metric())
    summary = sweep.with_merits(sweep.summary())
    outline = sweep.outline
    grid = outline.grid()
    order = [*outline.keys, *grid]
    y = _axis(y, [key for key in order if key != x])
    x = _axis(x, [key for key in order if key != y])
    if (summary.groupby([x, y])["contest"].nunique() > 1).any():
        raise Incomparable(
            f"A cell of {x} by {y} would hold several data sets, protocols or metrics. Select rows first."
        )
    chosen = summary.sort_values("merit", ascending=False).drop_duplicates([x, y])
    cells = chosen.pivot(index=y, columns=x, values=metric).reindex(index=grid[y], columns=grid[x]).to_numpy(float)
    title = f"Test {in_words(metric)}, mean over seeds" + ("; other keys chosen on validation" if len(grid) > 2 else "")
    figure, [axis] = panels(1, title, outline.protocol())
    image = axis.imshow(cells, aspect="auto", origin="lower")
    for (row, column), value in np.ndenumerate(cells):
        colour = "white" if image.norm(value) < 0.55 else "black"
        text = "none" if np.isnan(value) else f"{value:.3f}"
        axis.text(column, row, text, ha="center", va="center", color=colour, fontsize=min(7, 42 / len(grid[x])))
    axis.set_xticks(range(len(grid[x])), list(map(_tick, grid[x])))
    axis.set_yticks(range(len(grid[y])), list(map(_tick, grid[y])))
    axis.set(xlabel=plain(in_words(x)), ylabel=plain(in_words(y)))
    axis.grid(False)
    small_type(figure.colorbar(image).ax)
    return figure


AGAINST = {  # for each horizontal axis of the curves, its column and its label
    "rounds": ("round", "round"),
    "seconds": ("seconds", "seconds of training"),
    "bytes": ("bytes_uploaded", "bytes uploaded by all clients"),
}


def curves(sweep: Sweep, against: str, metric: str | None, names: Names | None) -> Figure:
    metric = sweep.metric(metric or sweep.chosen_metric())
    if not any(setting.sound(metric) for setting in sweep.settings):
        raise InputError("Every run diverged, so there is no curve.")
    if against not in AGAINST:
        raise InputError(f"A curve cannot be against {against!r}. {nearest(against, AGAINST)}")
    column, title = AGAINST[against]
    floors: dict[str, float | None] = {}  # the baseline's test score on each data set
    by_data: dict[str, dict[str, list[pd.DataFrame]]] = defaultdict(dict)  # for each label, each seed's curve
    for setting, (data, label) in labels(sweep, names).items():
        floors.setdefault(data, floor_of(setting.first, metric))
        if metric in setting.first.summary["test"]:
            by_data[data][label] = [run.curve for run in setting.sound(metric).values()]
    shown = dict.fromkeys(label for data in floors for label in by_data[data])
    numbers = {label: i for i, label in enumerate(shown)}
    figure, axes = panels(len(floors), _over_seeds(sweep), sweep.outline.protocol())
    for axis, (data, floor) in zip(axes, floors.items(), strict=True):
        axis.set(title=plain(data), xlabel=title, ylabel=plain(f"validation {in_words(metric)}"))
        for label, seeds in by_data[data].items():
            _curve(
                axis, seeds, column, metric, " " + plain(_keys_in_words(label)), numbers[label]
            )  # a legend hides a leading _
        if floor is not None:
            axis.axhline(floor, label=f"{baseline_of(metric)}, test", **BASELINE)
        if against == "rounds":
            round_axis(axis)
        elif any(curve[column].max() > 0 for seeds in by_data[data].values() for curve in seeds):
            axis.set_xscale("log")
            log_axis(axis.xaxis, "B" if against == "bytes" else "")
    legend_below(figure)
    return figure


def _keys_in_words(label: str) -> str:
    return re.sub(r", ([\w.]+)=", lambda x: f", {in_words(x[1])} " if x[1] in KEYS else x[0], label)


def _curve(axis: Axes, seeds: list[pd.DataFrame], column: str, metric: str, label: str, number: int) -> None:
    """A setting that has no curve is in the legend all the same, with the reason."""
    if not seeds:
        axis.plot([], [], " ", label=f"{label}: diverged on {axis.get_title()}")
        return
    rounds = pd.concat(seeds).groupby("round", as_index=False)
    x = rounds.mean()[column]
    mean, margin = np.transpose([mean_and_margin(rows[f"val_{metric}"]) for _, rows in rounds])
    style = series(number, len(x))
    if x.max() > 0:
        axis.plot(x, mean, label=label, **style)
        axis.fill_between(x, *_interval(mean, margin, metric), color=style["color"], alpha=0.2, linewidth=0)
    else:
        axis.axhline(
            np.nanmax(mean), color=style["color"], linestyle=style["linestyle"], label=f"{label}: uploads nothing"
        )


def _interval(mean: Any, margin: Any, metric: str) -> np.ndarray:
    """`[2, points]`: the interval's lower and upper ends, within the values that the metric can have."""
    is_share = metric.partition("@")[0].removeprefix("full_") in _SHARES
    ends = np.array([mean - margin, mean + margin])
    return ends.clip(0, 1) if is_share else ends


def _axis(key: str | None, keys: list[str]) -> str:
    if not keys:
        raise InputError("The grid has too few keys for this plot.")
    if key is not None and key not in keys:
        raise InputError(f"{key!r} is not a free key of the grid. {nearest(key, keys)}")
    return key or keys[0]


def _tick(value: object) -> str:
    """A long value, such as a path, keeps its two ends, so that it leaves the axes their room."""
    text = _written(value)
    return plain(text if len(text) <= 32 else f"{text[:11]}…{text[-20:]}")


def _written(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
