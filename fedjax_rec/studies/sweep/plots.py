"""A sweep's summary as lines and as a heat map, and its validation curves."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedjax_rec.errors import InputError, nearest
from fedjax_rec.evaluation.metrics import baseline_of
from fedjax_rec.reports import mean_and_margin
from fedjax_rec.reports.figures import legend_below, log_axis, panels, plain, round_axis
from fedjax_rec.reports.paper import header_of

from .grid import describe
from .runs import Incomparable, Names, Sweep, floor_column, floor_of, labels

_SHARES = ("hr", "ndcg", "mrr", "er", "coverage", "gini")  # metrics between 0 and 1
_MARKERS = "os^Dv"  # after each ten colours


def lines(sweep: Sweep, x: str | None, metric: str | None) -> Figure:
    metric = sweep.metric(metric)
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
    places = summary[x].map(place)
    figure, [axis] = panels(1, "Mean over seeds, with its 95% interval", outline.protocol())
    implied = ("method", "protocol") if "name" in grid else ()
    others = [key for key in grid if key != x and (key in outline.keys or key not in implied)]
    for fixed, rows in summary.groupby(others, sort=False) if others else [((), summary)]:
        rows = rows.assign(place=places).sort_values("place")
        setting = dict(zip(others, map(_written, fixed), strict=True))
        label = plain(describe(setting) if others else outline.settings[0]["method"])
        mean = rows[metric].to_numpy()
        errors = abs(_interval(mean, rows[f"{metric}_ci"], metric) - mean)
        axis.errorbar(rows["place"], mean, errors, fmt="o" if named else "o-", capsize=3, label=label)
    floor = summary.groupby(places)[floor_column(metric)]
    if (floor.nunique() == 1).all():
        axis.plot(floor.first(), "_" if named else "_--", color="grey", markersize=12, label=baseline_of(metric))
    axis.set_xticks(list(place.values()), list(map(_tick, values)))
    if named and sum(len(str(value)) for value in values) > 50:
        axis.tick_params("x", labelrotation=30)
    axis.set(xlabel=plain(x), ylabel=plain(f"test {metric}"))
    legend_below(figure)
    return figure


def heatmap(sweep: Sweep, x: str | None, y: str | None, metric: str | None) -> Figure:
    metric = sweep.metric(metric)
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
    title = f"Test {metric}, mean over seeds" + ("; other keys chosen on validation" if len(grid) > 2 else "")
    figure, [axis] = panels(1, title, outline.protocol())
    image = axis.imshow(cells, aspect="auto", origin="lower")
    for (row, column), value in np.ndenumerate(cells):
        colour = "white" if image.norm(value) < 0.55 else "black"
        axis.text(column, row, "none" if np.isnan(value) else f"{value:.3f}", ha="center", va="center", color=colour)
    axis.set_xticks(range(len(grid[x])), list(map(_tick, grid[x])))
    axis.set_yticks(range(len(grid[y])), list(map(_tick, grid[y])))
    axis.set(xlabel=plain(x), ylabel=plain(y))
    axis.grid(False)
    figure.colorbar(image)
    return figure


AGAINST = {  # for each horizontal axis of the curves, its column and its label
    "rounds": ("round", "round"),
    "seconds": ("seconds", "seconds of training"),
    "bytes": ("bytes_uploaded", "bytes uploaded by all clients"),
}


def curves(sweep: Sweep, against: str, metric: str | None, names: Names | None) -> Figure:
    metric = sweep.metric(metric)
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
    styles = {label: {"color": f"C{i}", "marker": _MARKERS[i // 10 % len(_MARKERS)]} for i, label in enumerate(shown)}
    figure, axes = panels(len(floors), "Mean over seeds, with its 95% interval", sweep.outline.protocol())
    for axis, (data, floor) in zip(axes, floors.items(), strict=True):
        axis.set(title=plain(data), xlabel=title, ylabel=plain(f"validation {header_of(metric)}"))
        for label, seeds in by_data[data].items():
            _curve(axis, seeds, column, metric, " " + plain(label), styles[label])  # a legend hides a leading _
        if floor is not None:
            axis.axhline(floor, color="grey", linestyle="--", label=f"{baseline_of(metric)}, test")
        if against == "rounds":
            round_axis(axis)
        elif any(curve[column].max() > 0 for seeds in by_data[data].values() for curve in seeds):
            axis.set_xscale("log")
            log_axis(axis.xaxis, "B" if against == "bytes" else "")
    legend_below(figure)
    return figure


def _curve(axis: Axes, seeds: list[pd.DataFrame], column: str, metric: str, label: str, style: dict[str, Any]) -> None:
    """A setting that has no curve is in the legend all the same, with the reason."""
    if not seeds:
        axis.plot([], [], " ", label=f"{label}: diverged on {axis.get_title()}")
        return
    rounds = pd.concat(seeds).groupby("round", as_index=False)
    x = rounds.mean()[column]
    mean, margin = np.transpose([mean_and_margin(rows[f"val_{metric}"]) for _, rows in rounds])
    if x.max() > 0:
        axis.plot(x, mean, label=label, markersize=3 if len(x) > 1 else 7, **style)
        axis.fill_between(x, *_interval(mean, margin, metric), color=style["color"], alpha=0.2, linewidth=0)
    else:
        axis.axhline(np.nanmax(mean), color=style["color"], linestyle=":", label=f"{label}: uploads nothing")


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
