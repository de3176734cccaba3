"""A split data set as one NumPy archive, with no pickle."""

import json
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fedjax_rec.data import CANDIDATES, Dataset, ItemLists

from . import migrations

_PARTS = ("train", "validation", "test")
_ORDERS = ("order", "whole_order")


def save_dataset(data: Dataset, file: BinaryIO) -> None:
    lists = {part: getattr(data, part) for part in _PARTS} | {f"{p}_candidates": x for p, x in data.candidates.items()}
    arrays = {f"{name}_{field}": getattr(x, field) for name, x in lists.items() for field in ("starts", "items")}
    arrays |= {name: x for name in _ORDERS if (x := getattr(data, name)) is not None}
    facts = {"users": data.user_ids.tolist(), "items": data.item_ids.tolist(), "seed": data.seed, "notes": data.notes}
    arrays["facts"] = np.frombuffer(
        json.dumps(facts | {"config": dict(data.config), "sampled": data.sampled}).encode(), np.uint8
    )
    np.savez(file, **arrays)


def load_dataset(path: Path) -> Dataset:
    with np.load(path) as arrays:
        facts = json.loads(arrays["facts"].tobytes())
        order, whole_order = map(arrays.get, _ORDERS)
        names = [name.removesuffix("_starts") for name in arrays if name.endswith("_starts")]
        lists = {name: ItemLists(arrays[f"{name}_starts"], arrays[f"{name}_items"]) for name in names}
    data = Dataset(
        np.array(facts["users"], object),
        np.array(facts["items"], object),
        **{part: lists.pop(part) for part in _PARTS},
        sampled=facts.get("sampled", CANDIDATES),
        order=order,
        whole_order=whole_order,
        seed=facts["seed"],
        notes=tuple(facts["notes"]),
        config=facts["config"],
        candidates={name.removesuffix("_candidates"): given for name, given in lists.items()},
    )
    return migrations.with_whole_order(data)
