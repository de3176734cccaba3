"""The one error that a user's mistake raises."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A bad file, key or value. The message names the cause; the command line prints it and exits 2.

    Examples:
        >>> try:
        ...     fr.run("fedavg")
        ... except fr.InputError as error:
        ...     print(error)
    """


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a misspelt `word`: the closest choice, or else all of them."""
    names = sorted(choices)
    close = difflib.get_close_matches(word, names, n=1, cutoff=0.5)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."
