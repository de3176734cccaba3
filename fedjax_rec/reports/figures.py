"""What all plots share: the blank figure, legends that cover nothing, and readable axes."""

import io
import math
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from .tables import escaped

_INCHES_A_LETTER = 0.07
_BELOW: Any = "outside lower center"  # matplotlib's annotations lack it


class _Figure(Figure):
    """A figure outside pyplot, so that it needs no screen and changes no global state. Notebooks show it."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def panels(count: int, title: str, protocol: str = "strict") -> tuple[Figure, np.ndarray]:
    """A figure with a row of `count` axes."""
    figure = _Figure(figsize=(max(4.0 * count, 6.4), 3.8), dpi=110, layout="constrained")
    figure.suptitle(plain(title) + ("\nprotocol published: leaks the held-out items" if protocol != "strict" else ""))
    axes = figure.subplots(1, count, squeeze=False)[0]
    for axis in axes:
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def legend_below(figure: Figure) -> None:
    """One legend under the panels, where it covers nothing. The figure grows to make room."""
    entries: dict[str, Artist] = {}
    for axis in figure.axes:
        handles, labels = axis.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if not entries:
        return
    width, height = figure.get_size_inches()
    columns = min(len(entries), max(int(width / (_INCHES_A_LETTER * max(map(len, entries)) + 0.7)), 1))
    figure.set_size_inches(width, height + 0.22 * math.ceil(len(entries) / columns))
    figure.legend(list(entries.values()), list(entries), loc=_BELOW, ncols=columns, frameon=False, fontsize="small")


def legend_above(axis: Axes) -> None:
    """A legend of one panel's own, in the place of its title."""
    longest = max(map(len, axis.get_legend_handles_labels()[1]), default=0)
    axis.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=2 if longest < 25 else 1,
        frameon=False,
        fontsize="small",
        columnspacing=1,
    )


def round_axis(axis: Axes) -> None:
    """Label the horizontal axis as rounds, with ticks at whole numbers."""
    axis.set(xlabel="round")
    axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def log_axis(axis: Axis, unit: str = "") -> None:
    """Short labels for a logarithmic axis, which never overprint: at 1, 2 and 5 if it is short, or else at decades."""
    low, high = sorted(axis.get_view_interval())
    decades = math.log10(high / low) if low > 0 else math.inf
    axis.set_major_locator(
        MaxNLocator(4) if decades < 0.7 else LogLocator(subs=(1, 2, 5) if decades < 2 else (1,), numticks=7)
    )
    axis.set_major_formatter(EngFormatter(unit) if unit else FormatStrFormatter("%g"))
    axis.set_minor_formatter(NullFormatter())


def plain(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return escaped(str(text)).replace("$", r"\$")
