"""Stored keys. A folder's config.toml is a copy for the user: its record says what was run."""

from collections.abc import Collection
from pathlib import Path

from fedjax_rec.errors import InputError
from fedjax_rec.key import Keys, KeyValues, Layer
from fedjax_rec.storage import IMPLIED_OF_DATA, Identity, completed

from .config import Config
from .objects import is_label
from .resolver import as_layer

CONFIG = "config.toml"
_ROOTS = ("method", "preset", "privacy.mechanism", "model.name")  # which choose the values of the other keys


def same_preset(stored: KeyValues, config: Config) -> bool:
    return all(stored.get(key) == config.values.get(key) for key in _ROOTS)


def inherited(stored: KeyValues, config: Config) -> Layer:
    """The `stored` keys that apply to `config`, as a layer. Under what the user gives, it stands in for the presets.

    The data must be named again, and so must any object.
    """
    layer = {}
    for name, value in completed(stored, config.values).items():
        key = config.keys.get(name)
        applies = name in config.values or (key and key.optional)
        of_data = name.startswith("data.") and name not in IMPLIED_OF_DATA
        if applies and not (of_data or (key and key.incidental) or name in _ROOTS or is_label(value)):
            layer[name] = value
    return layer


def unedited(folder: Path, keys: KeyValues, declared: Keys, free: Collection[str] = ()) -> Layer:
    """The file's keys, which must be the recorded `keys` but for the `free` ones. The data may have moved."""
    found = as_layer(folder / CONFIG) if (folder / CONFIG).exists() else dict(keys)
    if not found:
        raise InputError(f"{folder / CONFIG} is empty. Restore it, or remove it.")
    # A later release may have written the file, with the defaults of keys that the record does not know.
    known = {
        name: x for name, x in found.items() if name in keys or name not in declared or x != declared[name].default
    }
    if difference := Identity(known).difference(Identity(keys), declared, {"data.source", *free}):
        raise InputError(
            f"{folder / CONFIG} was edited after training: {difference}. Undo that. "
            "To train with other keys, copy the file and name a new folder."
        )
    return found
