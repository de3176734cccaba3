"""Notes tell the user how the data was read. Most are plain strings. One that code must find again is a `Note`."""

import re
from collections.abc import Iterable
from typing import Self

# The kinds of note. Each is also the text that such a note begins with.
PLAIN = ""
CHECK = "check: "  # something that the user may not have meant, which every run prints
READ = "read "  # how features or ratings were read, which a run prints if it uses them

_STORED = re.compile(rf"(?s)({CHECK}|{READ}(?=(?:\w+ features|ratings): )|)(?:((?:item|user) features|ratings): )?(.*)")


class Note(str):
    """A string such as "check: item features: 9 of the 10 items have none": a kind, a subject and the `text`."""

    text: str
    kind: str
    subject: str  # "ratings", "item features", "user features", or empty

    def __new__(cls, text: str, kind: str = PLAIN, subject: str = "") -> Self:
        note = super().__new__(cls, f"{kind}{subject}: {text}" if subject else kind + text)
        note.text = text
        note.kind = kind
        note.subject = subject
        return note


class Dropped(Note):
    """Says how many rows of a file were dropped, and why."""


def notes_from_text(texts: Iterable[str]) -> tuple[Note, ...]:
    """Recover the kinds and subjects of a stored data set's notes, which are stored as text alone."""
    parts = (_STORED.findall(text)[0] for text in texts)
    return tuple(Note(text, kind, subject) for kind, subject, text in parts)
