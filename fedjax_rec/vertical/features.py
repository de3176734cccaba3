"""From each party's columns to arrays, and from those to the fixed slots that the parties are batched in."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from fedjax_rec.data import TEST, TRAIN, VALIDATION, uniform
from fedjax_rec.data.features.columns import Cells, as_numbers, names_an_id
from fedjax_rec.data.features.table import standardised
from fedjax_rec.data.readers import values
from fedjax_rec.errors import InputError

from .tables import PartyTable

_YES = ("true", "yes", "y", "t")
_SPLIT = 9


@dataclass(frozen=True)
class Features:
    """One party's columns. Code 0 is a category that the training rows lack."""

    codes: np.ndarray  # [rows, categorical columns]
    numbers: np.ndarray  # [rows, ...]


@dataclass(frozen=True)
class Samples:
    labels: np.ndarray
    subsets: np.ndarray  # TRAIN, VALIDATION or TEST: 80%, 10% and 10% of the rows, by a hash of their place
    parties: dict[str, Features]
    holder: str

    @classmethod
    def of(cls, table: PartyTable, seed: int) -> Self:
        """Categories and scales come from the training rows alone, and from no other party's columns."""
        labels = _labels(table.frame[table.label], table.where)
        subsets = np.searchsorted([0.8, 0.9], uniform(seed, _SPLIT, np.arange(len(labels))))
        if any(len(set(labels[subsets == part])) < 2 for part in (TRAIN, VALIDATION, TEST)):
            raise InputError(f"Too few rows ({len(labels)}): training, validation and test each need both labels.")
        parties = {name: _features(table, columns, subsets == TRAIN) for name, columns in table.parties.items()}
        return cls(labels, subsets, parties, table.holder)

    def fingerprints(self) -> dict[str, str]:
        """For each party, a hash of its columns, the labels and the split."""

        def digest(*arrays: np.ndarray) -> str:
            return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()[:16]

        common = self.labels, self.subsets.astype(np.int8)
        return {name: digest(own.codes, own.numbers.astype("<f2"), *common) for name, own in self.parties.items()}


def _numbers(column: pd.Series) -> np.ndarray | None:
    cells = Cells(column)
    found = as_numbers(cells, cells.text, lambda _: "name the column in data.categorical")
    return None if found is None else found[cells.codes]


def _labels(column: pd.Series, where: str) -> np.ndarray:
    cells = Cells(column)
    text = pd.Series(np.array(cells.text, object)[cells.codes], column.index, str).str.lower()
    if (text == "").any():
        raise InputError(f"{where} {text.index[(text == '').argmax()]}: the label is missing.")
    numbers = values.readings(text.rename("label").rename_axis(where))
    keys = numbers if np.isfinite(numbers).all() else text.to_numpy(object)
    if len(distinct := np.unique(keys)) != 2:
        raise InputError(
            f"The label {column.name!r} must have two values, not {len(distinct)}: {distinct[:5].tolist()}."
        )
    return (keys == next((value for value in distinct if value in _YES), distinct[1])).astype(np.float32)


def _features(table: PartyTable, columns: list[str], training: np.ndarray) -> Features:
    codes = []
    numbers = []
    taken = 0
    for name in columns:
        column = table.frame[name]
        categorical = name in table.categorical or names_an_id(name) or column.dtype == "category"
        found = None if categorical else _numbers(column.rename_axis(table.where))
        if found is None:
            text = column.astype(str).fillna("").str.strip()
            place = pd.Index(text[training].unique()).get_indexer(text)
            codes.append(np.where(place < 0, 0, taken + 1 + place))
            taken += place.max() + 1
            continue
        numbers.append(standardised(found, training))
        gaps = np.isnan(found)
        if gaps[training].any():
            numbers.append(gaps)
    return Features(_side_by_side(codes, len(training), np.int32), _side_by_side(numbers, len(training), np.float32))


def _side_by_side(columns: list[np.ndarray], rows: int, kind: type) -> np.ndarray:
    return np.ascontiguousarray(np.array(columns, kind).reshape(-1, rows).T)


class Rows(NamedTuple):
    """Every party's features, padded with zeros to one shape."""

    codes: Array  # [rows, parties, ...]
    numbers: Array
    labels: Array


class Slots(NamedTuple):
    """The parties' places in a batch, and the room in each. They never change, whoever joins or is erased."""

    names: tuple[str, ...]
    categories: int
    codes: int
    numbers: int

    @classmethod
    def of(cls, parties: Mapping[str, Features]) -> "Slots":
        """There is room for one number more, which the check on forgetting plants."""
        sizes = [
            (own.codes.max(initial=0) + 1, own.codes.shape[1], own.numbers.shape[1] + 1) for own in parties.values()
        ]
        return cls(tuple(parties), *np.max(sizes, axis=0).clip(1).tolist())

    def rows(self, samples: Samples, part: int) -> Rows:
        chosen = samples.subsets == part
        shape = chosen.sum(), len(self.names)
        codes = np.zeros((*shape, self.codes), np.int32)
        numbers = np.zeros((*shape, self.numbers), np.float32)
        for name, own in samples.parties.items():
            codes[:, self.names.index(name), : own.codes.shape[1]] = own.codes[chosen]
            numbers[:, self.names.index(name), : own.numbers.shape[1]] = own.numbers[chosen]
        return Rows(*map(jnp.asarray, (codes, numbers, samples.labels[chosen])))
