"""Which files hold the data that a path names: one file, or the files of an existing split."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fedjax_rec.errors import InputError

from ..holding_out import TEST, TRAIN, VALIDATION
from ..notes import CHECK, PLAIN, Note
from .text import File, reading

# The names of a split's parts. A name of the first kind wins over one of the second, in a file's name or beside it.
_PART_NAMES = (
    {TRAIN: "train", VALIDATION: "val|valid|validation", TEST: "test"},
    {
        TRAIN: r"(train|training)(set|data|mat)?\d*|trn(mat)?|tr|base",
        VALIDATION: r"(val(i|id|idation|idate)?|dev(el|elopment)?)(set|data|mat)?\d*|tune|tuning|eval|vad|va",
        TEST: r"(test|testing)(set|data|mat)?\d*|tst(mat)?|te|holdout|heldout",
    },
)
_NO_DATA = re.compile(r"\.|__MACOSX|readme|licen[cs]e|checksums", re.IGNORECASE)
_USUAL_FILES = re.compile(r"(u\.data|ratings\.\w+|user_artists\.dat|user_ratedmovies-timestamps\.dat|.*\.inter)(\.gz)?")
CANDIDATES_SUFFIX = "negative"
IDS_SUFFIX = "ids.json"


class Found(NamedTuple):
    subsets: dict[int, File]  # TRAIN alone, if the data is not split
    candidates: dict[int, File]
    ids: File | None  # the text ids that an export's numbers stand for
    notes: list[str]


class _Part(NamedTuple):
    part: int
    kind: int  # of its name
    pattern: str  # the file's path without that name: the same for all the files of one split


def find_files(path: Path, member: str) -> Found:
    """`member` is the file to read in a folder or a zip, or else a sheet or a variable; empty chooses."""
    is_zip = path.suffix.lower() == ".zip" and path.is_file()
    with reading(path):
        if is_zip or path.is_dir():
            files = list(_listing(zipfile.Path(path) if is_zip else path))
            names = {getattr(file, "at", file.name): file for file in files}
            named = [file for name, file in names.items() if member.replace("\\", "/") in (name, file.name)]
            chosen = named if member else _likeliest(files)
            if len(chosen) != 1:
                listed = ", ".join(list(names)[:20]) or "none"
                raise InputError(f"{path} is a folder or a zip, and its files are {listed}. Name one with data.file.")
            return _around(chosen[0], files)
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. It is read twice, so save a pipe's output first.")
        if member and path.suffix.lower() not in (".xlsx", ".mat"):
            raise InputError(f"data.file does not apply to {path}, which is neither a folder nor a zip.")
        return _around(path, list(_listing(path.parent)) if _part(path) else [])


def _listing(folder: Any) -> Iterator[File]:
    """A zip's files may lie in folders."""
    for entry in sorted(folder.iterdir(), key=str):
        if _NO_DATA.match(entry.name):
            continue
        if entry.is_file():
            yield entry
        elif isinstance(entry, zipfile.Path):
            yield from _listing(entry)


def _likeliest(files: list[File]) -> list[File]:
    """The training files of splits called train and test; or the files of usual names; or those of other splits."""
    trains = {x: name.kind for x in files if (name := _part(x)) and _split(name.pattern, files).get(TRAIN) is x}
    usual = [x for x in files if _USUAL_FILES.fullmatch(x.name) and not _part(x)]
    return [x for x in trains if not trains[x]] or usual or list(trains) or files


def _around(file: File, files: list[File]) -> Found:
    """The split that `file` is a part of, or that file alone. A note names the files that are left out."""
    own = _part(file)
    pattern = own.pattern.replace(f"\0.{CANDIDATES_SUFFIX}", "\0.rating") if own else ""
    subsets = _split(pattern, files) or {TRAIN: file}
    candidates = {}
    ids = None
    if len(subsets) > 1 and re.search("\0.(rating|inter)", pattern):
        ids = next((x for x in files if f"{x.parent}/{x.name}" == pattern.partition("\0")[0] + IDS_SUFFIX), None)
        candidates = _by_part(re.sub("\0.(rating|inter)", f"\0.{CANDIDATES_SUFFIX}", pattern), files)
        candidates.pop(TRAIN, None)
    read = [x.name for x in (*subsets.values(), *candidates.values(), ids) if x]
    notes = [f"{'kept the split in' if len(subsets) > 1 else 'read'} {', '.join(read)}"] if files else []
    if others := sorted((x for x in files if x.name not in read), key=lambda x: not _part(x)):
        doubt = own and any(_part(x) or x.suffix == file.suffix for x in others)
        names = [x.name for x in others]
        listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
        notes.append(Note(f"files not read: {listed}", CHECK if doubt else PLAIN))
    return Found(subsets, candidates, ids, notes)


def _part(file: File) -> _Part | None:
    """By the last word of the file's name that names a part."""
    words = list(re.finditer(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*", file.name))  # userTrain has two
    for kind, names in enumerate(_PART_NAMES):
        for word in reversed(words):
            for part, name in names.items():
                if re.fullmatch(name, word[0], re.IGNORECASE):
                    fold = re.sub(r"\D", "", word[0])  # train1 goes with test1
                    before = file.name[: word.start()]
                    return _Part(part, kind, f"{file.parent}/{before}\0{fold}{file.name[word.end() :]}")
    return None


def _by_part(pattern: str, files: list[File]) -> dict[int, File]:
    """The file of each part, in the parts' order."""
    named: dict[_Part, File] = {}
    for file in files:
        if (name := _part(file)) and name.pattern == pattern and named.setdefault(name, file) is not file:
            raise InputError(f"{named[name]} and {file.name} are the same part of one split. Move one away.")
    # Of two names for one part, the first kind comes last, and stays.
    return {name.part: named[name] for name in sorted(named, key=lambda x: (x.part, -x.kind))}


def _split(pattern: str, files: list[File]) -> dict[int, File]:
    """As `_by_part`, but nothing unless there are a training part and a test."""
    found = _by_part(pattern, files)
    return found if TRAIN in found and TEST in found else {}
