"""Which files hold the data that a path names: one file, or the files of an existing split."""

import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from fedjax_rec.errors import InputError, nearest

from ..split import CHECK, TEST, TRAIN, VALIDATION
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
_MOST_NAMED = 12


@dataclass(frozen=True)
class Found:
    subsets: dict[int, File]  # TRAIN alone, if the data is not split
    candidates: dict[int, File] = field(default_factory=dict)
    ids: File | None = None  # the text ids that an export's numbers stand for
    notes: tuple[str, ...] = ()
    inner: str = ""  # the sheet or the variable to read in each file

    def files(self) -> list[File]:
        return [*self.subsets.values(), *self.candidates.values(), *([self.ids] if self.ids else [])]


class _Part(NamedTuple):
    part: int
    kind: int  # of its name
    pattern: str  # the file's path without that name: the same for all the files of one split


def find_files(path: Path, member: str) -> Found:
    """`member` is the file to read in a folder or a zip, or else a sheet or a variable; empty chooses."""
    is_zip = path.suffix.lower() == ".zip" and not os.path.isdir(path)
    if not (is_zip or os.path.isdir(path)):
        if member and path.suffix.lower() not in (".xlsx", ".mat"):
            raise InputError(f"data.file does not apply to {path}, which is neither a folder nor a zip.")
        if not os.path.isfile(path):
            raise InputError(f"{path} is not a regular file. It is read twice, so save a pipe's output first.")
        beside = _listing(path.parent, 0) if _part(path) else []
        found = _split_around(path, beside)
        return replace(
            found, notes=_left_out(found, [x for x in beside if len(found.subsets) > 1 or _part(x)]), inner=member
        )

    with reading(path):
        files = _listing(zipfile.Path(path), 3) if is_zip else _listing(path, 0)
    names = [file.at if isinstance(file, zipfile.Path) else file.name for file in files]
    if member:
        chosen = [x for x, name in zip(files, names, strict=True) if member.replace("\\", "/") in (name, x.name)]
        if not chosen:
            raise InputError(f"{path} has no file {member!r}. {nearest(member, names)}")
    else:
        chosen = _likeliest(files)
    if len(chosen) != 1:
        listed = f"its files are {', '.join(names[:20])}. Name one with data.file" if names else "it has no files"
        raise InputError(f"{path} is a {'zip' if is_zip else 'folder'}, and {listed}.")
    found = _split_around(chosen[0], files)
    read = () if len(found.subsets) > 1 else (f"read {chosen[0].name}",)
    return replace(found, notes=(*read, *_left_out(found, files)))


def _likeliest(files: list[File]) -> list[File]:
    """The training files of splits called train and test; or the files of usual names; or those of other splits."""
    splits = [_split_around(file, files) for file in files if (name := _part(file)) and name.part == TRAIN]
    splits = list({str(found.subsets[TRAIN]): found for found in splits if len(found.subsets) > 1}.values())
    plain = [
        x for x in splits if not any(name.kind for name in map(_part, (x.subsets[TRAIN], x.subsets[TEST])) if name)
    ]
    in_splits = {str(file) for found in splits for file in found.files()}
    usual = [file for file in files if _USUAL_FILES.fullmatch(file.name) and str(file) not in in_splits]
    return [x.subsets[TRAIN] for x in plain] or usual or [x.subsets[TRAIN] for x in splits] or files


def _left_out(found: Found, files: list[File]) -> tuple[str, ...]:
    """A note that names the files which are not read. It asks for a check if one may be a part of the split."""
    read = set(map(str, found.files()))
    others = sorted((file for file in files if str(file) not in read), key=lambda file: _part(file) is None)
    if not others:
        return ()
    first = found.subsets[TRAIN]
    doubt = _part(first) and any(_part(file) or Path(file.name).suffix == Path(first.name).suffix for file in others)
    more = f" and {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
    return (f"{CHECK if doubt else ''}files not read: {', '.join(file.name for file in others[:_MOST_NAMED])}{more}",)


def _listing(folder: File, depth: int) -> list[File]:
    def walk(folder: File, depth: int) -> Iterator[File]:
        for entry in folder.iterdir():
            if not _NO_DATA.match(entry.name):
                yield from [entry] if entry.is_file() else walk(entry, depth - 1) if depth else []

    with reading(folder):
        return sorted(walk(folder, depth), key=str)


def _part(file: File) -> _Part | None:
    """By the last word of the file's name that names a part."""
    words = list(re.finditer(r"[^._\- ]+", file.name))
    capitalised = list(re.finditer(r"(?<=[a-z0-9])[A-Z][a-z]+\d*", file.name))  # as in userTrain
    for kind, names in enumerate(_PART_NAMES):
        for word in reversed(capitalised + words if kind else words):
            for part, name in names.items():
                if re.fullmatch(name, word[0], re.IGNORECASE):
                    fold = re.sub(r"\D", "", word[0])  # train1 goes with test1
                    return _Part(
                        part, kind, f"{file.parent}/{file.name[: word.start()]}\0{fold}{file.name[word.end() :]}"
                    )
    return None


def _split_around(file: File, files: list[File]) -> Found:
    """The split that `file` is a part of, or else that file alone."""
    if (own := _part(file)) is None:
        return Found({TRAIN: file})
    pattern = own.pattern.replace(f"\0.{CANDIDATES_SUFFIX}", "\0.rating")
    named = [(name, other) for other in files if (name := _part(other))]

    def matching(pattern: str) -> dict[int, File]:
        found: dict[int, File] = {}
        for part in (TRAIN, VALIDATION, TEST):
            kinds = ([x for name, x in named if name == (part, kind, pattern)] for kind in (0, 1))
            if len(twins := next(filter(None, kinds), [])) > 1:
                raise InputError(f"{twins[0]} and {twins[1].name} are the same part of one split. Move one away.")
            found |= {part: twins[0]} if twins else {}
        return found

    subsets = matching(pattern)
    if (
        TRAIN not in subsets
        or TEST not in subsets
        or (own.kind and str(subsets[own.part]) != str(file) and pattern == own.pattern)
    ):
        return Found({TRAIN: file})
    ids = next((x for x in files if f"{x.parent}/{x.name}" == pattern.partition("\0")[0] + IDS_SUFFIX), None)
    if "\0.rating" not in pattern:
        return Found(subsets, ids=ids if "\0.inter" in pattern else None)
    candidates = matching(pattern.replace("\0.rating", f"\0.{CANDIDATES_SUFFIX}"))
    return Found(subsets, {part: x for part, x in candidates.items() if part != TRAIN}, ids)
