"""Open a file, which may be compressed or in a zip, and refuse an input that is too large."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from fedjax_rec.errors import InputError

File = Path | zipfile.Path
BLOCK = 2**18  # characters, which stay in the cache
SAMPLE = 200  # the first rows, in which the header and the columns are found
_UNPACK: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
LONGEST_LINE = 2**24
# MovieLens 32M has 32 million rows in 0.9 GB.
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


@contextmanager
def reading(file: object, as_what: str = "") -> Iterator[None]:
    """Libraries raise errors of every type for a damaged file. Each is the user's to mend."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read {file}{as_what}: {getattr(error, 'strerror', None) or error}.") from error


@contextmanager
def opened(file: File, as_what: str = "") -> Iterator[Any]:
    with reading(file, as_what), file.open("rb") as stream:
        yield stream


class Text:
    """Making one passes over the file in constant memory, so what is past a limit is refused before it is parsed."""

    def __init__(self, file: File, encoding: str) -> None:
        self.name = str(file)
        self._file = file
        self._encoding = encoding
        self.characters = 0
        self.length = 0  # in lines
        if isinstance(file, Path):
            check_limit(file, "bytes when unpacked", file.stat().st_size)
        for block in self.blocks():
            self.characters += len(block)
            self.length += block.count("\n", 0, -1) + 1
            check_limit(file, "characters in a line", len(block) - block.rfind("\n", 0, -1) - 2)
            check_limit(file, "bytes when unpacked", self.characters)
            check_limit(file, "rows", self.length)
        self.sample = list(islice(self.lines(), SAMPLE))

    def blocks(self, newline: str | None = None) -> Iterator[str]:
        """Of whole lines. `newline` is as for `open`."""
        unpack = _UNPACK.get(self._file.suffix.lower(), io.BufferedReader)
        encoding = "utf-8-sig" if self._encoding.lower() in ("utf-8", "utf8") else self._encoding
        with opened(self._file) as stream:
            try:
                text = io.TextIOWrapper(unpack(stream), encoding, newline=newline)
                while block := text.read(BLOCK) + text.readline(LONGEST_LINE + 1):
                    if "\0" in block:
                        raise UnicodeError
                    yield block
            except (UnicodeError, LookupError) as error:
                raise InputError(
                    f"{self.name} is not {self._encoding} text. If it is text in another encoding, name that with "
                    "data.encoding (such as cp1252 or utf-16). Other formats go by their ending: .gz, .bz2, .xz, .zip, "
                    ".parquet, .xlsx, .npz or .mat."
                ) from error

    def lines(self) -> Iterator[str]:
        for block in self.blocks():
            yield from block.removesuffix("\n").split("\n")


def check_limit(name: object, what: str, count: Any) -> None:
    """Refuse the input `name` if it has more of `what`, a key of `LIMITS`, than is allowed."""
    if count > LIMITS[what]:
        raise InputError(f"{name} has more than {LIMITS[what]:,} {what}, which is the limit.")


def small_archive(name: object, stream: IO[bytes]) -> zipfile.ZipFile:
    """It is checked by the sizes that it states, past which `zipfile` reads nothing."""
    archive = zipfile.ZipFile(stream)
    check_limit(name, "bytes when unpacked", sum(member.file_size for member in archive.infolist()))
    return archive
