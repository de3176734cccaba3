"""From a grid and named settings to checked settings, and from those to groups that share one compilation."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fedjax_rec.config import Config, NotApplicable, as_layer, data_part, imported, merged, resolve
from fedjax_rec.data import NOTHING_HELD_OUT
from fedjax_rec.engine import without
from fedjax_rec.errors import InputError
from fedjax_rec.key import Layer

_MOST_RUNS = 100_000
# From a setting's name, its point of the grid and today's configuration for it, to the keys that it takes from a store.
Inherited = Callable[[str, Layer, Config], Layer]


class Setting(NamedTuple):
    name: str  # empty in a sweep with no named settings
    config: Config


class Design:
    """What a sweep was asked for: common keys, named settings, and grids."""

    def __init__(self, layers: Sequence[Layer], grid: Any = None, settings: Any = None) -> None:
        given = merged(layers)
        self._layers = [without(("grid", "settings"), layer) for layer in layers]
        self._grid = _axes(given.get("grid", {})) | {
            key: [imported(key, x) for x in values] for key, values in _axes({} if grid is None else grid).items()
        }
        named = given.get("settings") if settings is None else settings
        if named is not None and not (
            named and isinstance(named, Mapping) and all(isinstance(x, Mapping) for x in named.values())
        ):
            raise InputError(
                f"Settings map each name to its keys, as in {{'no SAM': {{'sam.rho_shared': 0}}}}, not {named!r}."
            )
        self.named = {str(name): as_layer(keys) for name, keys in named.items()} if named else {"": {}}
        self._grids = {name: self._grid | _axes(keys.pop("grid", {})) for name, keys in self.named.items()}
        if named and ("" in self.named or any("seed" in keys for keys in self.named.values())):
            raise InputError("A setting needs a name, and has no seed of its own: give --seeds.")
        if settings is not None:
            self.named = {name: {key: imported(key, x) for key, x in keys.items()} for name, keys in self.named.items()}
        self.keys = list(dict.fromkeys(key for axes in self._grids.values() for key in axes))
        self._unfit: dict[str, InputError] = {}
        self.inherit(lambda name, point, config: {})
        if any(setting.config["data.split"] == "none" for setting in self.settings):
            raise InputError(NOTHING_HELD_OUT)
        for key, error in self._unfit.items():
            if not any(key in setting.config.values for setting in self.settings):
                raise InputError(f"{key} fits none of the settings. {error}")

    def inherit(self, inherited: Inherited) -> None:
        """Resolve the `settings`. A key that was not given comes from a stored sweep if it can, or else a preset."""
        self._inherited = inherited
        self.settings = [Setting(name, config) for name in self.named for config in self._expanded(name)]

    def _expanded(self, name: str) -> list[Config]:
        """The configuration of each combination. The last key changes fastest."""
        axes = self._grids[name]
        configs: dict[str, Config] = {}
        if math.prod(map(len, axes.values())) > _MOST_RUNS:
            raise InputError(f"The grid has more than {_MOST_RUNS:,} settings.")
        for point in itertools.product(*axes.values()):
            config = self.resolve(name, dict(zip(axes, point, strict=True)))
            # A named setting passes over the axes that it sets itself or does not take.
            used = {key: config[key] for key in axes if key in config.values and key not in self.named[name]}
            if configs.setdefault(describe(used), config) is not config and len(used) == len(axes):
                raise InputError(f"The grid repeats a value: {describe(used)} comes twice.")
        return list(configs.values())

    def resolve(self, name: str, point: Layer) -> Config:
        config = self._resolve(name, point, {})
        stored = self._inherited(name, point, config)
        return self._resolve(name, point, stored) if stored else config

    def _resolve(self, name: str, point: Layer, stored: Layer) -> Config:
        """Among named settings, a common key applies to those that take it."""
        common = [stored, *self._layers[:-1], self._layers[-1] | point]
        own = self.named[name]
        while True:
            try:
                return resolve([*common, own])
            except NotApplicable as error:
                if not name or error.key in own or error.key not in merged(common):
                    raise (InputError(f"In the setting {name!r}: {error}") if name else error) from None
                self._unfit[error.key] = error
                common = [without([error.key], layer) for layer in common]


def _axes(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping):
        raise InputError(f"A grid maps each key to a list of values, as in {{'client.lr': [0.1, 1]}}, not {grid!r}.")
    axes = {}
    for key, values in as_layer(grid).items():
        if key == "seed":
            raise InputError("The seed is not a grid key: give the number of seeds with --seeds, or seeds= in Python.")
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"The grid needs a list of values for {key}, not {values!r}.")
        axes[key] = list(values)
        if not axes[key]:
            raise InputError(f"The grid has no values for {key}.")
    return axes


def describe(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in setting.items()) or "the only setting"


def data_keys(config: Config) -> tuple[tuple[str, Any], ...]:
    return tuple(data_part(config.values).items())


def compile_groups(configs: Sequence[Config]) -> list[list[int]]:
    """The settings that differ only in traced numbers. Groups on the same data come one after another."""
    by_data: dict[Any, dict[Any, list[int]]] = {}
    for i, config in enumerate(configs):
        groups = by_data.setdefault(data_keys(config), {})
        groups.setdefault(_alike(config), []).append(i)
    return [group for groups in by_data.values() for group in groups.values()]


def families(configs: Sequence[Config]) -> list[list[list[int]]]:
    """The groups of `compile_groups`, with those side by side that differ only in their number of clients."""
    found: dict[Any, list[list[int]]] = {}
    for group in compile_groups(configs):
        config = configs[group[0]].replace({"data.clients": 0})
        found.setdefault((frozenset(data_keys(config)), _alike(config)), []).append(group)
    return list(found.values())


def _alike(config: Config) -> Any:
    return config.program(), config["eval.users"], config.values.get("network.chances")


def covering(configs: Sequence[Config]) -> Config:
    """A configuration whose simulator can run all of a group: SAM on if any has it, and room for any cohort."""
    first = configs[0]
    optional = [name for name, key in first.keys.items() if key.off_at_zero and name in first.values]
    widest = {key: max((config[key] for config in configs), key=abs) for key in (*optional, "rounds")}
    return first.replace(widest | {"participation": min(c["participation"] for c in configs)})
