"""The keys `data.item_features` and `data.user_features`: what they name, and a data set with that attached."""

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
from ..sources import synthetic
from ..sources.named import NAMED, locate
from . import movielens
from .reading import FeatureReader

FEATURE_KEYS = ("data.item_features", "data.user_features")
_IN_MEMORY = "<features "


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
        others = [note for note in data.notes if f"{role} features: " not in note]
        attached: dict[str, Any] = {f"{role}_features": features}
        data = replace(data, notes=(*others, *notes), **attached)
    return replace(data, config=keys)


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
    return file if file.exists() and movielens.fits(file) else None
