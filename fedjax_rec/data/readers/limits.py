"""How large an input may be. MovieLens 32M has 32 million rows in 0.9 GB."""

import zipfile
from typing import IO, Any

from fedjax_rec.errors import InputError

LONGEST_LINE = 2**24
LIMITS = {
    "rows": 100_000_000,
    "characters in a line": LONGEST_LINE,
    "bytes when unpacked": 4 * 10**9,
    # These are read as Python objects.
    "cells": 20_000_000,
    "rows in a sheet": 2**20,
    "characters in a JSON array": 2**28,
    # Of a table of features.
    "feature values": 200_000_000,
    "listed features for one id": 10_000,
}


def check_limit(name: object, what: str, count: Any) -> None:
    if count > LIMITS[what]:
        raise InputError(f"{name} has more than {LIMITS[what]:,} {what}, which is the limit.")


def small_archive(name: object, stream: IO[bytes]) -> zipfile.ZipFile:
    """It is checked by the sizes that it states, past which `zipfile` reads nothing."""
    archive = zipfile.ZipFile(stream)
    check_limit(name, "bytes when unpacked", sum(member.file_size for member in archive.infolist()))
    return archive
