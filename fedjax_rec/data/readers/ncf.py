"""What NCF's layout has beside its two tables: a line of candidates for each held-out item."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError

from ..split import Log
from .text import File, Text, reading

_PAIR = re.compile(r"""\s*"?\(\s*([^,()\s]+)\s*,\s*([^,()\s]+)\s*\)"?(.*)""")


def read_candidates(text: Text, held_out: Log | None) -> Log:
    """Lines such as `(user,item) 12 7 90`, as a log of (user, candidate) pairs. They must fit the held-out pairs."""
    pairs = set(zip(held_out.users, held_out.items, strict=True)) if held_out else set()
    lists: dict[str, list[str]] = {}
    for first, block in text.blocks():
        for number, line in enumerate(block.split("\n"), first):
            if not line.strip():
                continue
            where = f"{text.name}, line {number}"
            found = _PAIR.fullmatch(line)
            if not found:
                raise InputError(f"{where}: candidates must follow a pair, as in (0,25) 1064 174.")
            if found.group(1, 2) not in pairs:
                raise InputError(f"{where}: ({found[1]},{found[2]}) is not held out in the .rating file beside it.")
            if lists.setdefault(found[1], found[3].split()) != found[3].split():
                raise InputError(f"{where}: user {found[1]!r} has a second, different list of candidates.")
    if missing := {user for user, _ in pairs} - lists.keys():
        raise InputError(f"{text.name} has no line for user {min(missing)!r}, who has a held-out item.")
    users = np.repeat(np.array(list(lists), object), [len(items) for items in lists.values()])
    return Log(pd.Categorical(users), pd.Categorical(np.array([x for items in lists.values() for x in items], object)))


def with_text_ids(log: Log, file: File) -> Log:
    """An exported log with the ids that its numbers stand for."""
    with reading(file):
        content = file.read_bytes()

    def renamed(log: Log, ids: dict[str, list[str]]) -> Log:
        users, items = (
            column.rename_categories([str(ids[role][int(number)]) for number in column.categories])
            for role, column in (("users", log.users), ("items", log.items))
        )
        return replace(
            log, users=users, items=items, candidates={p: renamed(x, ids) for p, x in log.candidates.items()}
        )

    try:
        return replace(renamed(log, json.loads(content)), notes=(*log.notes, f"ids from {file.name}"))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{file} does not give one id for each number in the files beside it.") from error
