"""What the user has put in a run's folder. It is not ours to delete, and it may hold what is to be forgotten."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedjax_rec.errors import InputError
from fedjax_rec.runs.replacing import COMMITTED, STAGED, own_files
from fedjax_rec.runs.training.journal import CHECKPOINTS
from fedjax_rec.storage import LOCK, checkpoints

_MOST_BYTES = 2**24
_OF_A_FILE_BROWSER = (".DS_Store", "Thumbs.db", "desktop.ini")


def check_other_files(folder: Path, ids: Sequence[str]) -> None:
    """Raise `InputError` for a file that is not the run's, unless it is text in which none of the `ids` stands."""
    named = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, ids))})(?!\w)")
    own = own_files(folder)
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if parts[0] in (STAGED, COMMITTED, LOCK) or path.name in _OF_A_FILE_BROWSER:
            continue
        if path.is_symlink():
            reason = "is a link, and what it points to would stay"
        elif path.is_dir() or path in own or (parts[0] == CHECKPOINTS and any(map(checkpoints.is_own, parts[2:3]))):
            continue
        elif parts[0] == CHECKPOINTS or _may_hold(path, named):
            reason = "is not the run's own, and may hold their data"
        else:
            continue
        raise InputError(f"{path} {reason}. Move it out of the folder first. Nothing was erased.")


def _may_hold(file: Path, named: re.Pattern[str]) -> bool:
    if not file.is_file() or file.stat().st_size > _MOST_BYTES:
        return True
    try:
        text = file.read_text("utf-8")
    except (OSError, UnicodeError):
        return True
    return "\0" in text or bool(named.search(text))
