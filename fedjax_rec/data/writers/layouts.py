"""A split in the layouts of other tools."""

import json

import numpy as np
import pandas as pd

from fedjax_rec.data.candidates import candidates
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.data.readers.folders import CANDIDATES_SUFFIX, IDS_SUFFIX

_PARTS = {"train": "train", "validation": "valid", "test": "test"}


def as_ncf(data: Dataset) -> dict[str, str]:
    """Each file's text, by the end of its name. NCF needs ids that count from 0, so the real ones go in a list."""
    files = {IDS_SUFFIX: json.dumps({"users": data.user_ids.tolist(), "items": data.item_ids.tolist()})}
    for time, (part, name) in enumerate(_PARTS.items()):
        lists = getattr(data, part)
        rows = pd.DataFrame({"user": lists.owners(), "item": lists.items, "rating": 1, "time": time})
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
        text = rows.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
        files[f"{name}.inter"] = "user_id:token\titem_id:token\n" + text
    return files


LAYOUTS = {"ncf": as_ncf, "recbole": as_recbole}
