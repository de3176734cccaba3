"""A split in the layouts of other tools."""

import json

import numpy as np
import pandas as pd

from fedjax_rec.data.candidates import candidates
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.data.readers.folders import CANDIDATES_SUFFIX, IDS_SUFFIX

_PARTS = {"train": "train", "validation": "valid", "test": "test"}


def _times(data: Dataset, part: str) -> np.ndarray | int:
    """Numbers that keep the order of each user's training items, and put the held-out items after them."""
    later = list(_PARTS).index(part)
    if data.order is None:
        return later
    return data.order if part == "train" else int(data.order.max()) + later


def as_ncf(data: Dataset) -> dict[str, str]:
    """Each file's text, by the end of its name. NCF needs ids that count from 0, so the real ones go in a list."""
    files = {IDS_SUFFIX: json.dumps({"users": data.user_ids.tolist(), "items": data.item_ids.tolist()})}
    for part, name in _PARTS.items():
        lists = getattr(data, part)
        rows = pd.DataFrame({"user": lists.owners(), "item": lists.items, "rating": 1, "time": _times(data, part)})
        files[f"{name}.rating"] = rows.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
        if part != "train":
            users = np.flatnonzero(lists.sizes)
            files[f"{name}.{CANDIDATES_SUFFIX}"] = "".join(
                "\t".join([f"({user},{item})", *map(str, negatives[negatives < data.items].tolist())]) + "\n"
                for user, negatives in zip(users, candidates(data, part, users), strict=True)
                for item in lists[user]
            )
    return files


def as_recbole(data: Dataset) -> dict[str, str]:
    """The files for RecBole's `benchmark_filename: [train, valid, test]`. That layout has no candidates."""
    files = {}
    for part, name in _PARTS.items():
        lists = getattr(data, part)
        rows = pd.DataFrame({"user": data.user_ids[lists.owners()], "item": data.item_ids[lists.items]})
        header = "user_id:token\titem_id:token"
        if data.order is not None:
            rows["time"], header = _times(data, part), f"{header}\ttimestamp:float"
        text = rows.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
        files[f"{name}.inter"] = f"{header}\n{text}"
    return files


LAYOUTS = {"ncf": as_ncf, "recbole": as_recbole}
