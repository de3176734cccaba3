"""Read one column of a feature table: as numbers, vectors, categories, flags or lists."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedjax_rec.errors import InputError

from ..readers import values
from ..readers.text import check_limit
from .table import Column, sparse_rows

LARGEST = 1e30  # of a feature's value
RECORDS = "holds records"  # a reason to leave a column out
_GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?")
_ID = re.compile(r"(^|[^A-Za-z])(id|Id|ID)$|[a-z](Id|ID)$")
_NESTED_LISTS = "holds more than text and numbers"
_YES = ("true", "yes", "1", "1.0")
_NO = ("false", "no", "0", "0.0", "")
_BRACKETED = re.compile(r"""(?s)\[.*\]|\{.*\}|\(['"].*\)""")
_NESTED = re.compile(r"""(?s)\[\s*[\[({]|\{\s*(u?['"].*?['"]|\w+)\s*:""")
_ENTRY = r"""u?'((?:[^'\\]|\\.)*)'|u?"((?:[^"\\]|\\.)*)"|([^\s,][^{0},]*)"""  # as Python, JSON or NumPy prints a list
_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.")
_DECIMALS = re.compile(r"([-+]?\d*\.\d+([eE][-+]?\d+)?[ ,;]+){2}")  # how a vector begins
_SIGN = re.compile("[$€£¥₹₩%]")
_AMOUNT = re.compile(rf"-?{_SIGN.pattern}\s?-?[\d.,]+|-?[\d.,]+\s?{_SIGN.pattern}")
_WHOLE_NUMBERS = re.compile(r"(0|[1-9]\d*)(,(0|[1-9]\d*))*")
_ENOUGH_FOR_TEXT = 20  # rows
_MANY_BARS = 0.1  # of the cells

Lists = Sequence[Any]  # a list of entries for each different value of a column, or for each row


@dataclass(eq=False)
class Cells:
    """A column as its different values, so that each value is looked at once. `marks` are those of `data.missing`."""

    column: pd.Series
    marks: Sequence[str] = ()

    @property
    def name(self) -> str:
        return str(self.column.name)

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, list[str]]:
        return values.distinct(self.column)

    @property
    def codes(self) -> np.ndarray:
        """`[rows]`, each row's place in `words` and in `text`."""
        return self._distinct[0]

    @cached_property
    def words(self) -> list[str]:
        """The different values. A gap is the empty text, but a word such as none stays, since it may be a category."""
        words = self._distinct[1]
        if self.column.dtype.kind == "f":  # beside a gap, pandas turns whole numbers into floats
            words = [x.removesuffix(".0") for x in words]
        gaps = {"\\N", *values.marked_missing(words, self.marks)}
        return ["" if x in gaps else x for x in words]

    @cached_property
    def text(self) -> list[str]:
        """As `words`, with the usual words for a gap as gaps too."""
        return ["" if x.lower() in _GAPS else x for x in self.words]

    @cached_property
    def filled(self) -> list[str]:
        """The values of `text` that are no gap."""
        return list(filter(None, self.text))

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of rows with each value of `text`, and 0 for a gap."""
        return np.bincount(self.codes, minlength=len(self.text)) * np.fromiter(map(bool, self.text), bool)

    @cached_property
    def letters(self) -> set[str]:
        """Every character in the column. One look here saves searching each value for a character that none has."""
        return set("".join(self.filled))

    def share(self, marked: ArrayLike) -> float:
        """Of the rows that are no gap, the share whose value is `marked`."""
        return self.counts @ np.asarray(marked, bool) / max(self.counts.sum(), 1)

    def refuse(self, marked: ArrayLike, reason: str) -> None:
        """Raise `InputError` at the first row whose value is `marked`."""
        if np.any(marked):
            values.refuse_first(self.column.rename(f"column {self.name!r}"), np.asarray(marked)[self.codes], reason)


def names_an_id(name: str) -> bool:
    """Such a column holds categories, even if they are written as numbers."""
    return _ID.search(name) is not None


def as_numbers(
    cells: Cells, text: Sequence[str], cure: Callable[[list[str]], str], of_a_comma: str = ""
) -> np.ndarray | None:
    """The number of each of the column's different values, written as in `text`, with NaN for a gap.

    It is None if most are no numbers. `cure` advises on a few words that are none, and `of_a_comma` on a 1,234.
    """
    if not any(map(values.ANY_STYLE.fullmatch, text)):
        return None
    filled = cells.counts > 0
    found = np.full(len(text), np.nan)
    doubtful = np.zeros(len(text), bool)
    found[filled], doubtful[filled] = values.in_best_style(list(filter(None, text)))
    odd = filled & ~np.isfinite(found)
    if cells.share(odd) > 0.5:
        return None
    cells.refuse(doubtful, f"whose comma may mark decimals or thousands. {of_a_comma}".strip())
    if odd.any():
        row = odd[cells.codes].argmax()
        raise InputError(
            f"{cells.column.index.name} {cells.column.index[row]}: {cells.name!r} is "
            f"{cells.text[cells.codes[row]][:80]!r}, in a column of numbers. "
            f"Mend it, or {cure(list(compress(cells.text, odd)))}."
        )
    return found


@dataclass(eq=False, kw_only=True)
class ColumnReader(Cells):
    """Finds the kind of a column of features, and reads the column as that kind."""

    kind: str | None  # if the user or the file has declared one
    setting: Callable[[str], str]  # gives the KEY=VALUE that would declare a kind, for messages
    decimal_comma: bool  # whether the file is of a kind that writes one

    def read(self) -> Column | str:
        """The column, or why it is left out."""
        try:
            return self._read()
        except InputError as error:
            raise InputError(f"{error} Set {self.setting('skip')} to leave the column out.") from None

    def _read(self) -> Column | str:
        if holds_objects(self.column):
            by_row = [x if _is_object(x) else [] if pd.isna(x) else [x] for x in self.column]
            return self._of_lists(by_row, np.arange(len(by_row)))
        if not self.filled and not (self.kind == "category" and any(self.words)):
            return "is empty"
        if self.kind != "category" and self._share_in_brackets(_NESTED.match) > 0.1:
            return RECORDS if any("{" in x for x in self.filled) else _NESTED_LISTS
        if self.kind in (None, "list", "words", "vector") and (lists := self._text_as_lists()):
            return self._of_lists(lists, self.codes)
        if self.kind in (None, "flag") and all(x.lower() in _YES + _NO for x in self.text):
            return self._with_labels("flag", [["yes"] * (x.lower() in _YES) for x in self.text], self.codes)
        if numbers := self._numbers():
            return numbers
        if self.kind not in (None, "category"):
            example = max(self.filled)[:80]
            raise InputError(f"{self.name!r} is said to be a {self.kind}, but has values such as {example!r}.")
        rows = self.counts.sum()
        if self.kind is None and rows >= _ENOUGH_FOR_TEXT and len(self.filled) > 0.9 * rows:
            return "is free text"
        return self._with_labels("category", [[x] for x in self.words], self.codes)

    def _numbers(self) -> Column | None:
        """None if the values are no numbers, or are codes such as ids and postcodes."""
        holds_codes = self.kind is None and (names_an_id(self.name) or _are_codes(self.filled))
        if holds_codes or self.kind not in (None, "number", "whole"):
            return None
        text = _without_sign(self)
        if self.kind == "whole":
            text = [re.sub(r"[.,](?=\d{3}(\D|$))", "", x) for x in text]
        numbers = as_numbers(self, text, self._of_odd_words, f"Set {self.setting('whole')} if it marks thousands.")
        if numbers is None:
            return None
        self.refuse(abs(numbers) > LARGEST, "which is too large.")
        return Column(self.name, "number", numbers[self.codes, None])

    def _of_odd_words(self, odd: list[str]) -> str:
        gaps = values.gap_advice(odd, self.marks)
        return f"set {self.setting('category')} if these are categories" + (gaps and f", or {gaps} if that marks a gap")

    def _share_in_brackets(self, test: Callable[[str], object]) -> float:
        return 0 if self.letters.isdisjoint("[{(") else self.share([bool(test(x)) for x in self.text])

    def _text_as_lists(self) -> Lists | None:
        if self._share_in_brackets(_BRACKETED.fullmatch) > 0.5:
            self.refuse([" ... " in x for x in self.text], "which NumPy has cut short.")
            entry = re.compile(_ENTRY.format("" if "," in self.letters else r"\s"))
            return [_entries(x, entry) if _BRACKETED.fullmatch(x) else [x] for x in self.text]
        separator = self._separator()
        return [re.split(separator, x) if x else [] for x in self.text] if separator else None

    def _separator(self) -> str | None:
        """A mark separates if there are then fewer different values, which titles never give. Common bars always do."""
        filled = self.filled
        if self.kind == "words":
            return r"\s+"
        if self.kind == "vector" or all(map(_DECIMALS.match, filled)):
            return r"[\s,;|]+"
        marks = [mark for mark in (r"\|", ";", ",") if mark[-1] in self.letters]
        if self.kind == "list":
            return min([*marks, r"\s+"], key=lambda mark: _pieces(filled, mark))
        if r"\|" in marks and (
            self.share(["|" in x for x in self.text]) > _MANY_BARS or _pieces(filled, r"\|") <= len(filled)
        ):
            return r"\|"
        if marks and all(values.ANY_STYLE.fullmatch(x) or _AMOUNT.fullmatch(x) for x in filled):
            self._refuse_list_or_number()
            return None
        return next((mark for mark in marks if _pieces(filled, mark) < len(filled)), None)

    def _refuse_list_or_number(self) -> None:
        """7,5 may be a list of two codes, unless a cell such as 7,05 or 7,7 shows that these are numbers."""
        lists = [x.split(",") for x in self.filled]
        if not all(map(_WHOLE_NUMBERS.fullmatch, self.filled)) or any(len(set(x)) < len(x) for x in lists):
            return
        later = {piece for x in lists for piece in x[1:]}
        recurring = len(later & {x[0] for x in lists}) > len(later) / 2
        usual = self.decimal_comma or later <= {"0", "5"} or all(len(piece) == 3 for piece in later)
        if recurring or not usual:
            cure = f"Set {self.setting('list')} for a list, or {self.setting('number')} for a number."
            self.refuse(["," in x for x in self.text], f"whose comma is ambiguous. {cure}")

    def _of_lists(self, lists: Lists, codes: np.ndarray) -> Column | str:
        lengths = np.array(list(map(len, lists)))
        check_limit(self.column.index.name, "feature values", lengths[codes].sum())
        if nested := [x for x in lists if _is_nested(x)]:
            return RECORDS if any(isinstance(x, dict) for x in (nested[0], *nested[0])) else _NESTED_LISTS
        if self.kind == "vector" or (self.kind is None and _holds_vectors(lists)):
            return self._vectors(lists, lengths, codes)
        labels = ({str(x).strip() for x in own if not pd.isna(x)}.difference(self.marks) for own in lists)
        return self._with_labels("list", labels, codes)

    def _with_labels(self, kind: str, lists: Iterable[Iterable[str]], codes: np.ndarray) -> Column | str:
        """`lists` has the labels of each different value, and `codes` each row's place among those."""
        by_value = [sorted(set(filter(_is_label, map(_plain, own)))) for own in lists]
        labels = sorted(set(chain.from_iterable(by_value)))
        if not labels:
            return "is empty"
        number_of = {label: number for number, label in enumerate(labels)}
        numbers = np.array([number_of[label] for own in by_value for label in own], np.int32)
        ends = np.cumsum([0, *map(len, by_value)])
        matrix = sparse_rows(np.ones(len(numbers), np.float32), numbers, ends, codes, len(labels))
        return Column(self.name, kind, matrix, tuple(labels))

    def _vectors(self, lists: Lists, lengths: np.ndarray, codes: np.ndarray) -> Column:
        column = self.column
        filled = lengths > 0
        length = int(np.bincount(lengths[codes][filled[codes]], minlength=1).argmax())
        cure = f"Set {self.setting('list')} if these are lists of codes."
        other = filled & (lengths != length)
        values.refuse_first(column, other[codes], f"where the other vectors have {length} numbers. {cure}")
        check_limit(column.index.name, "feature values", len(codes) * length)
        vectors = np.full((len(lists), max(length, 1)), np.nan, np.float32)
        for row in np.flatnonzero(filled).tolist():
            vectors[row] = pd.to_numeric(np.asarray(lists[row]), errors="coerce").clip(-LARGEST, LARGEST)
        broken = filled & ~(abs(vectors) < LARGEST).all(axis=1)
        values.refuse_first(column, broken[codes], "in which something is not a finite number.")
        return Column(self.name, "vector", vectors[codes])


def holds_objects(column: pd.Series) -> bool:
    """Whether a column has lists or records as Python holds them, and not as text."""
    return column.dtype == object and any(map(_is_object, column.to_numpy()))


def _is_object(cell: object) -> bool:
    return isinstance(cell, list | tuple | set | dict | np.ndarray)


def _is_nested(entries: Any) -> bool:
    if isinstance(entries, np.ndarray) and entries.dtype != object:
        return entries.ndim > 1
    return isinstance(entries, dict) or any(map(_is_object, entries))


def _plain(word: str) -> str:
    """One form for letters and spaces that look alike, as they come from different systems."""
    return unicodedata.normalize("NFC", word.replace("\xa0", " "))


def _is_label(word: str) -> bool:
    """Punctuation alone is none. A symbol such as $ may be one."""
    return not all(unicodedata.category(letter)[0] in "PZC" for letter in word)


def _are_codes(words: Sequence[str]) -> bool:
    """No number is written with a 0 in front, as a postcode is."""
    return any(len(x) > 2 and x[0] == "0" and x.isdecimal() for x in words)


def _entries(text: str, entry: re.Pattern[str]) -> list[str]:
    """The entries of a list in brackets, without their quotation marks and escapes."""

    def unescaped(found: re.Match[str]) -> str:
        return chr(int(found[0][2:], 16)) if len(found[0]) > 2 else found[0][1]

    words = (_ESCAPE.sub(unescaped, "".join(parts)) for parts in entry.findall(text[1:-1]))
    return [x.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for x in words]


def _without_sign(cells: Cells) -> list[str]:
    """Amounts such as $12.99 or 5% lose their sign. Only the commonest goes, so that two currencies are refused."""
    if not any(map(_SIGN.match, cells.letters)):
        return cells.text
    signs = np.array([_SIGN.findall(x)[0] if _AMOUNT.fullmatch(x) else "" for x in cells.text])
    if cells.share(signs != "") <= 0.5:
        return cells.text
    commonest = mode(filter(None, signs[cells.codes]))
    return [x.replace(commonest, "").strip() if _AMOUNT.fullmatch(x) else x for x in cells.text]


def _pieces(words: Sequence[str], mark: str) -> int:
    """How many different values lie between the marks."""
    return len({piece.strip() for word in words for piece in re.split(mark, word)})


def _holds_vectors(lists: Lists) -> bool:
    """Lists of numbers are vectors if they have fractions, or have one length and repeat a number."""
    sample = [x for x in lists if len(x)][:200]
    entries = np.array(list(map(str, chain.from_iterable(sample))), dtype=object)
    numbers = pd.to_numeric(entries, errors="coerce").astype(float)
    if not len(numbers) or np.isnan(numbers).mean() > 0.5:
        return False
    one_length = len(set(map(len, sample))) == 1
    repeats = np.mean([len(set(map(str, x))) < len(x) for x in sample]) > 0.5
    return bool((np.nan_to_num(numbers, posinf=0, neginf=0) % 1).any() or (one_length and repeats))


def described(column: Column) -> str:
    """How a column was read, in words for a note."""
    width = column.values.shape[1]
    if column.kind == "list":
        return f"lists of {width:,} values, {column.values.nnz / max(column.filled().sum(), 1):.1f} a row"
    words = {"number": "numbers", "flag": "yes or no", "vector": f"vectors of {width:,} numbers"}
    return words.get(column.kind, f"{width:,} categories")
