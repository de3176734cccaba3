"""All that reads an earlier format. Each function takes what a release stored, and gives it in today's form."""

import json
import re
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from fedjax_rec.data import Dataset
from fedjax_rec.key import Keys, KeyValues, Layer, defaults

# Every configuration that a release has written has all these. One that a user has typed has a few.
_ALWAYS_WRITTEN = {
    *("method", "preset", "protocol", "rounds", "seed", "devices"),
    *("eval.every", "eval.k", "eval.select", "eval.users", "engine.classes", "engine.chunk_rows"),
}
Record = dict[str, Any]  # the JSON file that says what a folder holds
IMPLIED_OF_DATA = ("data.minimums_count", "data.whole_catalogue")
# A setting that was stored before one of these keys had its default.
LATER_KEYS = (
    *("eval.context", "eval.items", "data.feedback", "cohort.rule", "client.sampler", "als.cohort"),
    *("privacy.noise_from", "fcf.least_share"),
)
ORBAX_FOLDERS = "arrays", "arrays.orbax-checkpoint-tmp"  # of a checkpoint of format 1
CHECKSUMS = "checksums.json"  # beside the arrays of a checkpoint, up to format 2
_MOVED = {"tables/": "parts/eval.table/", "past/": "parts/network.delay/", "copy/": "private/copy: "}
_OLD_START = re.compile(r"parameters [0-9a-f]{16} ")
_DIGEST = re.compile(r" [0-9a-f]{8}(?=>$)|(?<=^parameters) [0-9a-f]+")
_OF_ONE_RUN = ("Diverged", "Stopped early", "Validation chose")


def is_written(keys: KeyValues) -> bool:
    """Whether a release wrote these keys, and not a user."""
    return keys.keys() >= _ALWAYS_WRITTEN


def completed(keys: KeyValues, applicable: Collection[str]) -> Layer:
    """`keys`, with the values that they implied for keys added later. Of a method's it adds only `applicable` ones."""
    implied: Layer = {}
    if is_written(keys):
        if "prior.weight" in applicable and not any(key.startswith("prior.") for key in keys):
            implied["prior.weight"] = 0.0
        implied |= {name: 0.0 for name in ("als.cohort", "fcf.least_share") if name in applicable}
        if "privacy.noise_from" in applicable and "privacy.noise_from" not in keys:
            implied["privacy.noise_from"] = "seed"
            if keys.get("cohort.rule") == "poisson":
                implied["privacy.accountant"] = "rdp"
        if "data.items" in keys:
            implied["data.whole_catalogue"] = False
        if keys.get("data.split") == "time":
            implied["data.minimums_count"] = "all"
    return implied | dict(keys)


def without_defaults(keys: Layer, retired: Keys) -> Layer:
    """Up to format 2, a centralised reference had a network's keys. Those that were left at their defaults go.

    If one was changed, the stored run keeps its network, so that it opens and goes on as it was.
    """
    idle = defaults(retired) if is_written(keys) else {}
    return {name: x for name, x in keys.items() if name not in idle or x != idle[name]}


def short_label(value: Any) -> Any:
    """A label as format 1 has it: `Mine(fedmf)` as `fedmf`, and a flax module without its fields."""
    found = re.fullmatch(r"(<flax module \w+)\(.*\)(>)|\w+\(([\w-]+)\)", str(value))
    return "".join(found.groups("")) if found else value


def same_value(stored: Any, asked: Any, code: Mapping[str, Any]) -> bool:
    """Whether a key that was stored beside this `code` has the value that is asked for.

    Format 1 has shorter labels. Up to format 3, an object's label ends in a digest of another kind, and that of a
    run's start in a longer one. Neither is compared.
    """
    if stored == asked or ("python" not in code and stored == short_label(asked)):
        return True
    if "digests" in code or _OLD_START.match(str(stored)):
        return _DIGEST.sub("", str(stored)) == _DIGEST.sub("", str(asked))
    return False


def run_record(record: Record, read_keys: Callable[[], Layer]) -> Record:
    """Format 1 has a run's keys in config.toml alone, which the user may have edited. `keys_unchecked` says so."""
    if record["format"] > 1:
        return record
    code = {"class": record["own_method"], "probes": record["probes"]}
    identity = {"keys": read_keys(), "code": code, "data": record["data"]["fingerprint"]}
    return record | {"identity": identity, "keys_unchecked": True}


def sweep_record(record: Record) -> Record:
    """Format 1 has no names for its settings, and does not say whose code made them. Format 2 has one context."""
    settings = [{"eval.context": "train"} | keys for keys in record["settings"]]
    return {"code": [{}] * len(settings), "names": [""] * len(settings)} | record | {"settings": settings}


def tuning_record(record: Record) -> Record:
    """Format 1 searched on `seed`, and tested on the seeds after it."""
    seed = record["identity"]["keys"]["seed"]
    return {"search_seed": seed, "test_seed": seed + 1} | record


def with_totals(rows: pd.DataFrame, seconds: Any, upload_bytes: int | None) -> pd.DataFrame:
    """Format 1's table of rounds has no running totals. `seconds` is each round's time."""
    if "seconds" in rows:
        return rows
    spent = np.cumsum(np.resize(seconds, len(rows)))
    return rows.assign(bytes_uploaded=rows["cohort"].cumsum() * (upload_bytes or 0), seconds=spent)


