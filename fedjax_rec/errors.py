"""The one error that a user's mistake raises, and the one that a signal does."""

import difflib
from collections.abc import Iterable

_LISTED = 30  # the most choices that a message names


class InputError(ValueError):
    """A bad file, key or value. The message names the cause; the command line prints it and exits 2.

    Examples:
        >>> try:
        ...     fr.run("fedavg")
        ... except fr.InputError as error:
        ...     print(error)
    """


class Interrupted(KeyboardInterrupt):
    """A run stopped on a signal, after saving. The message says how to go on."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a misspelt `word`: the closest few choices, or else a short list whole."""
    names = sorted(choices)
    if len(names) <= _LISTED:
        close = difflib.get_close_matches(word, names, cutoff=0.5)
    else:  # among many, something is always somewhat alike
        close = difflib.get_close_matches(word, names, cutoff=0.7)
        close = close or [name for name in names if _last_word(name) == _last_word(word)][:3]
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return f"Choose from: {', '.join(names)}." if len(names) <= _LISTED else "No known name is like it."


def _last_word(name: str) -> str:
    return name.rpartition(".")[2].lower()
