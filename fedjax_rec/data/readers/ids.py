"""Ids are text and stay as they are. These notes point out those that were perhaps not meant so."""

from collections.abc import Iterator

import pandas as pd

from ..split import CHECK, Log
from .looks import FORMATTED

_NO_ID = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "\\n", "?", "-", "unknown", "undefined")


def id_notes(log: Log) -> Iterator[str]:
    for role, column in (("user", log.users), ("item", log.items)):
        ids = column.categories.astype(str)
        ids = ids[~ids.str.isdecimal()]
        if len(formatted := ids[ids.str.fullmatch(FORMATTED)]):
            count = len(formatted)
            example = formatted[0]
            yield f"{count:,} {role} ids such as {example!r} look like formatted numbers; they stay as text"
        folded = _folded(ids)
        if missing := list(ids[folded.isin(_NO_ID)]):
            yield (
                f"{CHECK}the {role} {missing[0]!r} may stand for a missing id, and has {column.isin(missing).sum():,} "
                f"rows. data.missing={','.join(missing)} drops them"
            )
        if (twins := folded.duplicated(keep=False)).any():
            first, second = ids[folded == folded[twins][0]][:2]
            yield (
                f"{CHECK}{twins.sum():,} {role} ids such as {first!a} and {second!a} differ only in case, Unicode form "
                "or a kind of space; they stay apart"
            )


def _folded(ids: pd.Index) -> pd.Index:
    plain = ~ids.str.contains(r"[^\x00-\x7f]")
    return (ids if plain.all() else ids.str.normalize("NFKC")).str.lower()