def epsilon_checked(summary: Mapping[str, Any]) -> bool:
    """Up to format 2, a summary may state an ε that does not hold."""
    return "note_kinds" in summary


def note_kinds(summary: Mapping[str, Any]) -> list[str]:
    """Up to format 2, a summary's notes are text alone."""
    if "note_kinds" in summary:
        return summary["note_kinds"]
    statement = summary["privacy"]["statement"]
    return [
        "privacy" if x == statement else "run" if x.startswith(_OF_ONE_RUN) else "setting" for x in summary["notes"]
    ]


def rank_numbers(stored: Mapping[str, np.ndarray], ids: Mapping[str, np.ndarray] | None) -> dict[str, np.ndarray]:
    """Format 1's ranks have ids alone. They are numbered by the data's `ids`, or else as they come."""
    numbers = {}
    for role in () if "user_number" in stored else ("user", "item"):
        text = stored[role].astype(object)
        numbers[f"{role}_number"] = np.searchsorted(ids[role], text) if ids else pd.factorize(text)[0]
    return numbers


def with_whole_order(data: Dataset) -> Dataset:
    """Format 2 has the order of the training items alone. Validation came after them, and then the test."""
    if data.order is None or data.whole_order is not None:
        return data
    before_test = data.train.sizes + data.validation.sizes
    orders = data.order, data.train.sizes[data.validation.owners()], before_test[data.test.owners()]
    pairs = np.concatenate([data.train.pairs(), data.validation.pairs(), data.test.pairs()])
    return replace(data, whole_order=np.concatenate(orders)[np.argsort(pairs)])


def by_user(arrays: Mapping[str, np.ndarray], sizes: Sequence[Mapping[str, np.ndarray]], wanted: Mapping) -> dict:
    """Up to format 3, a state has its clients by size class, and each class's rows padded to its own length.

    Args:
        arrays: of one state.
        sizes: for each population, its clients' numbers of rows, by what the rows are for.
        wanted: shapes by today's names. They tell which arrays have rows.
    """
    if "clients/0/rounds" not in arrays:
        return dict(arrays)
    flat = {_renamed(name): x for name, x in arrays.items() if not name.startswith("clients/")}
    classes = count()
    for population, own in enumerate(sizes):
        # The classes follow each other by the length of the history, and each has its clients in order.
        by_size = np.argsort(own["history"], kind="stable")
        order: list[np.ndarray] = []
        pieces = defaultdict(list)
        while (done := sum(x.size for x in order)) < len(by_size):
            prefix = f"clients/{next(classes)}/"
            if f"{prefix}rounds" not in arrays:
                raise ValueError("it has fewer clients")
            order.append(np.sort(by_size[done : done + len(arrays[f"{prefix}rounds"])]))
            for name in [name for name in arrays if name.startswith(prefix)]:
                pieces[_renamed(name.removeprefix(prefix))].append((order[-1], arrays[name]))
        for name, found in pieces.items():
            flat |= _joined(f"added/{population - 1}/{name}" if population else f"clients/{name}", found, own, wanted)
    return flat


def _renamed(name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in _MOVED.items() if name.startswith(old)), name)


def _joined(name: str, classes: list[tuple[np.ndarray, np.ndarray]], sizes: Mapping, wanted: Mapping) -> dict:
    """One array, from each size class's clients and their part of it."""
    members, arrays = zip(*classes, strict=True)
    order = np.concatenate(members)
    for of, lengths in sizes.items():
        if f"{name}/{of}" in wanted and all(x.ndim > 1 and x.shape[1] >= lengths[own].max() for own, x in classes):
            rows = np.concatenate([x[np.arange(x.shape[1]) < lengths[own, None]] for own, x in classes])
            extra = wanted[f"{name}/tail"].shape[1] if f"{name}/tail" in wanted else 0
            tail = np.concatenate([x[:, x.shape[1] - extra :] for x in arrays])
            by_row = np.argsort(np.repeat(order, lengths[order]), kind="stable")
            return {f"{name}/{of}": rows[by_row], f"{name}/tail": tail[np.argsort(order)]}
    whole = np.zeros((len(order), *arrays[-1].shape[1:]), arrays[-1].dtype)
    for own, x in classes:
        corner: Any = own, *map(slice, x.shape[1:])
        whole[corner] = x
    return {name: whole}


def is_orbax(checkpoint: Path) -> bool:
    return (checkpoint / ORBAX_FOLDERS[0]).exists() and not any(checkpoint.glob("*.npz"))


def orbax_arrays(path: Path) -> dict[str, np.ndarray]:
    """Format 1 is orbax's, which cannot read a path with brackets or a backslash. So it reads a copy."""
    import orbax.checkpoint as ocp  # slow to import

    sums = json.loads((path / CHECKSUMS).read_bytes())
    if not sums or any(zlib.crc32((path / name).read_bytes()) != expected for name, expected in sums.items()):
        raise ValueError(path)
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, f"process {me}")
    reader = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(path / ORBAX_FOLDERS[0], Path(folder, ORBAX_FOLDERS[0]), copy_function=shutil.copyfile)
        return {name: np.asarray(x) for name, x in reader.restore(copy).items()}
