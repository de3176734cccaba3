"""What a tuning searches over."""

import math
import random
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fedjax_rec.config import KEYS, Config, as_layer, resolve
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, Layer

_RATES = ("client.lr", "private.lr_scale", "private.weight_decay", "server.lr", "server.weight_decay")
_OWN_RATE = re.compile(r"(.*[._])?(lr|lr_scale|rate|eta|step_size|weight_decay)")  # among a user's own keys
_EDGE = 0.05  # of a range's length


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool

    def suggest(self, trial: Any, name: str) -> float:
        return (trial.suggest_int if isinstance(self.low, int) else trial.suggest_float)(
            name, self.low, self.high, log=self.log
        )

    def size(self) -> float:
        return self.high - self.low + 1 if isinstance(self.low, int) else math.inf

    def draw(self, draws: random.Random) -> float:
        return (
            draws.randint(self.low, int(self.high)) if isinstance(self.low, int) else draws.uniform(self.low, self.high)
        )

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def edge(self, value: float) -> str | None:
        low, high, value = (math.log(x) if self.log else x for x in (self.low, self.high, value))
        share = (value - low) / (high - low)
        return "lower" if share < _EDGE else "upper" if share > 1 - _EDGE else None

    def __str__(self) -> str:
        return f"{self.low!r}..{self.high!r}{':log' if self.log else ''}"


class Choices(tuple[Any, ...]):
    def suggest(self, trial: Any, name: str) -> Any:
        return trial.suggest_categorical(name, self)

    def size(self) -> float:
        return len(self)

    def draw(self, draws: random.Random) -> Any:
        return draws.choice(self)

    def edge(self, value: Any) -> str | None:
        numbers = len(self) > 2 and all(type(x) in (int, float) for x in self)
        return {min(self): "lower", max(self): "upper"}.get(value) if numbers else None

    def __str__(self) -> str:
        return ",".join(map(str, self))


Space = dict[str, Range | Choices]


def default_space(config: Config, given: Layer) -> Layer:
    """The method's own, or else its learning rates and decays from a tenth to ten times the preset's."""
    own = [key for key in config.values if key not in KEYS and _OWN_RATE.fullmatch(key)]
    rates = {key: x for key in (*_RATES, *own) if isinstance(x := config.values.get(key), float) and x > 0}
    around = {key: _around(x, config.keys[key]) for key, x in rates.items()}
    space = config.method.space or around
    return {key: x for key, x in space.items() if key not in given and key not in config.idle_rates}


def _around(value: float, key: Key) -> tuple[float, float, str]:
    return max(value / 10, key.least), min(value * 10, math.inf if key.most is None else key.most), "log"


def parse_space(space: Any, layers: list[Layer]) -> Space:
    """Each key has `LOW..HIGH`, `LOW..HIGH:log` or `A,B,C`. In Python a tuple is a range, and a list choices."""
    if not isinstance(space, Mapping) or not space:
        raise InputError("There is nothing to tune. Give a space, such as --space client.lr=0.1..10:log.")
    return {key: _axis(key, given, layers) for key, given in as_layer(space).items()}


def _axis(key: str, given: Any, layers: list[Layer]) -> Range | Choices:
    if key in ("seed", "method", "protocol", "eval.select", "eval.k", "eval.users", "eval.items") or key.startswith(
        "data."
    ):
        raise InputError(f"{key} cannot be tuned: trials must share the method, the data and the metric.")

    def checked(values: Iterable[Any]) -> list[Any]:
        return [resolve([*layers, {key: value}])[key] for value in values]

    if isinstance(given, str) and ".." in given:
        low, _, rest = given.partition("..")
        given = low, *rest.split(":")
    if not isinstance(given, tuple):
        values = (given.split(",") if given else []) if isinstance(given, str) else given
        if not isinstance(values, Iterable) or not (values := checked(values)):
            raise InputError(f"The space of {key} is empty. Give LOW..HIGH, LOW..HIGH:log or A,B,C.")
        return Choices(dict.fromkeys(values))
    if len(given) < 2 or given[2:] not in ((), ("log",)):
        raise InputError(f"The range of {key} must be LOW..HIGH or LOW..HIGH:log, not {given!r}.")
    low, high = checked(given[:2])
    if not all(type(x) in (int, float) for x in (low, high)):
        raise InputError(f"{key} is no number, so it has no range. List its values between commas.")
    if low >= high:
        raise InputError(f"The range of {key}, {low}..{high}, is {'empty' if low == high else 'reversed'}.")
    if given[2:] and low <= 0:
        raise InputError(f"The range of {key} is logarithmic, so it must start above 0.")
    return Range(low if type(low) is type(high) else float(low), high, bool(given[2:]))
