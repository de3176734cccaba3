"""The blank figure that every plot starts from."""

import io

import numpy as np
from matplotlib.figure import Figure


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


def plain(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")
