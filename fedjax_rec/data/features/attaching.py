"""Attach the features that `data.item_features` and `data.user_features` name to a data set's items and users."""

import hashlib
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from ..dataset import Dataset
from ..keys import OF_FEATURES
from ..notes import CHECK, PLAIN, READ, Note
from ..readers.matrices import sparse_entries
from ..readers.text import check_limit
from ..sources import synthetic
from ..sources.named import NAMED, locate
from .columns import described
from .files import Source, is_movielens, movielens_features, read_file
from .frames import FrameReader, Read
from .ids import Evidence
from .table import DENSE, KINDS, Column, Features

FEATURE_KEYS = ("data.item_features", "data.user_features")
_IN_MEMORY = "<features "
_MOST_NOTES = 30  # of single columns
_MOST_NAMED = 8  # columns in the line that a run prints
_MANY_WITHOUT = 0.5


class InMemory(str):
    """A DataFrame, a mapping or a matrix among a run's keys. It is compared and stored as a label of its contents."""

    source: Any

    @classmethod
    def of(cls, source: Any) -> "InMemory":
        label = cls(f"{_IN_MEMORY}{_digest(source)[:16]}>")
        label.source = source
        return label


def _digest(source: Any) -> str:
    digest = hashlib.sha256(str(getattr(source, "shape", "")).encode())
    if scipy.sparse.issparse(source):
        entries = source.tocoo()
        pieces = [entries.data, *entries.coords]
    elif isinstance(source, pd.DataFrame):
        pieces = [source.index.tolist(), *(x for name, column in source.items() for x in (name, column.to_numpy()))]
    elif isinstance(source, np.ndarray):
        pieces = [source]
    else:
        pieces = [x for pair in source.items() for x in pair]
    for piece in pieces:
        of_objects = isinstance(piece, np.ndarray) and piece.dtype == object
        for x in piece.ravel() if of_objects else [piece]:
            digest.update(x.tobytes() if isinstance(x, np.ndarray) and x.dtype != object else ascii(x).encode())
    return digest.hexdigest()


def feature_source(key: str, value: Any) -> str:
    """The checked value of one of the `FEATURE_KEYS`."""
    if isinstance(value, str) and (value in ("none", "synthetic") or value.startswith(_IN_MEMORY)):
        return value
    if isinstance(value, str | os.PathLike):
        return os.path.abspath(os.path.expanduser(value))
    if isinstance(value, pd.DataFrame | pd.Series | Mapping | np.ndarray) or scipy.sparse.issparse(value):
        return InMemory.of(value)
    raise InputError(f"{key} is a file, a DataFrame, a mapping or a matrix, not a {type(value).__name__}.")


def follows_from_keys(config: KeyValues) -> bool:
    """Whether the data and its features are all generated."""
    sources = (config.get(key, "none") for key in FEATURE_KEYS)
    return config["data.source"] == "synthetic" and set(sources) <= {"none", "synthetic"}


def with_features(data: Dataset, config: KeyValues) -> Dataset:
    """`data` with the features that the keys name, in place of any others. Its split and its catalogue stay."""
    keys = {key: x for key, x in data.config.items() if key not in OF_FEATURES}
    keys |= {key: config[key] for key in (*OF_FEATURES, "data.encoding") if key in config}
    for role, ids in (("item", data.item_ids), ("user", data.user_ids)):
        reader = FeatureReader(role, ids, data.id_names.get(role, ""), config)
        own_keys = reader.key, reader.columns_key
        if getattr(data, f"{role}_features") and all(config.get(x) == data.config.get(x) for x in own_keys):
            continue
        source = _source(reader, config)
        if source is None and reader.columns_key in config:
            raise InputError(f"{reader.columns_key} needs {reader.key}.")
        features, notes = (None, []) if source is None else reader.read(source)
        others = [note for note in data.notes if not (isinstance(note, Note) and note.subject == f"{role} features")]
        attached: dict[str, Any] = {f"{role}_features": features}
        data = replace(data, notes=(*others, *notes), **attached)
    return replace(data, config=keys)


