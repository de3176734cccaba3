"""The one style of all plots: a paper's widths and type, series that differ without colour, and labels in words."""

import io
import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from .paper import header_of
from .tables import escaped

COLUMN = 3.4  # inches, in a paper of two columns
PAGE = 7.0
_HEIGHT = 2.5
_POINTS = 8
_SMALL = 7
_INCHES_A_LETTER = 0.062
_INCHES_A_LINE = 0.16
_BELOW: Any = "outside lower center"  # matplotlib's annotations lack it
# Okabe and Ito's colours. The three lists differ in length, so that no two of 210 series are alike.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_DASHES = "-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1))
_MARKERS = "os^Dvx"
BASELINE: dict[str, Any] = {"color": "grey", "linestyle": (0, (6, 3)), "linewidth": 0.8}
_WORDS = {
    "data.source": "data",
    "data.clients": "clients",
    "data.silos": "silos",
    "data.silo_alpha": "Dirichlet α of the silos",
    "model.dim": "embedding size",
    "participation": "share of clients in a round",
    "sam.rho_shared": "shared SAM radius",
    "sam.rho_private": "private SAM radius",
    "privacy.epsilon": "ε a round",
    "privacy.epsilon_total": "total ε",
    "privacy.noise": "noise scale",
    "privacy.clip": "clipping norm",
    "epsilon_per_round": "ε a round",
    "epsilon_total": "total ε",
    "round_s": "seconds a round",
    "bytes_upload_per_client": "bytes in an upload",
    "validation": "validation score",
}
_SHORT_FOR = {"lr": "learning rate", "admm": "ADMM", "als": "ALS", "sam": "SAM", "mu": "μ", "alpha": "α"}


class _Figure(Figure):
    """A figure outside pyplot, so that it needs no screen and changes no global state. Notebooks show it."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        # Publishers refuse matplotlib's usual Type 3 fonts. Type 42 is TrueType.
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


class _Axes(Axes):
    def set_title(self, label: str, *arguments: Any, **options: Any) -> Any:
        options.setdefault("fontsize", _POINTS)
        return super().set_title(label, *arguments, **options)


def panels(count: int, title: str, protocol: str = "strict") -> tuple[Figure, np.ndarray]:
    """A figure of `count` axes. One is as wide as a column, and more fill rows of up to three across a page."""
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    width = COLUMN if count == 1 else PAGE
    figure = _Figure(figsize=(width, _HEIGHT * rows), dpi=150, layout="constrained")
    lines = [title, *(["protocol published: leaks the held-out items"] if protocol != "strict" else [])]
    wrapped = (textwrap.fill(escaped(line), int(width / _INCHES_A_LETTER)) for line in lines)
    figure.suptitle("\n".join(wrapped).replace("$", r"\$"), fontsize=_POINTS)
    axes = np.empty(count, object)
    for i in range(count):
        axes[i] = axis = figure.add_subplot(rows, columns, i + 1, axes_class=_Axes)
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
        axis.set_prop_cycle(color=_COLOURS * len(_DASHES), linestyle=_DASHES * len(_COLOURS))
        small_type(axis)
    return figure, axes


def small_type(axis: Axes) -> None:
    axis.tick_params(which="both", labelsize=_SMALL)
    for side in (axis.xaxis, axis.yaxis):
        side.label.set_fontsize(_POINTS)
        side.get_offset_text().set_fontsize(_SMALL)


def series(number: int, points: int = 1) -> dict[str, Any]:
    """The style of one of several lines. Its markers are hollow, and on a long line they take turns with others'."""
    every = math.ceil(points / 10)
    return {
        "color": _COLOURS[number % len(_COLOURS)],
        "linestyle": _DASHES[number % len(_DASHES)],
        "linewidth": 1.1,
        "marker": _MARKERS[number % len(_MARKERS)],
        "markersize": 4,
        "markeredgewidth": 0.8,
        "fillstyle": "none",
        "markevery": (number % max(every, 1), max(every, 1)),
    }


def in_words(name: str) -> str:
    """A key, a metric or a column, as an axis or a legend should call it."""
    if "@" in name or name in ("rmse", "mae"):
        return header_of(name).replace("Full", "full")
    return _WORDS.get(name) or " ".join(_SHORT_FOR.get(word, word) for word in name.replace(".", "_").split("_"))


def setting_in_words(setting: Mapping[str, Any]) -> str:
    """Some keys' values. A name needs no key."""
    bare = "name", "method", "data.source"
    return ", ".join(str(x) if key in bare else f"{in_words(key)} {x}" for key, x in setting.items())


def legend_below(figure: Figure) -> None:
    """One legend under the panels, where it covers nothing. The figure grows to make room."""
    entries: dict[str, Artist] = {}
    for axis in figure.axes:
        handles, labels = axis.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if not entries:
        return
    width, height = figure.get_size_inches()
    entries = {textwrap.fill(label, int((width - 0.6) / _INCHES_A_LETTER)): x for label, x in entries.items()}
    lines = sum(label.count("\n") for label in entries)
    columns = min(len(entries), max(int(width / (_INCHES_A_LETTER * max(map(len, entries)) + 0.55)), 1))
    figure.set_size_inches(width, height + _INCHES_A_LINE * (math.ceil(len(entries) / columns) + lines))
    figure.legend(
        list(entries.values()),
        list(entries),
        loc=_BELOW,
        ncols=columns,
        frameon=False,
        fontsize=_SMALL,
        handlelength=3,
        columnspacing=1,
    )


def legend_above(axis: Axes) -> None:
    """A legend of one panel's own, in the place of its title. The figure grows to make room."""
    labels = axis.get_legend_handles_labels()[1]
    figure: Any = axis.figure
    figure.set_figheight(max(figure.get_figheight(), _HEIGHT + _INCHES_A_LINE * len(labels)))
    axis.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        frameon=False,
        fontsize=_SMALL,
        handlelength=3,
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
