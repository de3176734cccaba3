"""From a table of features to its ids and its columns, with one row for each id."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import KeyValues

from ..notes import CHECK, Note
from ..readers import values
from ..readers.frames import text_ids
from ..readers.looks import has_usual_name, untyped
from ..readers.text import check_limit
from .columns import RECORDS, Cells, ColumnReader, holds_objects
from .files import MOST_COLUMNS, Source
from .ids import Evidence, Rivals, are_copies, is_unnamed
from .table import DENSE, KINDS, Column

_RECBOLE_KINDS = {"token": "category", "token_seq": "words", "float": "number", "float_seq": "vector"}
_DECLARED = (*KINDS, "words", "whole", "id", "skip")
_THE_REST = "+"
_INDEX = "index"


class Read(NamedTuple):
    """A source's features, in its own order."""

    ids: pd.Index
    columns: list[Column]
    where: str  # its ids are
    notes: Sequence[Note] = ()


class Declared:
    """The value of `data.item_feature_columns`, or of the users' key. A column goes by its name or its number."""

    def __init__(self, key: str, config: KeyValues, labels: Sequence[str], source: str) -> None:
        self.key = key
        self._labels = labels
        entries = [x for x in map(str.strip, config.get(key, "").split(",")) if x]
        self.kinds: dict[str, str | None] = {}
        for entry in entries:
            name, _, kind = entry.rpartition(":")
            name, kind = (name, kind) if name and kind in _DECLARED else (entry, "")
            if name not in labels and name.isdecimal() and 0 < int(name) <= len(labels):
                name = labels[int(name) - 1]
            if name in labels:
                self.kinds[name] = kind or None
            elif entry != _THE_REST:
                raise InputError(f"{key}: {source} has no column {name!r}. {nearest(name, labels)}")
        self._reads_all = _THE_REST in entries or set(self.kinds.values()) <= {"id", "skip"}

    def wants(self, label: str) -> bool:
        named = label in self.kinds
        return self.kinds[label] != "skip" if named else self._reads_all and not is_unnamed(label)

    def setting(self, label: str, kind: str) -> str:
        """The KEY=VALUE that gives this column that kind, and changes nothing else."""
        kinds = {name: x for name, x in self.kinds.items() if not x == kind == "id"} | {label: kind}
        entries = [f"{self._word(name)}:{x}" if x else self._word(name) for name, x in kinds.items()]
        selects = not set(kinds.values()) <= {"id", "skip"}
        return f"{self.key}={','.join(entries + [_THE_REST] * (self._reads_all and selects))}"

    def _word(self, label: str) -> str:
        return label if re.fullmatch(r"[\w.-]+", label) else str(self._labels.index(label) + 1)


