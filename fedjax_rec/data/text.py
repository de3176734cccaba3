"""A text file, plain or gzipped, as a string."""

import gzip
import zlib
from pathlib import Path

from fedjax_rec.errors import InputError


def read_text(path: Path, encoding: str) -> str:
    """The file's text, with newlines as `\\n` and no byte-order mark."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            text = file.read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text. If it is text in another encoding, name that with "
            "data.encoding (such as cp1252 or utf-16)."
        ) from error
    except LookupError as error:
        raise InputError(f"data.encoding={encoding!r} is not a known text encoding.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes: it is binary, or needs data.encoding (such as utf-16).")
    return text
