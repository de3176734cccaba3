"""How large an input may be. MovieLens 32M has 32 million rows in 0.9 GB."""

import zipfile

from fedjax_rec.errors import InputError

LIMITS = {"rows": 100_000_000, "characters in a line": 2**24, "bytes when unpacked": 4 * 10**9}
_MOST_CELLS = 20_000_000  # of a spreadsheet, each of which is read as a Python object


def check_limit(name: object, what: str, count: int) -> None:
    most = min(_MOST_CELLS, LIMITS["rows"]) if what == "cells" else LIMITS[what]
    if count > most:
        raise InputError(f"{name} has more than {most:,} {what}, which is the limit.")


def check_archive(name: object, archive: zipfile.ZipFile) -> None:
    """By the sizes that it states, past which `zipfile` reads nothing."""
    check_limit(name, "bytes when unpacked", sum(member.file_size for member in archive.infolist()))
