"""Write a split in the file layouts of NCF and of RecBole."""

import io
import json

import numpy as np
import pandas as pd

from .candidates import candidates
from .dataset import Dataset
from .readers.folders import CANDIDATES_SUFFIX, IDS_SUFFIX

_PARTS = {"train": "train", "validation": "valid", "test": "test"}


def _rows(data: Dataset, part: str, users: np.ndarray, items: np.ndarray) -> pd.DataFrame:
    """A part's pairs, under RecBole's column names. `users` and `items` are the ids to write.

    The times keep the order of each user's training items, and put the held-out items after them.
    """
    lists = getattr(data, part)
    times: np.ndarray | int = list(_PARTS).index(part)
    if data.order is not None:
        times = data.order if part == "train" else data.order.max() + times
    return pd.DataFrame(
        {
            "user_id:token": users[lists.owners()],
            "item_id:token": items[lists.items],
            "rating:float": 1 if data.ratings is None else data.ratings_of(lists),
            "timestamp:float": times,
        }
    )


def _tsv(rows: pd.DataFrame | pd.Series, header: bool = False) -> str:
    return rows.to_csv(sep="\t", header=header, index=False, lineterminator="\n")


def _id_lists(data: Dataset, numbers: np.ndarray) -> dict[str, str]:
    """The real ids, for files that have numbers in their place. `numbers` has each item's."""
    items = data.item_ids[np.argsort(numbers)]
    return {IDS_SUFFIX: json.dumps({"users": data.user_ids.tolist(), "items": items.tolist()})}


def as_ncf(data: Dataset) -> dict[str, str]:
    """Each file's text, by the end of its name. NCF needs ids that count from 0, so the real ones go in a list."""
    # NCF sizes its tables by the largest number in training, so a trained item gets the last.
    numbers = np.arange(data.items)
    trained = data.train.items.max()
    numbers[[trained, -1]] = data.items - 1, trained
    files = _id_lists(data, numbers)
    for part, name in _PARTS.items():
        files[f"{name}.rating"] = _tsv(_rows(data, part, np.arange(data.users), numbers))
        if part != "train":
            lists = getattr(data, part)
            users = np.flatnonzero(lists.sizes)
            files[f"{name}.{CANDIDATES_SUFFIX}"] = "".join(
                "\t".join([f"({user},{item})", *map(str, numbers[negatives[negatives < data.items]].tolist())]) + "\n"
                for user, negatives in zip(users, candidates(data, part, users), strict=True)
                for item in numbers[lists[user]]
            )
    return files


def _survive_pandas(ids: np.ndarray) -> bool:
    """RecBole reads with pandas' defaults, under which ids such as NA are missing."""
    text = _tsv(pd.Series(ids))
    return (
        "\r" not in text
        and pd.read_csv(io.StringIO(text), sep="\t", header=None, dtype=str)[0].tolist() == ids.tolist()
    )


def as_recbole(data: Dataset) -> dict[str, str]:
    """The files for RecBole's `benchmark_filename: [train, valid, test]`. That layout has no candidates."""
    files = {}
    users = data.user_ids
    items = data.item_ids
    if not (_survive_pandas(users) and _survive_pandas(items)):
        users = np.arange(data.users)
        items = np.arange(data.items)
        files = _id_lists(data, items)
    for part, name in _PARTS.items():
        rows = _rows(data, part, users, items)
        if data.ratings is None:
            del rows["rating:float"]
        if data.order is None:
            del rows["timestamp:float"]
        files[f"{name}.inter"] = _tsv(rows, header=True)
    return files


LAYOUTS = {"ncf": as_ncf, "recbole": as_recbole}
