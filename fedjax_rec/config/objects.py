"""Keys whose value may be a Python object: a part, an optimiser or a schedule. A file holds only its label."""

import importlib
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import optax
import pandas as pd

from fedjax_rec.attacks.attack import Attack
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Aggregator, Cohort, Sampler, UploadTransform
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key
from fedjax_rec.noise.interface import Mechanism
from fedjax_rec.storage import digest

from .keys import METRICS

CLASS_KEYS: dict[str, type] = {
    "server.rule": Aggregator,
    "attack.name": Attack,
    "upload.transforms": UploadTransform,
    "cohort.rule": Cohort,
    "client.sampler": Sampler,
    "privacy.mechanism": Mechanism,
}
OPTIMIZER_KEYS = ("client.optimizer", "server.optimizer")
_UNSCHEDULED = ("privacy.", "participation", "network.", "attack.", "data.")  # ε and shapes rest on these


class Chances(NamedTuple):
    ids: tuple[str, ...] | None  # without them, the values are in the order of the data's users
    values: tuple[float, ...]

    def of(self, data: Dataset) -> np.ndarray:
        if self.ids is None and len(self.values) != data.users:
            raise InputError(
                f"network.chances has {len(self.values):,} numbers, but the data has {data.users:,} users."
            )
        found = pd.Series(self.values, self.ids or data.user_ids).groupby(level=0).last().reindex(data.user_ids)
        found = found.mask(data.forgotten, 0)
        if found.isna().any():
            raise InputError(f"network.chances has none for the user {found.isna().idxmax()!r}.")
        return found.to_numpy()


def as_object(name: str, value: Any, key: Key | None) -> Any:
    """The checked object, or None if `value` is plain."""
    if name == "eval.metrics" and any(map(callable, metrics := value if isinstance(value, list | tuple) else [value])):
        return tuple(x if callable(x) else METRICS.check(name, x) for x in metrics)
    if name in CLASS_KEYS and not isinstance(value, str):
        classes = tuple(value) if name == "upload.transforms" and isinstance(value, list | tuple) else (value,)
        for x in classes:
            if not (isinstance(x, type) and issubclass(x, CLASS_KEYS[name])):
                raise InputError(f"{name} takes a subclass of {CLASS_KEYS[name].__name__}, and no instance. Not {x!r}.")
        if len({x.__name__ for x in classes}) < len(classes):
            raise InputError(f"{name} has two classes of one name.")
        return classes if name == "upload.transforms" else value
    if name == "network.chances" and not isinstance(value, str):
        try:
            chances = pd.Series(value, dtype=float)
        except (TypeError, ValueError):
            chances = pd.Series([math.nan])
        if not chances.between(0, 1).all():
            raise InputError("network.chances must give each user a number from 0 to 1.")
        by_id = isinstance(value, Mapping | pd.Series)
        return Chances(tuple(map(str, chances.index)) if by_id else None, tuple(chances))
    if name in OPTIMIZER_KEYS and (callable(value) or isinstance(value, optax.GradientTransformation)):
        if callable(value) and not isinstance(value(1.0), optax.GradientTransformation):
            raise InputError(f"{name} takes an optax optimiser, or a function from a learning rate to one.")
        return value
    if callable(value) and key and key.traced:
        if name.startswith(_UNSCHEDULED):
            raise InputError(f"{name} cannot follow a schedule.")
        key.check(name, float(value(0)))
        return value
    return None


def object_label(value: Any) -> str:
    if type(value) is tuple and not all(isinstance(x, type) for x in value):
        return f"<metrics {digest(tuple(digest(x) + getattr(x, '__name__', '') for x in value))[:8]}>"
    if isinstance(value, type) or type(value) is tuple:
        return f"<class {', '.join(x.__name__ for x in (value if isinstance(value, tuple) else [value]))}>"
    return f"<{getattr(value, '__name__', type(value).__name__).strip('<>')} {digest(value)[:8]}>"


def is_label(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"<class .*>|<\w+ [0-9a-f]{8}>", value) is not None


def imported(name: str, value: Any) -> Any:
    """The class that `package.module:Class` names. Only a caller's own words come here, and never a file's."""
    if name not in ("method", *CLASS_KEYS) or not isinstance(value, str) or ":" not in value:
        return value
    if name == "upload.transforms":
        return [imported("method", part) for part in value.split("+")]
    module, _, attribute = value.partition(":")
    if not all(word.isidentifier() for word in (*module.split("."), attribute)):
        raise InputError(f"Write a class as package.module:Class, not {value!r}.")
    try:
        found = importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"Cannot import {module}: {error}.") from error
    if not isinstance(getattr(found, attribute, None), type):
        raise InputError(f"The module {module} has no class {attribute}.")
    return getattr(found, attribute)
