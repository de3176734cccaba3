"""A digest of the user's own code, which a folder cannot hold but must recognise.

It is taken from the loaded bytecode, so it is that of the code which runs, in a notebook too. Comments,
docstrings and line numbers do not count. It follows the helpers and constants that the code names, within the
same package.
It covers lists, sets, dictionaries and the fields of objects too, except those that the code changes as it runs.
"""

import dis
import hashlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import jax
import numpy as np
import pandas as pd

# These are in the keys, or are only for reading.
_UNCOUNTED = {"presets", "mechanism_presets", "keys", "source", "space"}
_WRITES = ("STORE_GLOBAL", "STORE_DEREF")
_CHANGES = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "popitem", "remove", "discard", "clear"}


@dataclass
class _Walk:
    """One digest's way through the code of a package."""

    package: str
    changing: set[str]  # names whose values the code changes. The walk adds to them
    seen: list[int] = field(default_factory=list)


def describe(
    method: type | None, model: Any, probes: Sequence[Any], classes: Sequence[type], objects: Mapping[str, Any]
) -> dict[str, Any]:
    """`method` is None for a built-in one. `objects` are the values of keys, such as schedules."""
    functions = [getattr(probe, "function", type(probe)) for probe in probes]
    names = [getattr(x, "__name__", type(probe).__name__) for x, probe in zip(functions, probes, strict=True)]
    pieces: dict[str, Any] = {}
    for x in filter(None, (method, *classes, None if model is None else type(model), *functions)):
        pieces |= dict(_members(x)) if isinstance(x, type) else {getattr(x, "__name__", "a probe"): x}
    pieces |= objects
    for name, probe in zip(names, probes, strict=True):
        if not hasattr(probe, "function"):
            pieces.setdefault(f"{name}.settings", []).append(vars(probe))
    return {
        "class": method and method.__name__,
        "probes": names,
        "python": "{}.{}".format(*sys.version_info),
        "contents": _digests(pieces),
    }


def digest(x: Any) -> str:
    return _digests({"": x})[""]


def _digests(pieces: Mapping[str, Any]) -> dict[str, str]:
    changing: set[str] = set()

    def of(x: Any) -> str:
        package = _package(getattr(x, "func", x))
        walk = _Walk("" if package == "optax" else package, changing)
        return hashlib.sha256(_text(x, walk).encode()).hexdigest()[:16]

    for x in pieces.values():  # a first walk finds what any of the code changes
        of(x)
    return {name: of(x) for name, x in pieces.items() if name.rpartition(".")[2] not in changing or callable(x)}


def _package(x: Any) -> str:
    return str(getattr(x, "__module__", "")).partition(".")[0]


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    for owner in cls.__mro__:
        if _package(owner) not in ("fedjax_rec", "flax", "builtins"):
            for name, x in vars(owner).items():
                x = getattr(x, "fget", getattr(x, "__func__", getattr(x, "func", x)))
                x = inspect.unwrap(x) if callable(x) else x
                written = isinstance(x, FunctionType) and _package(x) == _package(owner)
                constant = not name.startswith("__") and not callable(x)
                if name not in _UNCOUNTED and (
                    not name.startswith("_") or constant or (written and x.__code__.co_filename != "<string>")
                ):
                    yield f"{owner.__name__}.{name}", x


def _text(x: Any, walk: _Walk) -> str:
    inner = partial(_text, walk=walk)
    seen = walk.seen
    if x is None or isinstance(x, int | float | str | bytes):
        return repr(x)
    if isinstance(x, tuple | frozenset):
        return str(list(map(inner, x)) if not isinstance(x, frozenset) else sorted(map(inner, x)))
    if isinstance(x, np.ndarray) and x.dtype == object:  # its bytes are addresses
        return inner(tuple(x.ravel()))
    if isinstance(x, np.ndarray | np.generic | jax.Array) and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return hashlib.sha256(np.asarray(x).tobytes()).hexdigest()
    if isinstance(x, partial):
        return inner((x.func, x.args, tuple(x.keywords.items())))
    if id(x) not in seen and (held := _held(x, walk)) is not None:
        seen.append(id(x))
        return inner(held)
    if isinstance(x, CodeType):
        walk.changing.update(_changed_names(x))
        return str([(op.opname, inner(op.argval)) for op in dis.get_instructions(x) if op.opname != "NOP"])
    x = inspect.unwrap(x) if callable(x) else x
    if isinstance(x, FunctionType) and _package(x) == "optax" and id(x) not in seen:  # its settings, but not its code
        seen.append(id(x))
        cells = (cell.cell_contents for cell in x.__closure__ or ())
        frozen = (tuple(c.items()) if isinstance(c, dict) else tuple(c) if isinstance(c, list) else c for c in cells)
        return inner((x.__qualname__, *frozen))
    if not isinstance(x, FunctionType | type) or _package(x) != walk.package or id(x) in seen:
        return str(getattr(x, "__name__", ""))
    seen.append(id(x))
    if isinstance(x, type):
        return inner(tuple(item for item in _members(x) if item[0].rpartition(".")[2] not in walk.changing))
    named = {name: x.__globals__[name] for name in _names(x.__code__, ("LOAD_GLOBAL",)) if name in x.__globals__}
    for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
        with suppress(ValueError):  # a cell that is still empty
            named[name] = cell.cell_contents
    passed_over = {"__class__", *_names(x.__code__, _WRITES), *walk.changing}
    constant = tuple(named[name] for name in sorted(named.keys() - passed_over))
    return inner((x.__code__, x.__defaults__, tuple((x.__kwdefaults__ or {}).items()), constant))


def _held(x: Any, walk: _Walk) -> Any:
    """What a container or a plain object holds, as a tuple or a frozenset. None for anything else."""
    if isinstance(x, list | range):
        return tuple(x)
    if isinstance(x, set):
        return frozenset(x)
    if isinstance(x, Mapping):
        return tuple(x.items())
    if isinstance(x, pd.Series | pd.DataFrame):
        return (pd.util.hash_pandas_object(x, categorize=False).to_numpy(),)
    plain = isinstance(x, SimpleNamespace | Namespace) or (walk.package and _package(type(x)) == walk.package)
    if plain and not isinstance(x, type) and hasattr(x, "__dict__"):
        return type(x), *(item for item in vars(x).items() if item[0] not in walk.changing)
    return None


def _changed_names(code: CodeType) -> Iterator[str]:
    """The `log` of `log.append(x)`, `log[i] = x` or `self.log[i] += x`. Its loads begin where the change does."""
    last_loaded: dict[Any, str] = {}
    for op in dis.get_instructions(code):
        start = op.positions and (op.positions.lineno, op.positions.col_offset)
        calls = op.opname in ("LOAD_ATTR", "LOAD_METHOD") and op.argval in _CHANGES
        if (calls or op.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")) and start in last_loaded:
            yield last_loaded[start]
        elif op.opname in ("STORE_ATTR", "STORE_GLOBAL") and code.co_name != "__init__":
            yield op.argval
        elif op.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
            last_loaded[start] = op.argval


def _names(code: CodeType, operations: Sequence[str]) -> Iterator[str]:
    for op in dis.get_instructions(code):
        if op.opname in operations:
            yield op.argval
        elif isinstance(op.argval, CodeType):
            yield from _names(op.argval, operations)


def names_in(member: Any) -> Iterator[str]:
    """The attributes that a class's member reads, if it is a function."""
    function = getattr(member, "fget", getattr(member, "__func__", member))
    if code := getattr(function, "__code__", None):
        yield from _names(code, ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"))
