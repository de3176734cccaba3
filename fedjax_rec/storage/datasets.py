"""A split data set as one NumPy archive, with no pickle."""

import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy

from fedjax_rec.data import CANDIDATES, Dataset, ItemLists, notes_from_text
from fedjax_rec.data.features.table import DENSE, Column, Features

from . import migrations
from .folder import opened_archive

_PARTS = ("train", "validation", "test")
_ARRAYS = ("order", "whole_order", "ratings", "silo_of")
_FEATURES = ("item_features", "user_features")


def save_dataset(data: Dataset, file: BinaryIO) -> None:
    lists = {part: getattr(data, part) for part in _PARTS} | {f"{p}_candidates": x for p, x in data.candidates.items()}
    arrays = {f"{name}_{field}": getattr(x, field) for name, x in lists.items() for field in ("starts", "items")}
    arrays |= {name: x for name in _ARRAYS if (x := getattr(data, name)) is not None}
    facts = {"users": data.user_ids.tolist(), "items": data.item_ids.tolist(), "seed": data.seed, "notes": data.notes}
    for name in _FEATURES:
        if features := getattr(data, name):
            columns = [[x.name, x.kind, x.labels] for x in features.columns]
            facts[name] = {"columns": columns, "further": features.further}
            for i, column in enumerate(features.columns):
                arrays |= {f"{name}_{i}_{field}": x for field, x in column.arrays().items()}
    facts |= {"config": dict(data.config), "sampled": data.sampled, "id_names": data.id_names}
    if data.silo_ids is not None:
        facts["silos"] = data.silo_ids.tolist()
    arrays["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
    np.savez(file, **arrays)


def load_dataset(path: Path) -> Dataset:
    with opened_archive(path) as arrays:
        facts = json.loads(arrays["facts"].tobytes())
        others: dict[str, Any] = {name: arrays.get(name) for name in _ARRAYS}
        others |= {name: _features(arrays, name, facts[name]) for name in _FEATURES if name in facts}
        names = [name.removesuffix("_starts") for name in arrays if name.endswith("_starts")]
        lists = {name: ItemLists(arrays[f"{name}_starts"], arrays[f"{name}_items"]) for name in names}
    others |= {part: lists.pop(part) for part in _PARTS}
    data = Dataset(
        np.array(facts["users"], object),
        np.array(facts["items"], object),
        **others,
        sampled=facts.get("sampled", CANDIDATES),
        silo_ids=np.array(facts["silos"], object) if "silos" in facts else None,
        id_names=facts.get("id_names", {}),
        seed=facts["seed"],
        notes=notes_from_text(facts["notes"]),
        config=facts["config"],
        candidates={name.removesuffix("_candidates"): given for name, given in lists.items()},
    )
    return migrations.with_whole_order(data)


def _features(arrays: Any, prefix: str, facts: dict[str, Any]) -> Features:
    columns = []
    for i, (name, kind, labels) in enumerate(facts["columns"]):
        values = arrays[f"{prefix}_{i}_values"]
        if kind not in DENSE:
            ends = arrays[f"{prefix}_{i}_ends"]
            values = scipy.sparse.csr_array((values, arrays[f"{prefix}_{i}_codes"], ends), (len(ends) - 1, len(labels)))
        columns.append(Column(name, kind, values, tuple(labels)))
    return Features(tuple(columns), tuple(facts["further"]))
