"""A vertical run's folder. It holds no party's data, and one generation of checkpoints.

A change writes the next generation, points the record at it, and only then removes the one before.
"""

import json
import shutil
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tomli_w

from fedjax_rec.engine.snapshot import leaf_name
from fedjax_rec.errors import InputError
from fedjax_rec.storage import checkpoints, folder
from fedjax_rec.storage.environment import environment
from fedjax_rec.vertical.features import Samples, Slots
from fedjax_rec.vertical.federation import Federation
from fedjax_rec.vertical.trainer import Checkpoint, Trainer, Training

RECORD = "vertical.json"
_TREES = ("weights", "moments", "best")


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads((path / RECORD).read_bytes())
        version = record["format"]
    except folder.UNREADABLE as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} is not a vertical run's folder: cannot read its {RECORD} ({reason}).") from error
    checkpoints.check_format(path, version)
    return record


def save(federation: Federation, path: Path) -> None:
    trainer, (last, before_joins, _) = federation._trainer, federation._training
    generation = read_record(path)["generation"] + 1 if (path / RECORD).exists() else 1
    named = {f"before-join-{i + 1}": at for i, at in enumerate(before_joins)} | {"model": last}
    record = {
        "format": checkpoints.FORMAT,
        "generation": generation,
        "checkpoints": list(named),
        "erased": federation.erased,
        "label_holder": trainer.samples.holder,
        "config": federation.config,
        "slots": trainer.network.slots._asdict(),
        "fingerprints": trainer.samples.fingerprints(),
        "environment": environment(1),
    }
    target = path / f"generation-{generation}"
    with folder.writing(path):
        try:
            for name, at in named.items():
                _save_checkpoint(target / name, at, trainer)
                checkpoints.check(target / name)
            folder.write_whole(path / RECORD, json.dumps(record, indent=1) + "\n")
        except (OSError, checkpoints.Damaged) as error:
            shutil.rmtree(target, ignore_errors=True)
            raise OSError(getattr(error, "strerror", None) or error) from error
    tidy(federation, path)


def tidy(federation: Federation, path: Path) -> None:
    """Remove every generation but the record's, and write the files that describe it."""
    with folder.writing(path):
        for stale in set(path.glob("generation-*")) - {path / f"generation-{read_record(path)['generation']}"}:
            shutil.rmtree(stale)
        folder.write_whole(path / "config.toml", tomli_w.dumps(federation.config))
        folder.write_whole(path / "history.csv", federation.history.to_csv(index=False))
        folder.write_whole(path / "summary.json", json.dumps(federation.summary(), indent=2) + "\n")


def _save_checkpoint(path: Path, at: Checkpoint, trainer: Trainer) -> None:
    """A party's weights and moments are stored only if it has trained them and is not erased."""
    names, arrays = trainer.network.slots.names, {}
    for where, leaf in jax.tree.leaves_with_path({tree: getattr(at, tree) for tree in _TREES}):
        if where[1].key == "top":
            arrays[leaf_name(where)] = leaf
        else:
            stored = (name for name in at.influenced_by if name in trainer.samples.parties)
            arrays |= {f"{leaf_name(where)}/slot-{names.index(name)}": leaf[names.index(name)] for name in stored}
    checkpoints.save(path, arrays, {f.name: getattr(at, f.name) for f in fields(at) if f.name not in _TREES})


def load(path: Path, record: dict[str, Any], samples: Samples) -> Federation:
    """`samples` may lack a party that is about to be erased."""
    for name, fingerprint in samples.fingerprints().items():
        if fingerprint != (stored := record["fingerprints"][name]):
            raise InputError(f"That is not the data of {path}: {name!r} has fingerprint {fingerprint}, not {stored}.")
    slots = Slots(**record["slots"] | {"names": tuple(record["slots"]["names"])})
    trainer = Trainer(record["config"], samples, slots)
    *before_joins, last = (
        _load_checkpoint(path / f"generation-{record['generation']}" / name, trainer) for name in record["checkpoints"]
    )
    return Federation(trainer, Training(last, tuple(before_joins), []), tuple(record["erased"]))


def _load_checkpoint(path: Path, trainer: Trainer) -> Checkpoint:
    try:
        arrays, facts = checkpoints.load(path)
    except checkpoints.Damaged as error:
        raise InputError(f"{path} is damaged: {error}. Train again, without the parties to be erased.") from error
    start = trainer.start(facts["optimizer"])
    moments = trainer.network.start_moments(trainer.rule(facts["optimizer"], facts["age"])[0], start.weights)

    def restored(where: Any, fresh: jax.Array) -> jax.Array:
        name = leaf_name(where)
        if where[1].key == "top":
            return jax.numpy.asarray(arrays[name].reshape(fresh.shape))
        return jax.numpy.asarray(np.stack([arrays.get(f"{name}/slot-{i}", x) for i, x in enumerate(np.asarray(fresh))]))

    trees = jax.tree.map_with_path(restored, {"weights": start.weights, "moments": moments, "best": start.weights})
    facts |= {name: tuple(facts[name]) for name in ("present", "influenced_by")}
    facts["history"] = tuple(map(tuple, facts["history"]))
    return replace(start, **trees, **facts)