@dataclass(frozen=True)
class FeatureReader:
    role: str  # item or user
    ids: np.ndarray  # the data's
    id_name: str  # of the log's column for them
    config: KeyValues

    @property
    def key(self) -> str:
        return f"data.{self.role}_features"

    @property
    def columns_key(self) -> str:
        return f"data.{self.role}_feature_columns"

    def read(self, given: Any) -> tuple[Features | None, list[Note]]:
        """The features, unless all columns are left out, and notes on how they were read."""
        is_file = isinstance(given, Path | zipfile.Path)
        name = str(given) if is_file else self.key
        source = self._contents(given) if is_file else Source(given)
        if isinstance(source.contents, Mapping | pd.Series):
            source = Source(self._frame_of_mapping(source.contents))
        contents = source.contents
        if not isinstance(contents, pd.DataFrame):
            read = self._matrix(contents, name)
        else:
            if _is_matrix(contents):
                source = Source(contents.set_axis(self._row_numbers(len(contents), name).rename(self.role)))
            read = FrameReader(source, name, self._evidence, self.config).read()
        if not read.columns:
            return None, [self._of_role(Note(f"{'; '.join(read.notes)}. No column remains", CHECK))]
        features = self._aligned(read, name)
        return features, list(map(self._of_role, [self._summary(read), *self._notes(read, features)]))

    @cached_property
    def _evidence(self) -> Evidence:
        return Evidence(self.role, set(self.ids), self.id_name)

    def _contents(self, file: Path | zipfile.Path) -> Source:
        if is_movielens(file):
            return Source(movielens_features(file))
        return read_file(file, self._evidence, self.config.get("data.encoding", "utf-8"))

    def _frame_of_mapping(self, source: Any) -> pd.DataFrame:
        cells = [x for _, x in source.items()]
        index = pd.Index([name for name, _ in source.items()], dtype=object, name=self.role)
        if cells and all(isinstance(x, Mapping) for x in cells):
            return pd.DataFrame(cells, index, dtype=object)
        return pd.Series(cells, index, object).to_frame(getattr(source, "name", None) or "features")

    def _row_numbers(self, rows: int, name: str) -> pd.Index:
        """A matrix has no ids, so an id that is no row's number shows that its rows are meant in another way."""
        numbers = pd.Index(np.arange(rows).astype(str), dtype=object)
        if len(others := pd.Index(self.ids).difference(numbers)):
            raise InputError(
                f"{name} is a matrix, whose row r is the {self.role} with the id r, from 0 to {rows - 1:,}. But the "
                f"data has the {self.role} {others[0]!r}. Name the rows, as in pd.DataFrame(matrix, index=ids)."
            )
        return numbers

    def _matrix(self, matrix: Any, name: str) -> Read:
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
        # A row of zeros that is no id's of the data is padding, as row 0 is where ids count from 1.
        rows = np.flatnonzero(ids.isin(self.ids) | (abs(column.values).sum(axis=1) > 0))
        notes = [Note(f"row 0 may be padding. It is taken for the {self.role} '0', which the data lacks", CHECK)]
        doubtful = self.role == "item" and rows[0] == 0 and "0" not in self._evidence.known
        return Read(ids[rows], [column.of(rows)], "the rows' numbers", notes if doubtful else [])

    def _aligned(self, read: Read, name: str) -> Features:
        """In the order of the data's ids. Items that the data lacks follow, if they have any feature."""
        ids = read.ids
        lists = sum(np.diff(x.values.indptr) for x in read.columns if x.kind not in DENSE)
        check_limit(name, "listed features for one id", np.max(lists))
        filled = np.any([column.filled() for column in read.columns], axis=0)
        further = ids[filled & ~ids.isin(self.ids)].sort_values() if self.role == "item" else ids[:0]
        rows = np.concatenate([ids.get_indexer(self.ids), ids.get_indexer(further)])
        return Features(tuple(column.of(rows) for column in read.columns), tuple(further))

    def _summary(self, read: Read) -> Note:
        matched = read.ids.isin(self.ids).sum()
        names = ", ".join(repr(column.name[:40]) for column in read.columns[:_MOST_NAMED])
        more = f" and {len(read.columns) - _MOST_NAMED:,} more" if len(read.columns) > _MOST_NAMED else ""
        return Note(
            f"{names}{more}, by the ids in {read.where}, which match "
            f"{100 * matched // len(self.ids)}% of the {len(self.ids):,} {self.role}s",
            READ,
        )

    def _of_role(self, note: Note) -> Note:
        return Note(note.text, note.kind, f"{self.role} features")

    def _notes(self, read: Read, features: Features) -> Iterator[Note]:
        columns = read.columns
        yield from (Note(f"{column.name[:40]!r} as {described(column)}") for column in columns[:_MOST_NOTES])
        for kind in KINDS:
            if more := sum(column.kind == kind for column in columns[_MOST_NOTES:]):
                yield Note(f"{more:,} more columns of the kind {kind}")
        yield from read.notes
        count = len(self.ids)
        without = int((~np.any([column.filled()[:count] for column in features.columns], axis=0)).sum())
        kind = CHECK if without > _MANY_WITHOUT * count else PLAIN
        yield Note(f"{without:,} of the {count:,} {self.role}s have none", kind)
        if further := len(features.further):
            yield Note(f"{further:,} more items have no interaction. Only recommend ranks them")


def _is_matrix(frame: pd.DataFrame) -> bool:
    """Whether neither its rows nor its columns have names."""
    unnamed = list(map(str, frame.columns)) == list(map(str, range(frame.shape[1])))
    return unnamed and not frame.empty and frame.index.name is None and isinstance(frame.index, pd.RangeIndex)


def _source(reader: FeatureReader, config: KeyValues) -> Any:
    value = config.get(reader.key)
    if value is None:
        return _of_named_data(config["data.source"], reader.role)
    if isinstance(value, InMemory):
        return value.source
    if value.startswith(_IN_MEMORY):
        raise InputError(
            f"This configuration was made with {reader.key}={value}, which a file cannot hold. Pass it again."
        )
    if value == "none":
        return None
    if value == "synthetic":
        if config["data.source"] != "synthetic":
            raise InputError(f"{reader.key}=synthetic goes with the data `synthetic` alone.")
        make = synthetic.item_features if reader.role == "item" else synthetic.user_features
        return make(reader.ids.astype(int), config["data.seed"])
    if not os.path.isfile(value):
        raise InputError(f"No file {value}, which {reader.key} names.")
    return Path(value)


def _of_named_data(name: str, role: str) -> Path | zipfile.Path | None:
    """The file that lies beside the ratings, if it is there."""
    if name not in NAMED or role not in NAMED[name].features:
        return None
    path = locate(name)
    folder = zipfile.Path(path, f"{Path(NAMED[name].path).parent}/") if path.suffix == ".zip" else path.parent
    file = folder / NAMED[name].features[role]
    return file if file.exists() and is_movielens(file) else None
