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
from ..readers.looks import untyped
from ..readers.text import check_limit
from .columns import RECORDS, ColumnReader, holds_objects
from .files import MOST_COLUMNS, Source
from .ids import Evidence, are_copies, is_unnamed
from .table import DENSE, KINDS, Column

_RECBOLE_KINDS = {"token": "category", "token_seq": "words", "float": "number", "float_seq": "vector"}
_DECLARED = (*KINDS, "words", "whole", "id", "skip")
_THE_REST = "+"
_INDEX = "index"


class Read(NamedTuple):
    """A source's features, with the rows still in the source's order."""

    ids: pd.Index
    columns: list[Column]
    where: str  # where the ids were found, in words for a note
    notes: Sequence[Note] = ()


class Declared:
    """The value of `data.item_feature_columns`, or of the users' key. A column goes by its name or its number."""

    def __init__(self, key: str, config: KeyValues, labels: Sequence[str], source: str) -> None:
        self.key = key
        self.source = source  # its name, for messages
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


def read_features(source: Source, name: str, evidence: Evidence, config: KeyValues) -> Read:
    """Find a table's column of ids, and read the other columns. `name` is the source's, for messages."""
    frame = _labelled_frame(source.contents, name)
    declared = Declared(f"data.{evidence.role}_feature_columns", config, list(frame), name)
    marks = values.missing_words(config)
    kinds = dict(source.kinds)
    for typed, label in zip(source.contents, frame, strict=False):
        if kind := _RECBOLE_KINDS.get(str(typed).rpartition(":")[2]):
            kinds[label] = kind

    def reader(label: str, column: pd.Series) -> ColumnReader:
        kind = declared.kinds.get(label) or ("category" if column.dtype == "category" else kinds.get(label))
        setting = partial(declared.setting, label)
        return ColumnReader(column, marks, kind=kind, setting=setting, decimal_comma=source.decimal_comma)

    columns = {label: reader(label, column) for label, column in frame.items()}
    id_label = _id_column(columns, evidence, declared)
    ids = pd.Index(text_ids(frame[id_label].rename(evidence.role)).astype(object)).map(evidence.as_id)
    if not evidence.count(ids):
        raise InputError(
            f"No id in {name} is one of the data's {evidence.role}s: it has {ids[0][:40]!r}, where the data "
            f"has {min(evidence.known)[:40]!r}. If another column has them, write NAME:id in {declared.key}."
        )
    others = [label for label in columns if label != id_label]
    wanted = list(filter(declared.wants, others))

    # Drop the rows that describe no id, and those that repeat an earlier row.
    notes = []
    codes, words = ids.factorize()
    keep = np.array([evidence.may_be_id(x, id_label) and x not in marks for x in words])[codes]
    filled = [] if keep.all() else frame[~keep].astype(str).fillna("").map(str.strip).any(axis=1)
    if count := sum(filled):
        example = ids[~keep][np.argmax(filled)][:40]
        notes.append(Note(f"dropped {count:,} rows with no {evidence.role}'s id, such as {example!r}", CHECK))
    if ids[keep].has_duplicates:
        as_text = frame[wanted].astype(str).set_axis(ids).reset_index(allow_duplicates=True)
        again = keep & as_text.duplicated().to_numpy()
        if again.any():
            notes.append(Note(f"merged {again.sum():,} rows that repeat an earlier one"))
        keep &= ~again
    if not keep.all():
        ids = ids[keep]
        columns = {label: reader(label, column) for label, column in frame[keep].items()}

    def read(cells: ColumnReader) -> Column | str:
        if cells.name not in declared.kinds and not holds_objects(cells.column):
            if are_copies(cells, columns[id_label]):
                return "repeats the ids"
            if ids.has_duplicates and evidence.is_of_other_role(cells.name):
                return "is part of a log"  # as a feature it would hold the interactions, the test's too
        return cells.read()

    found = {label: read(columns[label]) for label in wanted}
    features = [column for column in found.values() if isinstance(column, Column)]
    left_out = {label: "is not asked for" for label in others if label not in found and not is_unnamed(label)}
    left_out |= {label: reason for label, reason in found.items() if isinstance(reason, str)}
    notes += _why_left_out(left_out)
    if not features and RECORDS not in left_out.values():
        reasons = "".join(f"; {note}" for note in _why_left_out(left_out))
        raise InputError(f"{name} has no column of features beside its ids{reasons}.")
    if ids.has_duplicates:
        notes.append(Note(f"joined the {len(ids):,} rows of {ids.nunique():,} {evidence.role}s"))
        features = [_joined(column, ids, evidence.role, declared) for column in features]
    return Read(ids.unique(), features, "the index" if id_label == _INDEX else repr(id_label[:40]), notes)


