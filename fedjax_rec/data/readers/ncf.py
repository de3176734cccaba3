"""What NCF's layout has beside its two tables: a line of candidates for each held-out item."""

import json
import re
from dataclasses import replace

import pandas as pd

from fedjax_rec.errors import InputError

from ..split import Log
from .text import File, Text, reading

_PAIR = re.compile(r"""\s*"?\(\s*([^,()\s]+)\s*,\s*([^,()\s]+)\s*\)"?(.*)""")


def read_candidates(text: Text, held_out: Log | None) -> Log:
    """Lines such as `(user,item) 12 7 90`, as a log of (user, candidate) pairs. They must fit the held-out pairs."""
    pairs = set(zip(held_out.users, held_out.items, strict=True) if held_out else ())
    lists: dict[str, list[str]] = {}
    for number, line in enumerate(text.lines(), 1):
        if not line.strip():
            continue
        where = f"{text.name}, line {number}"
        if not (found := _PAIR.fullmatch(line)):
            raise InputError(f"{where}: candidates must follow a pair, as in (0,25) 1064 174.")
        user, item, others = found.groups()
        if (user, item) not in pairs:
            raise InputError(f"{where}: ({user},{item}) is not held out in the .rating file beside it.")
        if lists.setdefault(user, others.split()) != others.split():
            raise InputError(f"{where}: user {user!r} has a second, different list of candidates.")
    if missing := {user for user, _ in pairs} - lists.keys():
        raise InputError(f"{text.name} has no line for user {min(missing)!r}, who has a held-out item.")
    candidates = pd.Series(lists, dtype=object).explode().dropna()
    return Log(pd.Categorical(candidates.index), pd.Categorical(candidates))


def with_text_ids(log: Log, file: File) -> Log:
    """An exported log with the ids that its numbers stand for."""

    def renamed(log: Log) -> Log:
        return replace(
            log,
            users=log.users.rename_categories(lambda number: str(ids["users"][int(number)])),
            items=log.items.rename_categories(lambda number: str(ids["items"][int(number)])),
            candidates={part: renamed(x) for part, x in log.candidates.items()},
        )

    with reading(file, " as one id for each number in the files beside it"):
        ids = json.loads(file.read_bytes())
        return replace(renamed(log), notes=(*log.notes, f"ids from {file.name}"))
