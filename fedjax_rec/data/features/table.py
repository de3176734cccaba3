"""The features of a data set's items or users: as they were read, and as a model gets them."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

DENSE = ("number", "vector")
KINDS = (*DENSE, "category", "flag", "list")
_FARTHEST = 10  # deviations. An outlier further from the training rows would make a step overflow


@dataclass(frozen=True, eq=False)
class Column:
    """A `DENSE` kind has an array with NaN for gaps. Any other has a sparse matrix, with a column for each label."""

    name: str
    kind: str
    values: Any  # [rows, width]
    labels: tuple[str, ...] = ()

    def filled(self) -> np.ndarray:
        return ~np.isnan(self.values[:, 0]) if self.kind in DENSE else np.diff(self.values.indptr) > 0

    def of(self, rows: np.ndarray) -> Self:
        """Row -1 is a gap."""
        if self.kind in DENSE:
            return replace(self, values=np.where(rows[:, None] >= 0, self.values[rows], np.nan))
        matrix = self.values
        return replace(self, values=sparse_rows(matrix.data, matrix.indices, matrix.indptr, rows, matrix.shape[1]))

    def with_labels_of(self, rows: np.ndarray | slice) -> Self:
        """A sparse column without the labels that none of the `rows` has."""
        used = np.unique(self.values[rows].indices)
        return replace(self, values=self.values[:, used], labels=tuple(self.labels[i] for i in used))

    def arrays(self) -> dict[str, np.ndarray]:
        values = self.values
        if self.kind in DENSE:
            return {"values": values}
        return {"values": values.data, "codes": values.indices, "ends": values.indptr}


def sparse_rows(weights: np.ndarray, codes: np.ndarray, ends: np.ndarray, rows: np.ndarray, width: int) -> Any:
    """Some rows of a matrix in CSR form, where -1 is an empty one. It is quick for a small matrix too."""
    lengths = np.diff(ends)[rows] * (rows >= 0)
    new_ends = np.cumulative_sum(lengths, include_initial=True)
    entries = np.arange(new_ends[-1]) + np.repeat(ends[rows] - new_ends[:-1], lengths)
    return scipy.sparse.csr_array((weights[entries], codes[entries], new_ends), (len(rows), width))


class Encoded(NamedTuple):
    """`[rows, features]` in two blocks. The sparse features come first."""

    sparse: "scipy.sparse.csr_array"
    numbers: np.ndarray
    names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Features:
    """A row for each item or user of the data, and then one for each of the `further` ids, which the data lacks."""

    columns: tuple[Column, ...]
    further: tuple[str, ...] = ()

    @property
    def rows(self) -> int:
        return self.columns[0].values.shape[0]

    def of(self, rows: np.ndarray) -> Self:
        return type(self)(tuple(column.of(rows) for column in self.columns))

    @cached_property
    def digest(self) -> str:
        described = [[x.name, x.kind, x.labels] for x in self.columns]
        digest = hashlib.sha256(json.dumps([described, self.further]).encode())
        for column in self.columns:
            for array in column.arrays().values():
                digest.update(np.nan_to_num(array, nan=np.inf).astype("<f8").tobytes())
        return digest.hexdigest()[:16]

    def scaled(self) -> list[str]:
        """The names of the columns whose encoding takes a scale from all the training rows."""
        return [x.name for x in self.columns if x.kind in DENSE or (x.values.data != 1).any()]

    def encoded(self, training: np.ndarray) -> Encoded:
        """`training` marks the rows that set the scales. A label that none of those has is left out."""
        training = np.pad(training, (0, self.rows - len(training)))
        sparse = [scipy.sparse.csr_array((self.rows, 0), dtype=np.float32)]
        names: list[str] = []
        numbers = [np.zeros((self.rows, 0), np.float32)]
        number_names: list[str] = []
        for column in self.columns:
            if column.kind in DENSE:
                width = column.values.shape[1]
                numbers.append(standardised(column.values, training).astype(np.float32))
                number_names += [column.name] if width == 1 else [f"{column.name} {i}" for i in range(width)]
            else:
                seen = column.with_labels_of(training)
                largest = abs(seen.values[training].data).max(initial=0)
                sparse.append(seen.values / float(largest or 1))
                names += [f"{column.name}={label}" for label in seen.labels]
        matrix = scipy.sparse.hstack(sparse, format="csr", dtype=np.float32).sorted_indices()
        return Encoded(matrix, np.hstack(numbers), (*names, *number_names))


def standardised(numbers: np.ndarray, training: np.ndarray) -> np.ndarray:
    """`[rows]` or `[rows, length]`, centred, and over one deviation. A gap becomes 0."""
    rows = numbers.reshape(len(numbers), -1).astype(float)
    seen = rows[training & ~np.isnan(rows).any(axis=1)]
    if not len(seen):
        return np.zeros(numbers.shape)
    # Measured from a training row, a constant is exactly 0. In units of the widest spread, no square overflows.
    unit = np.abs(seen - seen[0]).max() or 1
    rows, seen = (rows - seen[0]) / unit, (seen - seen[0]) / unit
    scaled = (rows - seen.mean(axis=0)) / (np.sqrt(seen.var(axis=0).mean()) or 1)
    return np.nan_to_num(scaled).clip(-_FARTHEST, _FARTHEST).reshape(numbers.shape)