class FrameReader:
    """`name` is the source's, for messages."""

    def __init__(self, source: Source, name: str, evidence: Evidence, config: KeyValues) -> None:
        frame = source.contents
        if frame.empty:
            raise InputError(f"{name} has no rows of features.")
        if frame.shape[1] > MOST_COLUMNS:
            raise InputError(f"{name} has more than {MOST_COLUMNS:,} columns, which is the limit. Give a matrix.")
        check_limit(name, "feature values", frame.size)
        self._source = source
        self._name = name
        self._evidence = evidence
        self._marks = values.missing_words(config)
        self._notes: list[Note] = []
        typed = {untyped(str(x)).strip(): _RECBOLE_KINDS.get(str(x).rpartition(":")[2]) for x in frame.columns}
        self._kinds = dict(source.kinds) | {label: kind for label, kind in typed.items() if kind}
        self._frame = _labelled_frame(frame, name)
        self._declared = Declared(f"data.{evidence.role}_feature_columns", config, list(self._frame.columns), name)

    def read(self) -> Read:
        columns = {label: Cells(column, self._marks) for label, column in self._frame.items()}
        label = self._id_column(columns)
        ids = self._ids(label)
        left_out = {x: "is not asked for" for x in columns if not self._declared.wants(x) and not is_unnamed(x)}
        wanted = [x for x in columns if x != label and self._declared.wants(x)]
        if not (rows := self._rows(ids, label, wanted)).all():
            ids = ids[rows]
            columns = {x: Cells(column, self._marks) for x, column in self._frame[rows].items()}
        repeats = ids.has_duplicates
        found = {x: self._column(columns[x], columns[label], repeats) for x in wanted}
        left_out |= {x: column for x, column in found.items() if isinstance(column, str)}
        left_out.pop(label, None)
        read = [column for column in found.values() if isinstance(column, Column)]
        self._notes += _why_left_out(left_out)
        if not read and RECORDS not in left_out.values():
            reasons = "".join(f"; {note}" for note in _why_left_out(left_out))
            raise InputError(f"{self._name} has no column of features beside its ids{reasons}.")
        if repeats:
            self._notes.append(Note(f"joined the {len(ids):,} rows of {ids.nunique():,} {self._evidence.role}s"))
            read = [self._joined(column, ids) for column in read]
        return Read(ids.unique(), read, "the index" if label == _INDEX else repr(label[:40]), self._notes)

    def _ids(self, label: str) -> pd.Index:
        evidence = self._evidence
        ids = pd.Index(text_ids(self._frame[label].rename(evidence.role)).astype(object)).map(evidence.as_id)
        if not evidence.count(ids):
            raise InputError(
                f"No id in {self._name} is one of the data's {evidence.role}s: it has {ids[0][:40]!r}, where the data "
                f"has {min(evidence.known)[:40]!r}. If another column has them, write NAME:id in {self._declared.key}."
            )
        return ids

    def _id_column(self, columns: dict[str, Cells]) -> str:
        if named := [label for label, kind in self._declared.kinds.items() if kind == "id"]:
            return named[0]
        could = [x for x in columns.values() if not holds_objects(x.column) and not self._is_of_other_role(x.name)]
        could.sort(key=lambda x: x.name != _INDEX)  # a frame's index stands before its columns
        try:
            return self._evidence.column(could).name if could else next(iter(columns))
        except Rivals as rivals:
            counts = (f"{x.name[:40]!r} has {self._evidence.count(x.words):,}" for x in rivals.columns[:4])
            settings = (self._declared.setting(x.name, "id") for x in rivals.columns[:4])
            raise InputError(
                f"Cannot tell which column of {self._name} has the ids. Of the data's {len(self._evidence.known):,} "
                f"{self._evidence.role}s, {' and '.join(counts)}. Set {' or '.join(settings)} to choose."
            ) from None

    def _is_of_other_role(self, label: str) -> bool:
        other = "user" if self._evidence.role == "item" else "item"
        return has_usual_name(label, other) and not self._evidence.is_own_name(label)

    def _rows(self, ids: pd.Index, label: str, wanted: list[str]) -> np.ndarray:
        """Marks of those that describe an id, and that repeat no earlier row."""
        codes, words = pd.factorize(ids)
        real = np.array([self._evidence.may_be_id(x, label) and x not in self._marks for x in words])[codes]
        others = self._frame[~real].astype(str).fillna("").map(str.strip).any(axis=1) if not real.all() else []
        if count := sum(others):
            example = ids[~real][np.argmax(others)][:40]
            text = f"dropped {count:,} rows with no {self._evidence.role}'s id, such as {example!r}"
            self._notes.append(Note(text, CHECK))
        if not ids[real].has_duplicates:
            return real
        as_text = self._frame[wanted].astype(str).set_axis(ids).reset_index(allow_duplicates=True)
        again = real & as_text.duplicated().to_numpy()
        if again.any():
            self._notes.append(Note(f"merged {again.sum():,} rows that repeat an earlier one"))
        return real & ~again

    def _column(self, cells: Cells, ids: Cells, repeats: bool) -> Column | str:
        label = cells.name
        if label not in self._declared.kinds and not holds_objects(cells.column):
            if are_copies(cells, ids):
                return "repeats the ids"
            if repeats and self._is_of_other_role(label):  # as a feature it would hold the interactions, the test's too
                return "is part of a log"
        typed = "category" if cells.column.dtype == "category" else self._kinds.get(label)
        kind = self._declared.kinds.get(label) or typed
        return ColumnReader(cells, kind, partial(self._declared.setting, label), self._source.decimal_comma).read()

    def _joined(self, column: Column, ids: pd.Index) -> Column:
        """With one row for each id. Its labels are those of all its rows, and its numbers must agree."""
        owners, unique = pd.factorize(ids)
        if column.kind not in DENSE:
            rows = scipy.sparse.csr_array((np.ones(len(ids), np.float32), (owners, np.arange(len(ids)))))
            matrix = (rows @ column.values).sign().sorted_indices()
            return replace(column, values=matrix, kind="list" if np.diff(matrix.indptr).max() > 1 else column.kind)
        filled = np.flatnonzero(column.filled())
        chosen = np.full(len(unique), -1)
        chosen[owners[filled]] = filled
        joined = column.of(chosen)
        if (differ := (joined.values[owners[filled]] != column.values[filled]).any(axis=1)).any():
            skip, as_list = (self._declared.setting(column.name, kind) for kind in ("skip", "list"))
            repeated = ids[filled[differ.argmax()]][:80]
            raise InputError(
                f"{self._name} has the {self._evidence.role} {repeated!r} more than once, with other numbers in "
                f"{column.name!r}. Set {skip} to leave that column out, or {as_list} if they are tags."
            )
        return joined


def _labelled_frame(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """With plain, different names for its columns, and rows that messages can name. An index may be a last column."""
    labels = [untyped(str(x)).strip() or f"Unnamed: {place}" for place, x in enumerate(frame.columns)]
    if len(set(labels)) < len(labels):
        raise InputError(f"{name} has two columns called {max(labels, key=labels.count)!r}.")
    index = frame.index
    if str(index.name).startswith(f"{name}, "):  # the lines of a file
        return frame.set_axis(labels, axis=1)
    frame = frame.set_axis(labels, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1, name=f"{name}, row"))
    if index.name is None and index.equals(pd.RangeIndex(len(frame))) and isinstance(index, pd.RangeIndex):
        return frame
    levels = {str(level or _INDEX): index.get_level_values(i) for i, level in enumerate(index.names)}
    return pd.concat([frame, pd.DataFrame(levels).drop(columns=labels, errors="ignore").set_axis(frame.index)], axis=1)


def _why_left_out(reasons: dict[str, str]) -> Iterator[Note]:
    for reason in dict.fromkeys(reasons.values()):
        labels = ", ".join(label for label in reasons if reasons[label] == reason)
        yield Note(f"left out what {reason}: {labels[:300]}")
