"""The config.toml of a stored folder. It is a copy for the user: the folder's record says what was run."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fedjax_rec.config.resolver import Layer, as_layer
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key
from fedjax_rec.storage.identity import Identity

CONFIG = "config.toml"


def unedited(folder: Path, keys: Mapping[str, Any], declared: Mapping[str, Key], free: Collection[str] = ()) -> Layer:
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
