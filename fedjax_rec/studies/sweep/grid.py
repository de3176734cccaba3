"""From a grid to checked settings, and from those to groups that share one compilation."""

import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedjax_rec.config.keys import KEYS, Key
from fedjax_rec.config.resolver import OFF_AT_ZERO, Config, Layer, as_layer, resolve
from fedjax_rec.errors import InputError

_MOST_RUNS = 100_000


def expand(layers: Sequence[Layer], grid: Mapping[str, Any]) -> tuple[list[str], list[Config]]:
    """The grid's keys, and the configuration of each combination. The last key changes fastest."""
    axes = {}
    for key, values in as_layer(grid).items():
        if key == "seed":
            raise InputError("The seed is not a grid key: give the number of seeds with --seeds, or seeds= in Python.")
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"The grid needs a list of values for {key}, not {values!r}.")
        axes[key] = list(values)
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


def seed_list(seeds: int | Iterable[int], first: int) -> list[int]:
    """A count of seeds from `first` on, or the seeds themselves."""
    if isinstance(seeds, numbers.Number | str) or not isinstance(seeds, Iterable):
        count = Key(1, "", least=1, most=_MOST_RUNS).check("seeds", seeds)
        seeds = range(first, first + count)
    checked = [KEYS["seed"].check("seed", seed) for seed in seeds]
    if not checked or len(set(checked)) < len(checked):
        raise InputError(f"seeds must be a count, or a list of different seeds, not {checked}.")
    return checked


def describe(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in setting.items()) or "the only setting"


def data_keys(config: Config) -> tuple[tuple[str, Any], ...]:
    return tuple((key, value) for key, value in config.values.items() if key.startswith("data."))


def compile_groups(configs: Sequence[Config]) -> list[list[int]]:
    """The settings that differ only in traced numbers. Groups on the same data come one after another."""
    by_data: dict[Any, dict[Any, list[int]]] = {}
    for i, config in enumerate(configs):
        structure = tuple(
            (key, None if isinstance(value, float) or key in OFF_AT_ZERO else value)
            for key, value in config.settings().items()
        )
        groups = by_data.setdefault(data_keys(config), {})
        groups.setdefault((config.method, config["eval.users"], structure), []).append(i)
    return [group for groups in by_data.values() for group in groups.values()]


def covering(configs: Sequence[Config]) -> Config:
    """A configuration whose simulator can run all of a group: SAM on if any has it, and room for any cohort."""
    first = configs[0]
    widest = {key: max(config[key] for config in configs) for key in (*OFF_AT_ZERO, "rounds") if key in first.values}
    return first.replace(widest | {"participation": min(c["participation"] for c in configs)})
