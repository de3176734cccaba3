"""Attach the features that `data.item_features` and `data.user_features` name to a data set's items and users."""

import hashlib
import os
import zipfile
from collections.abc import Mapping
from dataclasses import replace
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
from ..readers.looks import counts_from_zero
from ..readers.matrices import sparse_entries
from ..readers.text import File, check_limit
from ..sources import synthetic
from ..sources.named import NAMED, locate
from .columns import LARGEST, described
from .files import Source, is_movielens, read_file
from .frames import Read, read_features
from .ids import Evidence
from .table import DENSE, KINDS, Column, Features

FEATURE_KEYS = ("data.item_features", "data.user_features")
_IN_MEMORY = "<features "
_MOST_NOTES = 30  # of single columns
_MOST_NAMED = 8  # columns in the line that a run prints


class InMemory(str):
    """A DataFrame, a mapping or a matrix among a run's keys. It is compared and stored as a label of its contents."""

    source: Any


def _digest(source: Any) -> str:
    """A hash of the contents of a DataFrame, a mapping or a matrix."""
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
        label = InMemory(f"{_IN_MEMORY}{_digest(value)[:16]}>")
        label.source = value
        return label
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
        key, columns_key = own_keys = f"data.{role}_features", f"data.{role}_feature_columns"
        if getattr(data, f"{role}_features") and all(config.get(x) == data.config.get(x) for x in own_keys):
            continue
        evidence = Evidence(role, ids, data.id_names.get(role, ""))
        source = _source(key, evidence, config)
        if source is None and columns_key in config:
            raise InputError(f"{columns_key} needs {key}.")
        features, notes = (None, []) if source is None else _read(source, key, evidence, config)
        subject = f"{role} features"
        others = [note for note in data.notes if not isinstance(note, Note) or note.subject != subject]
        own = [Note(note.text, note.kind, subject) for note in notes]
        attached: dict[str, Any] = {f"{role}_features": features}
        data = replace(data, notes=(*others, *own), **attached)
    return replace(data, config=keys)


def _source(key: str, evidence: Evidence, config: KeyValues) -> Any:
    """The file or the object that the key stands for, or None."""
    match config.get(key):
        case None:
            return _of_named_data(config["data.source"], evidence.role)
        case InMemory(source=source):
            return source
        case label if label.startswith(_IN_MEMORY):
            raise InputError(
                f"This configuration was made with {key}={label}, which a file cannot hold. Pass it again."
            )
        case "none":
            return None
        case "synthetic":
            if config["data.source"] != "synthetic":
                raise InputError(f"{key}=synthetic goes with the data `synthetic` alone.")
            make = synthetic.item_features if evidence.role == "item" else synthetic.user_features
            return make(evidence.ids.astype(int), config["data.seed"])
        case path:
            if not os.path.isfile(path):
                raise InputError(f"No file {path}, which {key} names.")
            return Path(path)


def _of_named_data(name: str, role: str) -> File | None:
    """The file of features that lies beside a named data set's ratings, if it is there."""
    if name not in NAMED or role not in NAMED[name].features:
        return None
    path = locate(name)
    folder = zipfile.Path(path, f"{Path(NAMED[name].path).parent}/") if path.suffix == ".zip" else path.parent
    file = folder / NAMED[name].features[role]
    return file if file.exists() and is_movielens(file) else None


def _read(given: Any, name: str, evidence: Evidence, config: KeyValues) -> tuple[Features | None, list[Note]]:
    """The features, unless all columns are left out, and notes. Messages call a source that is no file `name`."""
    source = Source(given)
    if isinstance(given, File):
        name = str(given)
        source = read_file(given, evidence, config.get("data.encoding", "utf-8"))
    contents = source.contents
    if isinstance(contents, Mapping | pd.Series):
        source = Source(_frame_of_mapping(contents, evidence.role))
    elif not isinstance(contents, pd.DataFrame):
        return _aligned(_matrix(contents, name, evidence), name, evidence)
    elif _is_matrix(contents):
        source = Source(contents.set_axis(_row_numbers(len(contents), name, evidence)))
    read = read_features(source, name, evidence, config)
    if not read.columns:
        return None, [Note(f"{'; '.join(read.notes)}. No column remains", CHECK)]
    return _aligned(read, name, evidence)


def _frame_of_mapping(source: Any, role: str) -> pd.DataFrame:
    """A row for each id. Records give a column for each field, and other values give one column."""
    cells = [x for _, x in source.items()]
    index = pd.Index(list(source.keys()), dtype=object, name=role)
    if cells and all(isinstance(x, Mapping) for x in cells):
        return pd.DataFrame(cells, index, dtype=object)
    return pd.Series(cells, index, object).to_frame(getattr(source, "name", None) or "features")


