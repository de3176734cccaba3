"""Tables and lines on the terminal. Text is never read as markup."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from fedjax_rec.errors import Interrupted

if TYPE_CHECKING:
    import pandas as pd
    from rich.text import Text

    from fedjax_rec.reports import Report
    from fedjax_rec.studies.over_time.table import OverTime
    from fedjax_rec.studies.sweep.table import SweepTable


def printable(text: object) -> "Text":
    """Text with its control characters spelt out, so that a file cannot steer the terminal."""
    from rich.text import Text

    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text)))


def say(text: object, style: str = "", stderr: bool = False) -> None:
    from rich.console import Console

    Console(stderr=stderr).print(printable(text), style=style, soft_wrap=True)


def show_table(frame: "pd.DataFrame") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD)
    for name in frame.columns:
        table.add_column(printable(name), overflow="fold")
    for row in frame.itertuples(index=False):
        table.add_row(*map(printable, row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def finish(report: "Report | SweepTable | OverTime", out: Path | None, ok: bool = True) -> NoReturn:
    """Show a command's report and where it was saved, and exit with status 0 if `ok`, or else 1."""
    import jax

    if jax.process_index() == 0:
        show_report(report)
        say(f"Saved in {out}." if out else "Nothing was saved: --out DIR keeps the tables and the plots.")
    raise typer.Exit(0 if ok else 1)


def show_report(report: "Report | SweepTable | OverTime") -> None:
    from fedjax_rec.reports import Report

    if isinstance(report, Report) and report.heading():
        say(report.heading(), "bold")
    text, notes = report.as_text()
    if len(text):
        show_table(text)
    for note in notes:
        say(note)


@contextmanager
def exit_on_signal() -> Iterator[None]:
    """A run that a signal has stopped says how to go on, and exits as the shell expects."""
    try:
        yield
    except Interrupted as stop:
        say(stop, stderr=True)
        raise typer.Exit(128 + stop.number) from None
