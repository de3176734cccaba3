"""A paper's table, with a row for each method and a column for each data set and metric, in three formats."""

from dataclasses import asdict, dataclass
from itertools import groupby

import numpy as np
import pandas as pd

from .tables import latex_row, latex_table, latex_text, markdown_table, markdown_text, to_csv

_WORDS = {"hr": "HR", "ndcg": "NDCG", "mrr": "MRR", "er": "ER", "rmse": "RMSE", "mae": "MAE"}


@dataclass(frozen=True)
class Cell:
    text: str
    value: float = np.nan
    spread: float = np.nan
    place: int = 0  # in its column, from 1; 0 if it does not compete
    p: float = np.nan  # against the best, corrected
    worse: bool = False
    seeds: int = 0  # those in the mean
    diverged: int = 0  # those left out of it
    protocol: str = ""


def header_of(metric: str) -> str:
    """`full_ndcg@10` as Full NDCG@10."""
    name, at, k = metric.partition("@")
    words = " ".join(_WORDS.get(word, word) for word in name.split("_"))
    return words[:1].upper() + words[1:] + at + k


def plain_table(cells: pd.DataFrame) -> pd.DataFrame:
    text = cells.map(lambda cell: cell.text + (" †" if cell.worse else ""))
    return text.set_axis([" ".join(column) for column in cells.columns], axis=1).reset_index(names="Method")


def as_markdown(cells: pd.DataFrame, notes: list[str]) -> str:
    def shown(cell: Cell) -> str:
        return {1: "**{}**", 2: "<u>{}</u>"}.get(cell.place, "{}").format(cell.text) + (" †" if cell.worse else "")

    header = ["Method", *(markdown_text(" ".join(column)) for column in cells.columns)]
    rows = [[markdown_text(label), *map(shown, row)] for label, row in cells.iterrows()]
    return markdown_table(header, rows, [" ".join(notes)])


def as_csv(cells: pd.DataFrame, notes: list[str]) -> str:
    """A line for each cell, with its numbers unrounded."""
    rows = [
        {"method": label, "data": data, "metric": metric} | asdict(cell)
        for label, row in cells.iterrows()
        for (data, metric), cell in row.items()
        if cell.text
    ]
    return to_csv(pd.DataFrame(rows).drop(columns=["text", "worse"]).rename(columns={"value": "mean"}))


def as_latex(cells: pd.DataFrame, notes: list[str]) -> str:
    def shown(cell: Cell) -> str:
        mean, _, rest = cell.text.partition(" ")
        mean = {1: r"\textbf{%s}", 2: r"\underline{%s}"}.get(cell.place, "%s") % mean
        return mean + (rf" {{\scriptsize {latex_text(rest)}}}" if rest else "") + (r"$^\dagger$" if cell.worse else "")

    spans = [""]
    rules = ""
    first = 2
    for data, columns in groupby(data for data, _ in cells.columns):
        count = len(list(columns))
        spans.append(rf"\multicolumn{{{count}}}{{c}}{{{latex_text(data)}}}")
        rules += rf"\cmidrule(lr){{{first}-{first + count - 1}}}"
        first += count
    header = ["Method", *(latex_text(metric) for _, metric in cells.columns)]
    rows = [[latex_text(label), *map(shown, row)] for label, row in cells.iterrows()]
    return latex_table(header, rows, notes, above=f"{latex_row(spans)}\n{rules}\n")
