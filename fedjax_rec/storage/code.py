"""A digest of the user's own code, which a folder cannot hold but must recognise.

It is taken from the loaded bytecode, so it is that of the code which runs, in a notebook too. Comments,
docstrings and line numbers do not count. It follows the helpers and constants that the code names, within the
same package. Lists, sets and dictionaries among those are passed over, since programs change them as they run.
"""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import jax
import numpy as np

# These are in the keys, or are only for reading.
_UNCOUNTED = {"presets", "mechanism_presets", "keys", "source", "space"}
_WRITES = ("STORE_GLOBAL", "STORE_DEREF")


def describe(method: type | None, model: Any, probes: Sequence[Any], classes: Sequence[type] = ()) -> dict[str, Any]:
    """`method` is None for a built-in one."""
    functions = [getattr(probe, "function", type(probe)) for probe in probes]
    names = [getattr(x, "__name__", type(probe).__name__) for x, probe in zip(functions, probes, strict=True)]
    parts: dict[str, Any] = {}
    for x in (method, *classes, None if model is None else type(model), *functions):
        if isinstance(x, type):
            parts |= dict(_members(x))
        elif x is not None:
            parts[getattr(x, "__name__", "a probe")] = x
    digests = {name: digest(x) for name, x in parts.items()}
    python = "{}.{}".format(*sys.version_info)
    return {"class": method and method.__name__, "probes": names, "python": python, "digests": digests}


def digest(x: Any) -> str:
    package = _package(getattr(x, "func", x))
    return hashlib.sha256(_text(x, "" if package == "optax" else package, []).encode()).hexdigest()[:16]


def _package(x: Any) -> str:
    return str(getattr(x, "__module__", "")).partition(".")[0]


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    for owner in cls.__mro__:
        if _package(owner) not in ("fedjax_rec", "flax", "builtins"):
            for name, x in vars(owner).items():
                x = getattr(x, "fget", getattr(x, "__func__", getattr(x, "func", x)))
                x = inspect.unwrap(x) if callable(x) else x
                written = isinstance(x, FunctionType) and _package(x) == _package(owner)
                if name not in _UNCOUNTED and (
                    not name.startswith("_") or (written and x.__code__.co_filename != "<string>")
                ):
                    yield f"{owner.__name__}.{name}", x


def _text(x: Any, package: str, seen: list[int]) -> str:
    inner = partial(_text, package=package, seen=seen)
    if x is None or isinstance(x, int | float | str | bytes):
        return repr(x)
    if isinstance(x, tuple | frozenset):
        return str(list(map(inner, x)) if not isinstance(x, frozenset) else sorted(map(inner, x)))
    if isinstance(x, np.ndarray | np.generic | jax.Array) and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return hashlib.sha256(np.asarray(x).tobytes()).hexdigest()
    if isinstance(x, partial):
        return inner((x.func, x.args, tuple(x.keywords.items())))
    if isinstance(x, CodeType):
        return str([(op.opname, inner(op.argval)) for op in dis.get_instructions(x) if op.opname != "NOP"])
    x = inspect.unwrap(x) if callable(x) else x
    if isinstance(x, FunctionType) and _package(x) == "optax" and id(x) not in seen:  # its settings, but not its code
        seen.append(id(x))
        cells = (cell.cell_contents for cell in x.__closure__ or ())
        frozen = (tuple(c.items()) if isinstance(c, dict) else tuple(c) if isinstance(c, list) else c for c in cells)
        return inner((x.__qualname__, *frozen))
    if not isinstance(x, FunctionType | type) or _package(x) != package or id(x) in seen:
        return str(getattr(x, "__name__", ""))
    seen.append(id(x))
    if isinstance(x, type):
        return inner(tuple(_members(x)))
    named = {name: x.__globals__[name] for name in _names(x.__code__, ("LOAD_GLOBAL",)) if name in x.__globals__}
    for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
        with suppress(ValueError):  # a cell that is still empty
            named[name] = cell.cell_contents
    constant = tuple(named[name] for name in sorted(named.keys() - {"__class__", *_names(x.__code__, _WRITES)}))
    return inner((x.__code__, x.__defaults__, tuple((x.__kwdefaults__ or {}).items()), constant))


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
