"""A vertical run's folder. It holds no party's data, and one generation of checkpoints.

A change writes the next generation, points the record at it, and only then removes the one before.
"""

import re
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_rec.config import CONFIG, as_toml, unedited
from fedjax_rec.errors import InputError
from fedjax_rec.storage import VERTICAL, Output, checkpoints, environment, leaf_name

from .features import Samples, Slots
from .federation import Federation
from .keys import KEYS
from .trainer import Checkpoint, Trainer, Training

_TREES = ("weights", "moments", "best")


def read_record(path: Path) -> dict[str, Any]:
    record = VERTICAL.read(path)
    # An erasure that was killed may have left the party's keys in config.toml.
    free = [f"{kind}.{party}" for party in record["erased"] for kind in ("parties", "joins", "leaves")]
    unedited(
        path, record["config"], KEYS, [*free, "data.categorical", "data.separator", "data.encoding"] if free else ()
    )
    return record


def save(federation: Federation, path: Path) -> None:
    trainer = federation.trainer
    last, before_joins, _ = federation.training
    output = Output(path)
    generation = VERTICAL.read(path)["generation"] + 1 if output.has(VERTICAL.record) else 1
    named = {f"before-join-{i + 1}": at for i, at in enumerate(before_joins)} | {"model": last}
    record = {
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
    try:
        with output.writing():
            for name, at in named.items():
                _save_checkpoint(target / name, at, trainer)
                _load_checkpoint(target / name, trainer)  # the model before it goes only once this one has been read
        VERTICAL.write(output, record)
    except InputError:
        _remove_generation(target)
        raise
    tidy(federation, path)


def tidy(federation: Federation, path: Path) -> None:
    """Remove every generation but the record's, and write the files that describe it."""
    output = Output(path)
    current = f"generation-{VERTICAL.read(path)['generation']}"
    with output.writing():
        for entry in path.iterdir():
            if re.fullmatch(r"generation-\d+", entry.name) and entry.is_dir() and entry.name != current:
                _remove_generation(entry)
    output.write(CONFIG, as_toml(federation.config))
    output.write("history.csv", federation.history.to_csv(index=False))
    output.write("summary.json", federation.summary())


def _remove_generation(path: Path) -> None:
    for entry in path.glob("*"):
        if re.fullmatch(r"model|partial|before-join-\d+", entry.name):
            checkpoints.remove(entry)
    with suppress(OSError):  # it stays if the user has put a file there
        path.rmdir()


def _save_checkpoint(path: Path, at: Checkpoint, trainer: Trainer) -> None:
    """A party's weights and moments are stored only if it has trained them and is not erased."""
    names = trainer.network.slots.names
    arrays = {}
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
