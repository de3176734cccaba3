"""The declaration of one configuration key."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fedjax_rec.errors import InputError

KeyValues = Mapping[str, Any]  # a value for each of some dotted keys
Layer = dict[str, Any]  # the same, where they are merged or changed
LARGEST_WHOLE = 2**31 - 1
_SMALLEST = 1.2e-38  # of float32
_LARGEST = 1e38
_FULL_RATE_CLIENTS = 500
_FULL_RATE_ITEMS = 1000


@dataclass(frozen=True)
class Key:
    """A setting, with its default and its meaning. A method lists its own in `keys`, by their dotted names.

    A traced key reaches the round as a JAX scalar, so that changing it compiles nothing and a sweep can vmap
    over it. Any other key is a plain Python value, which may set a shape or a branch.

    Attributes:
        default: a number, text or a bool.
        meaning: a few words for the manual.
        traced: by default, whether `default` is a float.
        off_at_zero: whether a traced key that is 0 arrives as a plain 0, so that its work can be left out of the
            program.
        least: the lowest number allowed.
        most: the highest number allowed.
        positive: whether 0 is refused.
        choices: the texts allowed, if there are any.
        auto: for a traced key that only scoring reads, what the value "auto" tries on validation after the default.

    Examples:
        >>> keys = {"prox.mu": fr.Key(0.01, "the pull towards the server's table", most=1)}
    """

    default: Any
    meaning: str = ""
    _: KW_ONLY
    traced: bool | None = None
    off_at_zero: bool = False
    least: float = 0
    most: float | None = None
    positive: bool = False
    choices: tuple[str, ...] = ()
    auto: tuple[float, ...] = ()
    several: bool = False  # whether it also takes a list, or values between commas
    optional: bool = False  # whether it is left out unless it is given
    never: bool = False  # whether "never" stands for the largest whole number
    incidental: bool = False  # whether it changes where and how fast a run goes, and its result only by rounding
    within_data: bool = False  # whether it is lowered to the number of users or of items, as a rank is

    def __post_init__(self) -> None:
        if self.traced is None:
            object.__setattr__(self, "traced", isinstance(self.default, float))
        if not isinstance(self.default, numbers.Real | str) or (self.traced and isinstance(self.default, str | bool)):
            raise InputError(f"A key is a number, text or a bool, and only a number is traced. Not {self.default!r}.")

    def check(self, name: str, value: Any) -> Any:
        """`value`, which may be text from a command line, in this key's type."""
        if self.several and (isinstance(value, list | tuple) or "," in str(value)):
            return self._list(name, value)
        if isinstance(self.default, bool):
            if str(value).lower() not in ("true", "false"):
                raise InputError(f"{name} must be true or false, not {value!r}.")
            return str(value).lower() == "true"
        if isinstance(self.default, str):
            if not isinstance(value, str | int) or (self.choices and value not in self.choices):
                wanted = f"one of {', '.join(self.choices)}" if self.choices else "text"
                raise InputError(f"{name} must be {wanted}, not {value!r}.")
            return str(value)
        if self.auto and value == "auto":
            return value
        if self.never and value == "never":
            return float(LARGEST_WHOLE)
        return self._number(name, value)

    def _list(self, name: str, value: Any) -> Any:
        entries = value.split(",") if isinstance(value, str) else value
        values = [replace(self, several=False).check(name, x) for x in entries]
        if not values or len(set(values)) < len(values):
            raise InputError(f"{name} must list different values, not {value!r}.")
        return values if len(values) > 1 else values[0]

    def _number(self, name: str, value: Any) -> float:
        whole = isinstance(self.default, int) and not self.traced
        try:
            number = float(value) if isinstance(value, str | numbers.Real) and type(value) is not bool else math.nan
        except (ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or (whole and number % 1):
            raise InputError(f"{name} must be a {'whole' if whole else 'finite'} number, not {value!r}.")
        if self.positive and number <= 0:
            raise InputError(f"{name} must be above 0, not {value}.")
        if number < self.least:
            raise InputError(f"{name} must be at least {self.least:,}, not {value}.")
        most = self.most
        if most is None:
            most = LARGEST_WHOLE if whole else _LARGEST
        if number > most:
            raise InputError(f"{name} must be at most {most:,}, not {value}.")
        if self.traced and 0 < abs(number) < _SMALLEST:
            raise InputError(f"{name}={value} is too small for float32, in which it would be 0.")
        return int(number) if whole else number


Keys = dict[str, Key]


def keys_of(*owners: type) -> Keys:
    """The keys that these classes and their base classes list in `keys`."""
    keys: Keys = {}
    for owner in owners:
        for base in reversed(owner.__mro__):
            if isinstance(listed := vars(base).get("keys"), Mapping):
                keys |= listed
        for name, key in keys.items():
            if not isinstance(key, Key):
                raise InputError(
                    f"{owner.__name__}.keys[{name!r}] must be a fr.Key, such as fr.Key({key!r}, 'its meaning')."
                )
    return keys


def defaults(keys: Keys) -> dict[str, Any]:
    return {name: key.check(name, key.default) for name, key in keys.items() if not key.optional}


def as_list(value: Any) -> list[Any]:
    """The value of a key that takes `several`."""
    return list(value) if isinstance(value, list | tuple) else [value]


class Sizes(NamedTuple):
    """What a preset may know of the data."""

    clients: int
    items: int
    histories: np.ndarray  # the lengths of the training histories, or of a sample
    silos: int = 0
    signal: float = math.inf  # under noise: the clients for each item, times the whole run's clip over its noise

    def by_signal(self, values: Mapping[float, float]) -> float:
        """From the `values` at some signals. Between those it is linear in both logarithms, and outside it is flat."""
        return float(np.exp(np.interp(np.log(self.signal), np.log(list(values)), np.log(list(values.values())))))


class Scaled(float):
    """A preset's rate that suits large data. On small data a run lowers it.

    The fewer the items or the clients, the more of the mean loss lies on one row, and the shorter a stable step.

    Attributes:
        against: if given, this is a decay or a ratio that rises as far as that key's rate falls.
    """

    against: str | None

    def __new__(cls, value: float, against: str | None = None) -> "Scaled":
        number = super().__new__(cls, value)
        number.against = against
        return number

    def at(self, sizes: Sizes) -> float:
        share = min(1, sizes.clients / _FULL_RATE_CLIENTS, sizes.items / _FULL_RATE_ITEMS)
        return self / share if self.against else self * share


class FromData(Scaled):
    """A preset's value that `rule` takes from the data. The number stands for it until the data is known."""

    rule: Callable[[Sizes], float]

    def __new__(cls, value: float, rule: Callable[[Sizes], float] = lambda _: math.nan) -> "FromData":
        number = float.__new__(cls, value)
        number.against = None
        number.rule = rule
        return number

    def at(self, sizes: Sizes) -> float:
        return self.rule(sizes)