def _is_matrix(frame: pd.DataFrame) -> bool:
    """Whether neither its rows nor its columns have names."""
    unnamed_rows = frame.index.name is None and isinstance(frame.index, pd.RangeIndex)
    return unnamed_rows and counts_from_zero(frame.columns) and not frame.empty


def _row_numbers(rows: int, name: str, evidence: Evidence) -> pd.Index:
    """A matrix's ids. An id of the data that is no row's number shows that the rows are meant in another way."""
    role = evidence.role
    numbers = pd.Index(np.arange(rows).astype(str), dtype=object, name=role)
    if others := evidence.known.difference(numbers):
        raise InputError(
            f"{name} is a matrix, whose row r is the {role} with the id r, from 0 to {rows - 1:,}. But the "
            f"data has the {role} {min(others)!r}. Name the rows, as in pd.DataFrame(matrix, index=ids)."
        )
    return numbers


def _matrix(matrix: Any, name: str, evidence: Evidence) -> Read:
    """A sparse matrix is one column of weighted labels, and a dense matrix is one column of vectors."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or not matrix.shape[1]:
        raise InputError(f"{name} must be {evidence.role}s × features of numbers, not {matrix.dtype} {matrix.shape}.")
    check_limit(name, "feature values", max(matrix.size, *matrix.shape))
    ids = _row_numbers(matrix.shape[0], name, evidence)
    if scipy.sparse.issparse(matrix):
        entries = sparse_entries(matrix, name)
        entries.eliminate_zeros()
        broken = entries.row[~(abs(entries.data) < LARGEST)]
        used, codes = np.unique(entries.col, return_inverse=True)
        weights = entries.data.clip(-LARGEST, LARGEST)
        values = scipy.sparse.csr_array((weights, (entries.row, codes)), (len(ids), len(used)), np.float32)
        column = Column("matrix", "list", values, tuple(map(str, used)))
    else:
        numbers = np.asarray(matrix, float)
        broken = np.flatnonzero(~(abs(numbers) < LARGEST).all(axis=1) & ~np.isnan(numbers).all(axis=1))
        column = Column("matrix", "vector", numbers.clip(-LARGEST, LARGEST).astype(np.float32))
    if len(broken):
        raise InputError(f"{name}, row {broken[0]}: something is not a finite number.")
    # A row of zeros that is no id's of the data is padding, as row 0 is where ids count from 1.
    rows = np.flatnonzero(ids.isin(evidence.ids) | (abs(column.values).sum(axis=1) > 0))
    notes = []
    if evidence.role == "item" and rows[0] == 0 and "0" not in evidence.known:
        notes.append(Note("row 0 may be padding. It is taken for the item '0', which the data lacks", CHECK))
    return Read(ids[rows], [column.of(rows)], "the rows' numbers", notes)


def _aligned(read: Read, name: str, evidence: Evidence) -> tuple[Features, list[Note]]:
    """The features in the order of the data's ids, and notes. Items that the data lacks follow, if they have any."""
    ids, columns, where, of_source = read
    role = evidence.role
    lists = sum(np.diff(x.values.indptr) for x in columns if x.kind not in DENSE)
    check_limit(name, "listed features for one id", np.max(lists))
    filled = np.any([column.filled() for column in columns], axis=0)
    known = ids.isin(evidence.ids)
    further = sorted(ids[filled & ~known]) if role == "item" else []
    rows = ids.get_indexer([*evidence.ids, *further])

    count = len(evidence.ids)
    names = ", ".join(repr(column.name[:40]) for column in columns[:_MOST_NAMED])
    if len(columns) > _MOST_NAMED:
        names += f" and {len(columns) - _MOST_NAMED:,} more"
    share = 100 * known.sum() // count
    notes = [Note(f"{names}, by the ids in {where}, which match {share}% of the {count:,} {role}s", READ)]
    notes += [Note(f"{column.name[:40]!r} as {described(column)}") for column in columns[:_MOST_NOTES]]
    for kind in KINDS:
        if more := sum(column.kind == kind for column in columns[_MOST_NOTES:]):
            notes.append(Note(f"{more:,} more columns of the kind {kind}"))
    notes += of_source
    without = count - (filled & known).sum()
    notes.append(Note(f"{without:,} of the {count:,} {role}s have none", CHECK if without > count / 2 else PLAIN))
    if further:
        notes.append(Note(f"{len(further):,} more items have no interaction. Only recommend ranks them"))
    return Features(tuple(column.of(rows) for column in columns), tuple(further)), notes
