"""A progress bar over rounds, on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from .loop import OnRounds


@contextmanager
def round_bar(total: int, show: bool | None) -> Iterator[OnRounds]:
    """With `show=None`, the bar appears in a terminal only."""
    show = sys.stderr.isatty() if show is None else show
    if not show or jax.process_index() > 0:
        yield lambda count, row: None
        return
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("rounds,"),
        TimeRemainingColumn(compact=True),
        TextColumn("left"),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, speed_estimate_period=600) as bar:
        task = bar.add_task("compiling", total=total)
        shown: dict[str, float] = {}

        def on_rounds(count: int, row: dict[str, float]) -> None:
            shown.update(
                {name: x for name, x in row.items() if name in ("loss", "val_rmse") or name.startswith("val_hr@")}
            )
            bar.update(task, advance=count, description="  ".join(f"{name} {x:.3f}" for name, x in shown.items()))

        yield on_rounds
