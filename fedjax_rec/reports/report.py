"""What every report shares: it is a table and some notes, in a terminal and in a notebook."""

import html
from typing import TYPE_CHECKING, TypeAlias

import pandas as pd

if TYPE_CHECKING:
    import matplotlib.figure

Figure: TypeAlias = "matplotlib.figure.Figure"  # matplotlib is slow to import, so each `plot` imports it when called
TableAndNotes = tuple[pd.DataFrame, list[str]]


class Report:
    def heading(self) -> str:
        return ""

    def as_text(self) -> TableAndNotes:
        raise NotImplementedError

    def __repr__(self) -> str:
        text, notes = self.as_text()
        return "\n".join(filter(None, [self.heading(), text.to_string(index=False) if len(text) else "", *notes]))

    def _repr_html_(self) -> str:
        return as_html(self.heading(), *self.as_text())


def as_html(heading: str, text: pd.DataFrame, notes: list[str]) -> str:
    lines = "<br>".join(map(html.escape, notes))
    with pd.option_context("display.max_colwidth", None):
        table = text.to_html(index=False, border=0) if len(text) else ""
    return f"<p><b>{html.escape(heading)}</b></p>{table}<p>{lines}</p>"
