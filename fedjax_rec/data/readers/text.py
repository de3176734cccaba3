"""A text file, plain, gzipped or in a zip, in blocks of whole lines."""

import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fedjax_rec.errors import InputError

from .limits import check_limit

File = Path | zipfile.Path
BLOCK = 2**24  # characters
_SAMPLE_LINES = 200
_QUOTED_OR_RETURN = re.compile(r"""((?<![^,;|:\t \r\n])"[^"]*(?:""[^"]*)*"(?![^,;|:\t \r\n]))|\r\n?""")
# zipfile raises the last two for a password and for a compression method that it lacks.
_UNREADABLE = OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError, NotImplementedError


@contextmanager
def reading(file: object) -> Iterator[None]:
    """Report a failure to read as the user's to mend."""
    try:
        yield
    except _UNREADABLE as error:
        raise InputError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}.") from error


def read_text(path: Path) -> str:
    """A small UTF-8 file, whole."""
    with reading(path), _decoding(path, "utf-8"):
        return path.read_text("utf-8-sig")


@contextmanager
def _decoding(file: object, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{file} is not {encoding} text. If it is text in another encoding, name that with data.encoding (such as "
            "cp1252 or utf-16). Other formats go by their ending: .gz, .zip, .parquet, .xlsx, .npz or .mat."
        ) from error
    except LookupError as error:
        raise InputError(f"data.encoding={encoding!r} is not a known text encoding.") from error


class InMemory(NamedTuple):
    """UTF-8 text that stands for a file, such as a spreadsheet's sheet."""

    name: str
    content: bytes

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self.content)

    def __str__(self) -> str:
        return self.name


class Text:
    """Making one passes over the file in constant memory, so what is past a limit is refused before it is parsed."""

    def __init__(self, file: File | InMemory, encoding: str) -> None:
        self.name = str(file)
        self._file = file
        self._encoding = encoding
        if isinstance(file, Path):
            with reading(file):
                check_limit(file, "bytes when unpacked", file.stat().st_size)
        self.sample: list[str] = []  # the first lines
        blank = True
        for _, block in self.blocks():
            if "\0" in block:
                raise InputError(f"{self.name} holds NUL bytes: it is binary, or needs data.encoding (such as utf-16).")
            blank = blank and (not block or block.isspace())
            self.sample = self.sample or [
                x.replace("\r", " ") for x in block.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
            ]
        if blank:
            raise InputError(f"{self.name} is empty.")

    def blocks(self) -> Iterator[tuple[int, str]]:
        """The number of each block's first line, and its text, with newlines as `\\n` and no byte-order mark."""
        with reading(self._file), self._file.open("rb") as packed, _decoding(self._file, self._encoding):
            raw: Any = gzip.GzipFile(fileobj=packed) if self._file.name.lower().endswith(".gz") else packed
            text = io.TextIOWrapper(raw, self._encoding, newline="")
            line = 1
            while block := text.read(BLOCK):
                block += text.readline(BLOCK + 1)
                block = _with_newlines(block.removeprefix("\ufeff") if line == 1 else block)
                check_limit(self.name, "characters in a line", len(block) - block.rfind("\n", 0, -1) - 2)
                check_limit(self.name, "bytes when unpacked", raw.tell())
                yield line, block
                line += block.count("\n")
                check_limit(self.name, "rows", line - 1)


def _with_newlines(block: str) -> str:
    """Every line's end as `\\n`. A carriage return between quotation marks is part of a field, and stays."""
    if "\r" not in block:
        return block
    plain = block.replace("\r\n", "\n")
    if '"' not in block or ("\r" not in plain and len(block) - len(plain) == plain.count("\n")):
        return plain.replace("\r", "\n")
    return _QUOTED_OR_RETURN.sub(lambda found: found[1] or "\n", block)
