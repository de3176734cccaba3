"""Who is told each round's row of every run that trains, whatever started the run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fedjax_rec.errors import InputError

Row = dict[str, Any]  # of a history, with the run's `name` and `seed`
Listener = Callable[[Row], Any]
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def listening(listener: Listener | None, alone: bool = False) -> Iterator[None]:
    """A context whose runs report to `listener`. Unless it is `alone`, they report to the outer ones too."""
    if not (listener is None or callable(listener)):
        raise InputError(f"callback is a function of one round's row, not a {type(listener).__name__}.")
    before = _listeners.set((*(() if alone else _listeners.get()), *([] if listener is None else [listener])))
    try:
        yield
    finally:
        _listeners.reset(before)


@contextmanager
def renaming(name: str) -> Iterator[None]:
    """A context whose runs all have this name."""
    outer = _listeners.get()
    with listening(lambda row: [listener(row | {"name": name}) for listener in outer], alone=True):
        yield


def report(rows: list[Row], **run: Any) -> None:
    for listener in _listeners.get():
        for row in rows:
            listener(row | run)
