"""Which files hold the data that a path names: one file, or the files of an existing split."""

import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fedjax_rec.data.readers.text import File, reading
from fedjax_rec.data.split import TEST, TRAIN, VALIDATION
from fedjax_rec.errors import InputError, nearest

_PART_NAMES = {"train": TRAIN, "val": VALIDATION, "valid": VALIDATION, "validation": VALIDATION, "test": TEST}
_PART = re.compile(rf"(?<![^._-])({'|'.join(_PART_NAMES)})(?![^._-])", re.IGNORECASE)
_NO_DATA = re.compile(r"\.|__MACOSX|readme|licen[cs]e|checksums", re.IGNORECASE)
_USUAL_FILES = re.compile(r"(u\.data|ratings\.\w+|user_artists\.dat|user_ratedmovies-timestamps\.dat|.*\.inter)(\.gz)?")
CANDIDATES_SUFFIX, IDS_SUFFIX = "negative", "ids.json"


@dataclass(frozen=True)
class Found:
    parts: dict[int, File]  # TRAIN alone, if the data is not split
    candidates: dict[int, File] = field(default_factory=dict)
    ids: File | None = None  # the text ids that an export's numbers stand for
    notes: tuple[str, ...] = ()


def find_files(path: Path, member: str) -> Found:
    """`member` is the file to read, if `path` is a folder or a zip; empty chooses."""
    is_zip = path.suffix.lower() == ".zip" and not os.path.isdir(path)
    if not (is_zip or os.path.isdir(path)):
        if member:
            raise InputError(f"data.file does not apply to {path}, which is neither a folder nor a zip.")
        if not os.path.isfile(path):
            raise InputError(f"{path} is not a regular file. It is read twice, so save a pipe's output first.")
        return _split_around(path, _listing(path.parent, 0) if _PART.search(path.name) else [])

    with reading(path):
        files = _listing(zipfile.Path(path), 3) if is_zip else _listing(path, 0)
    names = [str(file).removeprefix(os.path.join(path, "")) for file in files]
    if member:
        chosen = [file for file, name in zip(files, names, strict=True) if member in (name, file.name)]
        if not chosen:
            raise InputError(f"{path} has no file {member!r}. {nearest(member, names)}")
    else:
        splits = [file for file in files if _part(file) == TRAIN and len(_split_around(file, files).parts) > 1]
        chosen = splits or [file for file in files if _USUAL_FILES.fullmatch(file.name)] or files
    if len(chosen) != 1:
        listed = f"its files are {', '.join(names[:20])}. Name one with data.file" if names else "it has no files"
        raise InputError(f"{path} is a {'zip' if is_zip else 'folder'}, and {listed}.")
    found = _split_around(chosen[0], files)
    return found if len(found.parts) > 1 else Found(found.parts, notes=(f"read {chosen[0].name}",))


def _listing(folder: File, depth: int) -> list[File]:
    def walk(folder: File, depth: int) -> Iterator[File]:
        for entry in folder.iterdir():
            if not _NO_DATA.match(entry.name):
                yield from [entry] if entry.is_file() else walk(entry, depth - 1) if depth else []

    with reading(folder):
        return sorted(walk(folder, depth), key=str)


def _part(file: File) -> int | None:
    names = _PART.findall(file.name)
    return _PART_NAMES[names[-1].lower()] if names else None


def _pattern(file: File) -> str:
    """The file's path with its part's name left out: the same for all the files of one split."""
    *_, last = _PART.finditer(file.name)
    return f"{file.parent}/{file.name[: last.start()]}\0{file.name[last.end() :]}"


def _split_around(file: File, files: list[File]) -> Found:
    """The split that `file` is a part of, or else that file alone."""
    if _part(file) is None:
        return Found({TRAIN: file})
    pattern = _pattern(file).replace(f"\0.{CANDIDATES_SUFFIX}", "\0.rating")
    named = {(_pattern(other), _part(other), str(other)): other for other in files if _part(other) is not None}

    def matching(pattern: str) -> dict[int, File]:
        found = {
            part: [f for key, f in named.items() if key[:2] == (pattern, part)] for part in (TRAIN, VALIDATION, TEST)
        }
        for twins in (twins for twins in found.values() if len(twins) > 1):
            raise InputError(f"{twins[0]} and {twins[1].name} are the same part of one split. Move one away.")
        return {part: twins[0] for part, twins in found.items() if twins}

    parts = matching(pattern)
    if TRAIN not in parts or TEST not in parts:
        return Found({TRAIN: file})
    if "\0.rating" not in pattern:
        return Found(parts)
    candidates = matching(pattern.replace("\0.rating", f"\0.{CANDIDATES_SUFFIX}"))
    ids = [other for other in files if f"{other.parent}/{other.name}" == pattern.partition("\0")[0] + IDS_SUFFIX]
    return Found(parts, {part: f for part, f in candidates.items() if part != TRAIN}, ids[0] if ids else None)
