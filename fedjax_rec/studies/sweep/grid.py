"""From a grid to checked settings, and from those to groups that share one compilation."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedjax_rec.config.config import Config
from fedjax_rec.config.objects import imported
from fedjax_rec.config.resolver import Layer, as_layer, data_part, resolve
from fedjax_rec.errors import InputError

_MOST_RUNS = 100_000


def expand(layers: Sequence[Layer], grid: Mapping[str, Any]) -> tuple[list[str], list[Config]]:
    """The grid's keys, and the configuration of each combination. The last key changes fastest."""
    if not isinstance(grid, Mapping):
        raise InputError(f"A grid maps each key to a list of values, as in {{'client.lr': [0.1, 1]}}, not {grid!r}.")
    axes = {}
    for key, values in as_layer(grid).items():
        if key == "seed":
            raise InputError("The seed is not a grid key: give the number of seeds with --seeds, or seeds= in Python.")
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"The grid needs a list of values for {key}, not {values!r}.")
        axes[key] = [imported(key, value) for value in values]
        if not axes[key]:
            raise InputError(f"The grid has no values for {key}.")
    points = list(itertools.islice(itertools.product(*axes.values()), _MOST_RUNS + 1))
    if len(points) > _MOST_RUNS:
        raise InputError(f"The grid has more than {_MOST_RUNS:,} settings.")
    configs = [resolve([*layers[:-1], layers[-1] | dict(zip(axes, point, strict=True))]) for point in points]
    seen = set()
    for config in configs:
        point = tuple(config[key] for key in axes)
        if point in seen:
            raise InputError(f"The grid repeats a value: {describe(dict(zip(axes, point, strict=True)))} comes twice.")
        seen.add(point)
    return list(axes), configs


def describe(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in setting.items()) or "the only setting"


def data_keys(config: Config) -> tuple[tuple[str, Any], ...]:
    return tuple(data_part(config.values).items())


def compile_groups(configs: Sequence[Config]) -> list[list[int]]:
    """The settings that differ only in traced numbers. Groups on the same data come one after another."""
    by_data: dict[Any, dict[Any, list[int]]] = {}
    for i, config in enumerate(configs):
        traced = config.may_vary()
        structure = tuple((key, None if key in traced else value) for key, value in config.settings().items())
        groups = by_data.setdefault(data_keys(config), {})
        groups.setdefault((config.method, config["eval.users"], structure), []).append(i)
    return [group for groups in by_data.values() for group in groups.values()]


def covering(configs: Sequence[Config]) -> Config:
    """A configuration whose simulator can run all of a group: SAM on if any has it, and room for any cohort."""
    first = configs[0]
    optional = [name for name, key in first.keys.items() if key.off_at_zero and name in first.values]
    widest = {key: max((config[key] for config in configs), key=abs) for key in (*optional, "rounds")}
    return first.replace(widest | {"participation": min(c["participation"] for c in configs)})
