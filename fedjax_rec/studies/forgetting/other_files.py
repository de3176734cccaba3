"""What the user has put in a run's folder. It is not ours to delete, and it may hold what is to be forgotten."""

import codecs
import html
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from fedjax_rec.errors import InputError
from fedjax_rec.runs.replacing import COMMITTED, STAGED, own_files
from fedjax_rec.runs.training.journal import CHECKPOINTS
from fedjax_rec.storage import LOCK, checkpoints

_MOST_BYTES = 2**24
_OF_A_FILE_BROWSER = (".DS_Store", "Thumbs.db", "desktop.ini")  # binary, but they hold only the names of files
_WORD = re.compile(r"[^\W_]+")
_ESCAPES = re.compile(r"(\\(u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|x[0-9a-fA-F]{2}|[bfnrt]))+")
_ENCODED = re.compile(r"[A-Za-z0-9+/]{65}")  # longer than a SHA-256, as base64 and hexadecimal dumps are
_LIST_OF_ONE_USER = re.compile(r'item\W+score\s|"item":.*"score":')  # as `recommend` writes it, with no user's id


class Spellings:
    """Finds ids in a text, whatever their case, Unicode form, quoting and escapes: it compares words alone."""

    def __init__(self, ids: Sequence[str]) -> None:
        self._phrases = {_words(form) for x in ids for form in (x, _unescaped(x))}

    def found_in(self, text: str) -> bool:
        """An id with no letter or digit may be in any text."""
        lengths = set(map(len, self._phrases))
        for words in map(_words, {text, _unescaped(text), _as_utf8(_unescaped(text))}):
            phrases = (words[i : i + length] for length in lengths for i in range(len(words) - length + 1))
            if not self._phrases.isdisjoint(phrases):
                return True
        return False


def check_other_files(folder: Path, ids: Sequence[str]) -> None:
    """Raise `InputError` for a file that is not the run's, unless it is plain text that shows none of the `ids`."""
    spellings = Spellings(ids)
    own = own_files(folder)
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        of_checkpoints = parts[0] == CHECKPOINTS and (path.is_dir() or any(map(checkpoints.is_own, parts[2:3])))
        if parts[0] in (STAGED, COMMITTED, LOCK):
            continue
        if path.is_symlink():
            reason = "is a link, and what it points to would stay"
        elif path in own or of_checkpoints:
            continue
        elif spellings.found_in(path.name):
            reason = "is not the run's own, and its name may show them"
        elif not path.is_dir() and _may_hold(path, spellings, to_be_deleted=parts[0] == CHECKPOINTS):
            reason = "is not the run's own, and may hold their data"
        else:
            continue
        raise InputError(f"{path} {reason}. Move it out of the folder first. Nothing was erased.")


def _may_hold(file: Path, spellings: Spellings, to_be_deleted: bool) -> bool:
    if not file.is_file() or file.stat().st_size > _MOST_BYTES:
        return True
    try:
        if file.name in _OF_A_FILE_BROWSER:
            return not to_be_deleted and spellings.found_in(file.read_text("latin-1").replace("\0", ""))
        text = file.read_text("utf-8-sig")
    except (OSError, UnicodeError):
        return True
    opaque = "\0" in text or _ENCODED.search(text) or _LIST_OF_ONE_USER.search(text[:1000])
    return to_be_deleted or bool(opaque) or spellings.found_in(text)


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def _unescaped(text: str) -> str:
    """With the escapes of JSON, Python, HTML and URLs undone."""
    text = _ESCAPES.sub(lambda found: codecs.decode(found[0], "unicode_escape"), text)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON writes some letters as two
    return unquote(html.unescape(text))


def _as_utf8(text: str) -> str:
    """What the text says if its letters stand for the bytes of UTF-8, as in `jos\\xc3\\xa9`."""
    return text.encode("latin-1", "replace").decode(errors="replace")
