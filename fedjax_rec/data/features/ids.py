"""What the log shows of a feature table: which of its rows are data, and which column has the ids."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, takewhile
from statistics import multimode

import numpy as np

from ..readers.looks import has_usual_name, is_number, plain_name
from .columns import Cells, names_an_id

_HEADER_WITHIN = 10  # rows
_TOTAL = re.compile(r"(?i)(grand |sub)?totals?:?|sum|mean|average")
_UNNAMED = re.compile(r"|Unnamed: \d+|index|level_0")  # as pandas calls an index that it has saved
Row = Sequence[str]


@dataclass(frozen=True)
class Evidence:
    """The log's ids of one role, which are the evidence for how to read a table of that role's features."""

    role: str  # item or user
    ids: np.ndarray
    name: str  # of the log's column for them

    @cached_property
    def known(self) -> set[str]:
        return set(self.ids)

    def is_own_name(self, label: str) -> bool:
        return plain_name(label) == plain_name(self.name) != "" and not re.fullmatch(r"column \d+", label)

    def is_id_name(self, label: str) -> bool:
        return self.is_own_name(label) or has_usual_name(label, self.role) or plain_name(label) == "id"

    def is_of_other_role(self, label: str) -> bool:
        return has_usual_name(label, "user" if self.role == "item" else "item") and not self.is_own_name(label)

    def count(self, words: Iterable[str]) -> int:
        """How many of the log's ids are among these."""
        return len(self._spellings.intersection(words))

    @cached_property
    def _spellings(self) -> set[str]:
        return {*self.known, *(f"{x}.0" for x in self.known if self._form is str.isdecimal)}

    def as_id(self, word: str) -> str:
        """Where the log's ids are whole numbers, 7.0 is 7. pandas writes them so beside a gap."""
        return word.removesuffix(".0") if self._form is str.isdecimal else word

    @cached_property
    def _form(self) -> Callable[[str], object] | None:
        """A test that all the log's ids pass, and that a word such as a column's name fails."""
        return next((test for test in (str.isdecimal, re.compile(r"\d").search) if all(map(test, self.known))), None)

    def may_be_id(self, word: str, label: str) -> bool:
        """False for a gap, a total, a word among ids that are numbers, or the column's `label` again."""
        if word in self.known:
            return True
        if self._form is str.isdecimal:
            return any(map(str.isdecimal, word))
        return word not in ("", label) and not _TOTAL.fullmatch(word)

    def of_rows(self, rows: Sequence[Row]) -> tuple[int, int] | None:
        """For a file's first rows under some separator: the most ids that a column has, and how early it stands."""
        columns = zip(*self._body(rows), strict=False)
        best = max(((self.count(words), -place) for place, words in enumerate(columns)), default=(0, 0))
        return best if best[0] else None

    def header(self, rows: dict[int, list[str]]) -> tuple[int | None, int]:
        """The place of the header, if there is one, and of the table's first row, which is -1 if there is none."""
        body = self._body(list(rows.values()))
        columns = list(zip(*body, strict=False))
        named = (place for row in body[:1] for place, word in enumerate(row) if self.is_id_name(word))
        place = -found[1] if (found := self.of_rows(body)) else next(named, 0)
        above = list(takewhile(lambda at: not self._is_data(rows[at], place, columns), list(rows)[:_HEADER_WITHIN]))
        if named_rows := [at for at in above if len(rows[at]) > place and any(map(self.is_id_name, rows[at]))]:
            return named_rows[0], named_rows[0]
        # A title fills fewer cells. The first cell of a header may be empty, as an index's is.
        filled = {at: 1 + sum(map(bool, rows[at][1:])) for at in above}
        header = max((at for at in above if filled[at] > 1), key=filled.__getitem__, default=None)
        return header, min(rows.keys() - above, default=-1) if header is None else header

    def _is_data(self, row: Row, place: int, columns: Sequence[Row]) -> bool:
        word = self.as_id(row[place]) if place < len(row) else ""
        if word in self.known or len(row) < len(columns) or not word or self.is_id_name(word):
            return word in self.known
        if self._form and any(self._form(self.as_id(x)) for x in columns[place]):
            return bool(self._form(word))
        return any(x and (is_number(x) or column.count(x) > 1) for x, column in zip(row, columns, strict=False))

    @staticmethod
    def _body(rows: Sequence[Row]) -> list[Row]:
        """The rows of the commonest width, if that is more than one field."""
        width = max(multimode(len(row) for row in rows if any(row)), default=0)
        return [row for row in rows if len(row) == width > 1 and any(row)]

    def id_columns(self, columns: Sequence[Cells]) -> list[Cells]:
        """The column with the log's own name for the role, or else whose values are the log's ids; then any rivals.

        If no column has any of those ids, it is the likeliest by its name or its place.
        """
        called = [x for x in columns if self.is_id_name(x.name) or names_an_id(x.name)]
        called.sort(key=lambda x: not self.is_id_name(x.name))
        first = next(filterfalse(_is_counter, columns), columns[0])
        counts = {x: self.count(x.words) for x in columns}
        # Numbers such as years meet a few ids by chance.
        could = [x for x in columns if counts[x] and (x in (*called, first) or self._is_like_a_key(x, counts[x]))]
        if not could:
            return called[:1] or [first]
        could.sort(key=lambda x: (not self.is_own_name(x.name), _is_counter(x), -counts[x], x not in called))
        best, *others = (x for x in could if counts[x] >= max(map(counts.__getitem__, could)) / 2)
        if self.is_own_name(best.name):
            return [best]
        rivals = [x for x in others if self._rivals(x, best)]
        if all(map(str.isdecimal, best.filled)):  # a rank or a row's number meets such ids by chance
            is_named = self.is_own_name if best in called else self.is_id_name
            rivals += [x for x in called if is_named(x.name)]
        # The rows' numbers meet ids that count from 1 too, and then give each the features of the next.
        keys = [x for x in called if len(x.words) == len(x.codes) and not are_copies(x, best)]
        if _is_counter(best) and (keys or ("0" in best.words and "0" not in self.known)):
            rivals += keys[:1] or [first]
        return [best, *rivals]

    def _rivals(self, other: Cells, best: Cells) -> bool:
        """A name that says id outweighs a column that has as many of the ids by chance."""
        if are_copies(other, best):
            return False
        if self.is_id_name(best.name):
            return self.is_id_name(other.name)
        return not (names_an_id(best.name) and _is_counter(other))

    def _is_like_a_key(self, column: Cells, count: int) -> bool:
        """Whether it has half of the log's ids, or else values that seldom repeat, half of which are such ids."""
        different = len(column.words)
        return count >= len(self.known) / 2 or (different >= len(column.codes) / 2 and count >= different / 2)


def is_unnamed(label: str) -> bool:
    return _UNNAMED.fullmatch(label) is not None


def are_copies(one: Cells, other: Cells) -> bool:
    return one.words == other.words and np.array_equal(one.codes, other.codes)


def _is_counter(column: Cells) -> bool:
    """Whether it may be the rows' numbers, which pandas keeps when it sorts, filters or saves a table."""
    return is_unnamed(column.name) and all(map(str.isdecimal, column.filled))
