"""Tables and lines on the terminal. Text is never read as markup."""

from collections.abc import Sequence
from pathlib import Path

import jax
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedjax_rec.runs.result import Result


def printable(text: object) -> Text:
    """Text with its control characters spelt out, so that a file cannot steer the terminal."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text)))


def say(text: object, style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr).print(printable(text), style=style, soft_wrap=True)


def show_table(frame: pd.DataFrame) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for name in frame.columns:
        table.add_column(printable(name), overflow="fold")
    for row in frame.itertuples(index=False):
        table.add_row(*map(printable, row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def show_result(result: Result, out: Path | None, findings: Sequence[str] = ()) -> None:
    if jax.process_index() > 0:
        return
    say(result.title(), "bold")
    show_table(result.table().reset_index(names="metric"))
    say("± is the standard error over users. full_ ranks the whole catalogue; the others, 99 sampled items.")
    for note in (*result.notes(), *result.details()):
        say(note)
    for finding in findings:
        say(finding, "bold")
    _say_where(out)


def show_report(text: pd.DataFrame, notes: Sequence[str], out: Path | None) -> None:
    if jax.process_index() > 0:
        return
    show_table(text)
    for note in notes:
        say(note)
    _say_where(out)


def _say_where(out: Path | None) -> None:
    say(f"Saved in {out}." if out else "Nothing was saved: --out DIR keeps the tables and the plots.")
