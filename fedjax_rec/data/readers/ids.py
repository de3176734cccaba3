"""Ids are text and stay as they are. These notes point out those that were perhaps not meant so."""

from collections.abc import Iterator

from ..split import CHECK, Log
from .looks import FORMATTED

_NO_ID = r"#?n/?a|<na>|nan|null|none|nil|\\n|\?|-|unknown|undefined"


def id_notes(log: Log) -> Iterator[str]:
    for role, column in (("user", log.users), ("item", log.items)):
        ids = column.categories[~column.categories.str.isdecimal()]
        if len(odd := ids[ids.str.fullmatch(FORMATTED)]):
            yield f"{len(odd):,} {role} ids such as {odd[0]!r} look like formatted numbers; they stay as text"
        folded = ids.str.normalize("NFKC").str.lower()
        if missing := list(ids[folded.str.fullmatch(_NO_ID)]):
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
