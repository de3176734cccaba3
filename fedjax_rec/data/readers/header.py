"""From the first lines of delimited text to its separator, its header and its first row."""

import csv
from collections import Counter
from dataclasses import dataclass

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from .columns import has_usual_name, is_header, is_named_as_id
from .looks import is_number, is_time

_SEPARATORS = ("::", "\t", ";", "|", ",", " ")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_HEADER_WITHIN = 10
_ONE_CHARACTER = "\x1f"


@dataclass(frozen=True)
class Dialect:
    separator: str

    @property
    def character(self) -> str:
        """The parsers take one ASCII character."""
        return self.separator if len(self.separator.encode()) == 1 else _ONE_CHARACTER

    def prepared(self, text: str) -> str:
        return text if self.character == self.separator else text.replace(self.separator, self.character)

    def fields(self, line: str) -> list[str]:
        line = self.prepared(line[: csv.field_size_limit()])
        line = line.replace("\t", " ").strip(" ") if self.separator == " " else line
        return [field.strip() for field in next(csv.reader([line], delimiter=self.character, skipinitialspace=True))]


@dataclass(frozen=True)
class Shape:
    dialect: Dialect
    start: int  # the number of lines above the first row
    names: list[str] | None
    rows: list[list[str]]  # the first few
    width: int  # the fields that a row has
    room: int  # the same, with any empty ones after them
    notes: list[str]
    indexed: bool  # whether it has pandas' header for an index and unnamed columns


def find_shape(lines: list[str], name: str, config: KeyValues) -> Shape:
    given: str = config["data.separator"]
    if set(given) & set('"\r\n\0'):
        raise InputError(f"data.separator cannot be {given!r}.")
    dialect = Dialect(_SEPARATOR_NAMES.get(given, given)) if given else _find_dialect(lines, name, config)
    rows = {i: row for i, line in enumerate(lines) if any(row := dialect.fields(line))}
    if not rows:
        raise InputError(f"{name} has no values in its first {len(lines)} lines.")
    header = next((i for i, row in rows.items() if is_header(row, config)), None)
    typical = list(rows.values())[-1] if len(rows) < 4 else _typical(list(rows.values()))
    if header is None:
        first = next((i for i, row in rows.items() if not _is_title(row, typical)), min(rows))
        header = first if _is_label_row(rows[first], [row for i, row in rows.items() if i > first]) else None
    else:  # rows of data above it mean that files were joined, and it is then dropped as a repeat
        first = next(i for i, row in rows.items() if i == header or (i < header and _is_like(row, typical)))
    start = first + (header == first)

    notes = [f"separator {dialect.separator!r}, " + ("no header" if header is None else f"header on line {header + 1}")]
    if first > min(rows):
        notes.append(f"skipped the text above line {first + 1}")
    data = [row for i, row in rows.items() if i >= start]
    top = rows[first if header is None else header]
    room = max(len(row) for row in (top, *data) if not any(row[len(top) :]))
    width = max(i + 1 for row in (top, *data) for i, field in enumerate(row[: len(top)]) if field)
    names = None if header is None or _counts_columns(top) else top[:width]
    indexed = header is not None and names is None and not top[0]
    return Shape(dialect, start, names, [(row + [""] * width)[:width] for row in data], width, room, notes, indexed)


def _find_dialect(lines: list[str], name: str, config: KeyValues) -> Dialect:
    """The first separator that finds a header; or else that cuts most lines into one number of fields, above 1."""
    lines = [line for line in lines if line.strip()]
    for dialect in map(Dialect, _SEPARATORS[:-1]):  # between spaces, a title's words might pass for a header
        if any(is_header(dialect.fields(line), config) for line in lines[:_HEADER_WITHIN]):
            return dialect
    for dialect in map(Dialect, _SEPARATORS):
        widths = Counter(len(dialect.fields(line)) for line in lines)
        if any(width > 1 and count >= len(lines) / 2 for width, count in widths.items()):
            return dialect
    raise InputError(
        f"{name} does not look like a table: no tab, comma, semicolon, bar, space or '::' cuts its lines "
        "into the same number of columns. Set data.separator, or data.layout=lists for a line a user."
    )


def _kinds(row: list[str]) -> tuple[bool | None, ...]:
    return tuple(is_number(field) if field else None for field in row)


def _typical(rows: list[list[str]]) -> list[str]:
    [(kinds, _)] = Counter(map(_kinds, rows)).most_common(1)
    return next(row for row in rows if _kinds(row) == kinds)


def _is_like(row: list[str], typical: list[str]) -> bool:
    return _kinds(row) == _kinds(typical) and any(_kinds(row))


def _is_title(row: list[str], typical: list[str]) -> bool:
    """Words that do not fill a row. A row that begins like the data is data, and if it is broken, an error."""
    filled = [field for field in row if field]
    if filled[0].startswith("#") and not typical[0].startswith("#") and len(row) != len(typical):
        return True
    if (
        is_number(filled[0])
        or _counts_columns(row)
        or (len(row), len(filled)) == (len(typical), sum(map(bool, typical)))
    ):
        return False
    return len(filled) == 1 or (bool(row[0]) and (is_number(typical[0]) or not any(map(is_number, row))))


def _counts_columns(row: list[str]) -> bool:
    """Whether a row is 0, 1, 2, ..., the header that pandas writes for unnamed columns."""
    numbers = row[not row[0] : -1 if not row[-1] else None]
    return len(numbers) > 1 and numbers == [str(i) for i in range(len(numbers))]


def _is_label_row(first: list[str], rest: list[list[str]]) -> bool:
    """Whether `first` has only words, which name ids or stand above numbers or times; or is pandas' numbers."""
    if _counts_columns(first):
        return not first[0] or any(map(is_time, rest[0] if rest else []))
    if any(is_number(field) or is_time(field) for field in first):
        return False
    columns = list(zip(*rest, strict=False))
    if any(all(is_number(field) or is_time(field) for field in column) for column in columns):
        return True
    # Above columns of text, only the names themselves show a header.
    names = [field if field not in column else "" for field, column in zip(first, columns, strict=False)]
    moved = any(
        has_usual_name(x, role) for at, role in enumerate(("user", "item")) for x in names[:at] + names[at + 1 :]
    )
    return moved or sum(map(is_named_as_id, names)) > 1
