"""From a file, a DataFrame, a mapping or a matrix to the features of a data set's items or users."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy

from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import KeyValues

from ..readers.frames import text_ids
from ..readers.limits import check_limit
from ..readers.matrices import sparse_entries
from ..readers.names import untyped
from ..split import CHECK
from . import movielens
from .columns import described, read_column
from .files import MOST_COLUMNS, is_id_name, read_file
from .table import DENSE, KINDS, Column, Features

_RECBOLE_KINDS = {"token": "category", "token_seq": "list", "float": "number", "float_seq": "vector"}
_MOST_NOTES = 30  # of single columns
_MANY_WITHOUT = 0.5


@dataclass(frozen=True)
class FeatureReader:
    role: str  # item or user
    ids: np.ndarray  # the data's
    config: KeyValues

    @property
    def key(self) -> str:
        return f"data.{self.role}_features"

    @property
    def columns_key(self) -> str:
        return f"data.{self.role}_feature_columns"

    def read(self, source: Any) -> tuple[Features, list[str]]:
        """The features, and notes on how they were read."""
        name = self.key
        if isinstance(source, Path | zipfile.Path):
            name = str(source)
            source = self._contents(source)
        if isinstance(source, Mapping | pd.Series):
            source = self._frame_of_mapping(source)
        read = self._frame if isinstance(source, pd.DataFrame) else self._matrix
        ids, columns, unread = read(source, name)
        features = self._aligned(ids, columns, name)
        return features, [f"{self.role} features: {note}" for note in self._how(columns, unread)] + self._gaps(features)

    def _contents(self, file: Path | zipfile.Path) -> Any:
        if movielens.fits(file):
            return movielens.read_features(file)
        id_name = next((name for name, kind in self._declared().items() if kind == "id"), None)
        return read_file(file, self.role, set(self.ids), self.config.get("data.encoding", "utf-8"), id_name)

    def _declared(self) -> dict[str, str | None]:
        """The columns that the user has named, each with its kind if that is given."""
        declared: dict[str, str | None] = {}
        for entry in filter(None, map(str.strip, self.config.get(self.columns_key, "").split(","))):
            name, _, kind = entry.rpartition(":")
            declared |= {name: kind} if name and kind in (*KINDS, "id") else {entry: None}
        return declared

    def _frame_of_mapping(self, source: Any) -> pd.DataFrame:
        cells = [x for _, x in source.items()]
        index = pd.Index([name for name, _ in source.items()], dtype=object, name=self.role)
        if cells and all(isinstance(x, Mapping) for x in cells):
            return pd.DataFrame(cells, index, dtype=object)
        return pd.Series(cells, index, object).to_frame(getattr(source, "name", None) or "features")

    def _frame(self, frame: pd.DataFrame, name: str) -> tuple[pd.Index, list[Column], list[str]]:
        if frame.empty:
            raise InputError(f"{name} has no rows of features.")
        if frame.shape[1] > MOST_COLUMNS:
            raise InputError(f"{name} has more than {MOST_COLUMNS:,} columns, which is the limit. Give a matrix.")
        check_limit(name, "feature values", frame.size)
        labels = [untyped(str(x)).strip() for x in frame.columns]
        kinds = {x: _RECBOLE_KINDS.get(str(typed).partition(":")[2]) for x, typed in zip(labels, frame, strict=True)}
        if len(set(labels)) < len(labels):
            raise InputError(f"{name} has two columns called {max(labels, key=labels.count)!r}.")
        declared = self._declared()
        if unknown := min(declared.keys() - set(labels), default=None):
            raise InputError(f"{self.columns_key}: {name} has no column {unknown!r}. {nearest(unknown, labels)}")
        ids, frame = self._without_ids(frame.set_axis(labels, axis=1), name)
        chosen = [x for x in frame if x in declared] or [x for x in frame if x and not x.startswith("Unnamed: ")]
        read = {x: read_column(frame[x], declared.get(x) or kinds.get(x), self.columns_key) for x in chosen}
        return ids, list(filter(None, read.values())), [x for x in frame if x and not read.get(x)]

    def _without_ids(self, frame: pd.DataFrame, name: str) -> tuple[pd.Index, pd.DataFrame]:
        """The ids, and the other columns. Ids are a column that is named so, or else an index, or else the first."""
        numbered = str(frame.index.name).startswith(f"{name}, ")
        rows = frame.index if numbered else pd.RangeIndex(1, len(frame) + 1, name=f"{name}, row")
        named = [x for x, kind in self._declared().items() if kind == "id"]
        named = named or [x for x in frame if x and x == self.config.get(f"data.{self.role}_column")]
        indexed = not numbered and (frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex))
        if not (named or (indexed and is_id_name(frame.index.name, self.role))):
            named = sorted((x for x in frame if is_id_name(x, self.role)), key=lambda x: x.lower() == "id")
        if not (named or indexed or numbered) and list(frame) == list(map(str, range(frame.shape[1]))):
            return self._row_numbers(len(frame), name), frame.set_axis(rows)
        if named or not indexed:
            label = (named or list(frame))[0]
            column = frame[label].set_axis(rows)
            frame = frame.drop(columns=label)
        else:
            column = pd.Series(frame.index.to_flat_index(), rows)
        return pd.Index(text_ids(column.rename(self.role)).astype(object)), frame.set_axis(rows)

    def _row_numbers(self, rows: int, name: str) -> pd.Index:
        """A matrix has no ids, so an id that is no row's number shows that its rows are meant in another way."""
        numbers = pd.Index(np.arange(rows).astype(str), dtype=object)
        if len(others := pd.Index(self.ids).difference(numbers)):
            raise InputError(
                f"{name} is a matrix, whose row r is the {self.role} with the id r, from 0 to {rows - 1:,}. But the "
                f"data has the {self.role} {others[0]!r}. Name the rows, as in pd.DataFrame(matrix, index=ids)."
            )
        return numbers

    def _matrix(self, matrix: Any, name: str) -> tuple[pd.Index, list[Column], list[str]]:
        if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or not matrix.shape[1]:
            raise InputError(f"{name} must be {self.role}s × features of numbers, not {matrix.dtype} {matrix.shape}.")
        check_limit(name, "feature values", max(matrix.size, *matrix.shape))
        ids = self._row_numbers(matrix.shape[0], name)
        if scipy.sparse.issparse(matrix):
            entries = sparse_entries(matrix, name)
            entries.eliminate_zeros()
            spoilt = entries.row[~(np.abs(entries.data) < 1e30)]
            used, codes = np.unique(entries.col, return_inverse=True)
            shape = matrix.shape[0], len(used)
            values = scipy.sparse.csr_array((entries.data.clip(-1e30, 1e30), (entries.row, codes)), shape, np.float32)
            column = Column("matrix", "list", values, tuple(map(str, used)))
        else:
            spoilt = np.flatnonzero(~(np.abs(matrix, dtype=float) < 1e30).all(axis=1) & ~np.isnan(matrix).all(axis=1))
            column = Column("matrix", "vector", np.asarray(matrix, float).clip(-1e30, 1e30).astype(np.float32))
        if len(spoilt):
            raise InputError(f"{name}, row {spoilt[0]}: something is not a finite number.")
        return ids, [column], []

    def _aligned(self, ids: pd.Index, columns: list[Column], name: str) -> Features:
        """In the order of the data's ids. Items that the data lacks follow, if they have any feature."""
        role = self.role
        if len(repeated := ids[ids.duplicated()]):
            raise InputError(
                f"{name} has the {role} {repeated[0]!r} more than once. Give each {role} one row, with several values "
                f"as a list such as a|b. If the ids are in another column, write NAME:id in {self.columns_key}."
            )
        if "" in ids:
            raise InputError(f"{name} has a row with no {role}.")
        rows = ids.get_indexer(self.ids)
        if (rows < 0).all():
            raise InputError(
                f"No id in {name} is one of the data's {role}s: it has {ids[0][:40]!r}, where the data has "
                f"{self.ids[0][:40]!r}. If the ids are in another column, write NAME:id in {self.columns_key}."
            )
        if not columns:
            raise InputError(f"{name} has no column of features beside its ids. Name one in {self.columns_key}.")
        lists = sum(np.diff(x.values.indptr) for x in columns if x.kind not in DENSE)
        check_limit(name, "listed features for one id", np.max(lists))
        filled = np.any([column.filled() for column in columns], axis=0)
        further = ids[filled & ~ids.isin(self.ids)].sort_values() if role == "item" else ids[:0]
        rows = np.append(rows, ids.get_indexer(further))
        return Features(tuple(column.of(rows) for column in columns), tuple(further))

    def _how(self, columns: list[Column], unread: list[str]) -> list[str]:
        notes = [f"{column.name[:40]!r} as {described(column)}" for column in columns[:_MOST_NOTES]]
        for kind in KINDS:
            if more := sum(column.kind == kind for column in columns[_MOST_NOTES:]):
                notes.append(f"{more:,} more columns of the kind {kind}")
        if unread:
            notes.append(f"not read, as text, empty or not asked for: {', '.join(unread)[:300]}")
        return notes

    def _gaps(self, features: Features) -> list[str]:
        count = len(self.ids)
        without = int((~np.any([column.filled()[:count] for column in features.columns], axis=0)).sum())
        mark = CHECK if without > _MANY_WITHOUT * count else ""
        notes = [f"{mark}{self.role} features: {without:,} of the {count:,} {self.role}s have none"]
        if further := len(features.further):
            notes.append(f"item features: {further:,} more items have no interaction. Only recommend ranks them")
        return notes
