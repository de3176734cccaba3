"""The folders of runs, sweeps, tunings and vertical runs: their records, and whether a command asks for the same.

A record is a JSON file. It is written before any other file, and so tells our folders from the user's.
"""

import json
import platform
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax

from fedjax_rec.errors import InputError
from fedjax_rec.key import Keys

from .folder import UNREADABLE, Output, check_format, log
from .migrations import Record, completed, same_value

_PACKAGES = ("fedjax-rec", "jax", "jaxlib", "flax", "optax", "numpy")


@dataclass(frozen=True)
class Identity:
    """What makes two runs the same run. Where `code` is empty or `data` is None, that part is unknown."""

    keys: Mapping[str, Any] = field(default_factory=dict)
    code: Mapping[str, Any] = field(default_factory=dict)  # the user's own, as `code.describe` gives it
    data: str | None = None  # the fingerprint

    def difference(self, now: "Identity", declared: Keys, free: Collection[str] = ()) -> str | None:
        """Why `now` is not this stored run. The `free` keys may differ, as may those declared incidental."""
        stored = completed(self.keys, now.keys)
        asked = completed(now.keys, self.keys)
        for name in stored | asked:
            old = stored.get(name, "unset")
            new = asked.get(name, "unset")
            key = declared.get(name)
            # A release may add a key, or stop giving one to a method. Then it has its default on the other side.
            unchanged = key and not key.optional and stored.get(name, key.default) == asked.get(name, key.default)
            if not (same_value(old, new, self.code) or unchanged or name in free or (key and key.incidental)):
                return f"it has {name}={old}, not {new}"
        for name, subject in (("class", "method is"), ("probes", "probes are")):
            if self.code and now.code and (old := self.code[name]) != (new := now.code[name]):
                return f"its {subject} {old or 'none of your own'}, not {new or 'none of your own'}"
        if self.comparable(now):
            old = self.code["contents"]
            new = now.code["contents"]
            if changed := sorted(name for name in old | new if old.get(name) != new.get(name)):
                return f"the code of {', '.join(changed)} has changed"
        if self.data and now.data and self.data != now.data:
            return f"its data has fingerprint {self.data}, not {now.data}"
        return None

    def comparable(self, now: "Identity") -> bool:
        """Whether both have today's digests, from one Python. Another compiles the source to other instructions."""
        return "contents" in self.code and self.code["python"] == now.code.get("python")


class Store(NamedTuple):
    """One kind of folder."""

    noun: str
    record: str  # the file's name
    format: int

    def resumed(self, output: Output, resume: bool) -> Path | None:
        """The folder, if it holds work of this kind to `resume`. Otherwise the folder must be unused."""
        if resume and output.has(self.record):
            return output.path
        output.check_unused([self.record] if resume else ())
        return None

    def read(self, path: Path, parse: Callable[[Record], Any] = dict) -> Any:
        """What `parse` makes of the record, which may have an earlier format."""
        try:
            record = json.loads((path / self.record).read_bytes())
            check_format(path, record["format"], self.format)
        except InputError:
            raise
        except UNREADABLE as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(
                f"{path} is not the folder of a {self.noun}: cannot read its {self.record} ({reason})."
            ) from error
        try:
            return parse(record)
        except (KeyError, TypeError) as error:
            raise InputError(f"{path / self.record} is damaged ({error}).") from error

    def write(self, output: Output, record: Mapping[str, Any]) -> None:
        output.write(self.record, {"format": self.format, **record})

    def check(self, path: Path, stored: Identity, now: Identity, declared: Keys, free: Collection[str] = ()) -> None:
        """Raise `InputError` unless `now` has the keys, the code and the data that the folder was made with."""
        if difference := stored.difference(now, declared, free):
            self.refuse(path, difference)
        if _has_own_code(now) and not stored.comparable(now):
            _warn_once(path)

    def refuse(self, path: Path, difference: str) -> NoReturn:
        raise InputError(f"That is not the {self.noun.removeprefix('single ')} in {path}: {difference}.")


RUN = Store("single run", "run.json", 4)
SWEEP = Store("sweep", "sweep.json", 3)
TUNING = Store("tuning", "tune.json", 2)
OVER_TIME = Store("comparison over time", "over-time.json", 1)
VERTICAL = Store("vertical run", "vertical.json", 2)


def _has_own_code(identity: Identity) -> bool:
    """The settings of a built-in probe are no code."""
    return any(not name.endswith(".settings") for name in identity.code.get("contents", ()))


@cache
def _warn_once(path: Path) -> None:
    log.warning(
        "%s was made by an earlier release or another Python, so your code cannot be compared with the code that "
        "made it. Make sure that it is the same.",
        path,
    )


def environment(devices: int) -> dict[str, Any]:
    return {
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
        "device": jax.local_devices()[0].device_kind,
        "devices": devices,
    }


def devices_in_words(environment: Mapping[str, Any]) -> str:
    kind = environment["device"]
    count = environment["devices"]
    return f"{count} {'CPU' if kind == 'cpu' else kind} device{'s' if count > 1 else ''}"