def _id_column(columns: dict[str, ColumnReader], evidence: Evidence, declared: Declared) -> str:
    """The label of the column of ids: the declared one, or else the one that the log points to."""
    if named := [label for label, kind in declared.kinds.items() if kind == "id"]:
        return named[0]
    could = [x for x in columns.values() if not holds_objects(x.column) and not evidence.is_of_other_role(x.name)]
    if not could:
        return next(iter(columns))
    could.sort(key=lambda x: x.name != _INDEX)  # a frame's index stands before its columns
    best, *rivals = evidence.id_columns(could)
    if rivals:
        shown = list(dict.fromkeys([best, *rivals]))[:4]
        counts = (f"{x.name[:40]!r} has {evidence.count(x.words):,}" for x in shown)
        settings = (declared.setting(x.name, "id") for x in shown)
        raise InputError(
            f"Cannot tell which column of {declared.source} has the ids. Of the data's {len(evidence.known):,} "
            f"{evidence.role}s, {' and '.join(counts)}. Set {' or '.join(settings)} to choose."
        )
    return best.name


def _joined(column: Column, ids: pd.Index, role: str, declared: Declared) -> Column:
    """The column with one row for each id. An id gets the labels of all its rows, and their numbers must agree."""
    owners, unique = ids.factorize()
    if column.kind not in DENSE:
        rows = scipy.sparse.csr_array((np.ones(len(ids), np.float32), (owners, np.arange(len(ids)))))
        matrix = (rows @ column.values).sign().sorted_indices()
        return replace(column, values=matrix, kind="list" if np.diff(matrix.indptr).max() > 1 else column.kind)
    filled = np.flatnonzero(column.filled())
    chosen = np.full(len(unique), -1)
    chosen[owners[filled]] = filled
    joined = column.of(chosen)
    differ = column.filled() & (joined.values[owners] != column.values).any(axis=1)
    if differ.any():
        raise InputError(
            f"{declared.source} has the {role} {ids[differ][0][:80]!r} more than once, with other numbers in "
            f"{column.name!r}. Set {declared.setting(column.name, 'skip')} to leave that column out, or "
            f"{declared.setting(column.name, 'list')} if they are tags."
        )
    return joined


def _labelled_frame(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Check a table's size, give its columns plain names, and number its rows for messages.

    An index other than the default may hold the ids, so it becomes a last column.
    """
    if frame.empty:
        raise InputError(f"{name} has no rows of features.")
    if frame.shape[1] > MOST_COLUMNS:
        raise InputError(f"{name} has more than {MOST_COLUMNS:,} columns, which is the limit. Give a matrix.")
    check_limit(name, "feature values", frame.size)
    labels = [untyped(str(x)).strip() or f"Unnamed: {place}" for place, x in enumerate(frame.columns)]
    if len(set(labels)) < len(labels):
        raise InputError(f"{name} has two columns called {max(labels, key=labels.count)!r}.")
    frame = frame.set_axis(labels, axis=1)
    index = frame.index
    if str(index.name).startswith(f"{name}, "):  # the lines of a file
        return frame
    frame.index = pd.RangeIndex(1, len(frame) + 1, name=f"{name}, row")
    if index.name is None and index.equals(pd.RangeIndex(len(frame))) and isinstance(index, pd.RangeIndex):
        return frame
    levels = {str(level or _INDEX): index.get_level_values(i) for i, level in enumerate(index.names)}
    return pd.concat([frame, pd.DataFrame(levels).drop(columns=labels, errors="ignore").set_axis(frame.index)], axis=1)


def _why_left_out(reasons: dict[str, str]) -> Iterator[Note]:
    """One note for each reason, with the columns that it applies to."""
    for reason in dict.fromkeys(reasons.values()):
        labels = ", ".join(label for label in reasons if reasons[label] == reason)
        yield Note(f"left out what {reason}: {labels[:300]}")
