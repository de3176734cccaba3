"""The keys of a vertical run."""

import os
from typing import Any, TypeAlias

import pandas as pd

from fedjax_rec.config import KEYS as SHARED
from fedjax_rec.config import ConfigSource, merged
from fedjax_rec.data import SYNTHETIC
from fedjax_rec.engine import only, without
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import LARGEST_WHOLE, Key, Keys, KeyValues
from fedjax_rec.runs.planning import gather_layers

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | None
OPTIMIZERS = ("sgd", "adam", "hybrid")
NEVER = float(LARGEST_WHOLE)

OF_SYNTHETIC = {"data.rows": Key(40_000, "rows of `synthetic`", least=200, most=10**7)}
OF_TABLES = {
    "data.label": Key("", "the column to predict, which has two values"),
    "data.label_holder": Key("", "the party that holds it; by default the first"),
    "data.categorical": Key("", "columns of numbers that are categories, beside those named like `user_id`"),
}
OF_FILES = only(("data.separator", "data.encoding"), SHARED)
KEYS = {
    "seed": Key(0, "seed of the start and the batches"),
    "data.source": Key(SYNTHETIC, "`synthetic`, `ml-100k` or its folder, or a CSV file"),
    "data.seed": Key(0, "seed of the split and the generator"),
    **OF_SYNTHETIC,
    **OF_TABLES,
    **OF_FILES,
    "epochs": Key(100, "the most passes over the training rows", least=1, most=10**5),
    "patience": Key(2.0, "stop after this many epochs, and 100 steps, with no better validation AUC", positive=True),
    "eval.per_epoch": Key(8, "validations in an epoch", least=1),
    "batch_size": Key(512, "rows a step", least=1),
    "model.width": Key(16, "of every layer", least=1, most=4096),
    "weight_decay": Key(1e-5, "this times each weight is added to its gradient"),
    "optimizer": Key("sgd", "`sgd` has momentum 0.9, and `hybrid` is RAdam and then that", choices=OPTIMIZERS),
    "sgd.lr": Key(0.5, "learning rate of `sgd`", positive=True),
    "adam.lr": Key(0.005, "learning rate of `adam`", positive=True),
    "hybrid.lr": Key(0.025, "learning rate of the hybrid's RAdam", positive=True),
    "hybrid.switch": Key(170, "its steps, after which SGD takes over", least=1),
    "hybrid.sgd_lr": Key(0.3, "learning rate of that SGD", positive=True),
}
_EPOCH = Key(0.0, "", never=True)
_BY_PARTY = ("parties.", "joins.", "leaves.")


def gather(data: Source, config: ConfigSource, keys: KeyValues) -> dict[str, Any]:
    """A call's arguments as one layer of keys."""
    if not isinstance(data, str | os.PathLike | pd.DataFrame | None):
        raise InputError(f"Data is a name, a path or a DataFrame, not a {type(data).__name__}.")
    return merged(gather_layers(None, data, config, keys))


def resolve(given: KeyValues, of_source: Keys) -> dict[str, Any]:
    """Every key that applies, checked. `of_source` are those that the data's source takes."""
    foreign = without(of_source, OF_SYNTHETIC | OF_TABLES | OF_FILES)
    keys = without(foreign, KEYS)
    values = {key: spec.default for key, spec in keys.items()}
    for key, value in given.items():
        if key.startswith(_BY_PARTY[1:]):
            values[key] = _EPOCH.check(key, value)
        elif "data.categorical" in keys and (key.startswith("parties.") or key == "data.categorical"):
            values[key] = _names(key, value)
        elif key in keys:
            values[key] = keys[key].check(key, value)
        elif key in KEYS or key.startswith("parties."):
            raise InputError(f"{key} does not apply to {given.get('data.source', SYNTHETIC)}.")
        else:
            raise InputError(f"Unknown key {key!r}. {nearest(key, [*KEYS, *(f'{kind}NAME' for kind in _BY_PARTY)])}")
    return values


def _names(key: str, value: Any) -> list[str]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple):
        raise InputError(f"{key} must list columns, not {value!r}.")
    return [str(name).strip() for name in names if str(name).strip()]


def by_party(config: KeyValues, kind: str) -> dict[str, Any]:
    """The `parties`, `joins` or `leaves` keys, by the party's name."""
    return {key.removeprefix(f"{kind}."): value for key, value in config.items() if key.startswith(f"{kind}.")}


def without_party(config: KeyValues, party: str) -> dict[str, Any]:
    left = without([kind + party for kind in _BY_PARTY], dict(config))
    if "data.categorical" in left:
        left["data.categorical"] = [x for x in left["data.categorical"] if x not in config.get(f"parties.{party}", ())]
    return left
