"""The options that commands share, the keys that they stand for, and JAX's start with those keys."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fedjax_rec.errors import InputError

if TYPE_CHECKING:
    from fedjax_rec.key import Layer

# Those of the Python calls, which a key must not pass for.
_ARGUMENTS = (
    *("config", "out", "progress", "resume", "probes", "callback", "grid", "settings", "seeds", "together"),
    *("space", "trials", "workers", "executor", "scheduler", "blocks", "more_rounds"),
)
ConfigFile = Annotated[Path | None, Argument(metavar="[CONFIG.toml]", help="Keys in a file; options override it.")]
MethodName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="One of `fedjax-rec methods`, or your own as package.module:Class. Default: calibrated-sam.",
    ),
]
RunFolder = Annotated[Path, Argument(metavar="DIR", help="The --out of a finished run.")]
Source = Annotated[str, Argument(metavar="NAME|PATH", help="synthetic, a named data set, or a file or folder.")]
Events = Annotated[
    Path | None, Option("--tensorboard", metavar="DIR", help="Write each round's numbers there, as event files.")
]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any key; may be repeated.")]


def assignments(pairs: list[str] | None, option: str) -> dict[str, str]:
    keys: dict[str, str] = {}
    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{option} takes KEY=VALUE, not {pair!r}.")
        keys[key.strip()] = value
    return keys


def listed_ids(text: str) -> list[str]:
    """Ids between commas, as a line of a CSV file has them."""
    return [x.strip() for x in next(csv.reader([text], skipinitialspace=True), [])]


def given_keys(pairs: list[str] | None, **named: str | None) -> "Layer":
    """The keys of `--set` and of the named options. `data` is `data.source`."""
    from fedjax_rec.config import as_layer, full_name

    keys = as_layer(assignments(pairs, "--set"))
    for name, value in named.items():
        key = full_name(name)
        if value is not None and keys.setdefault(key, value) != value:
            raise InputError(f"--{name} {value} contradicts --set {key}={keys[key]}.")
    if options := keys.keys() & _ARGUMENTS:
        raise InputError(f"Unknown key {min(options)!r}. See --help for the command's own options.")
    return keys


def imported_keys(pairs: list[str] | None) -> "Layer":
    """The keys of `--set`, with each `package.module:Class` imported."""
    from fedjax_rec.config import imported

    return {key: imported(key, value) for key, value in given_keys(pairs).items()}


def axes(pairs: list[str] | None, keys: "Layer", option: str) -> dict[str, str]:
    from fedjax_rec.config import as_layer

    found = as_layer(assignments(pairs, option))
    if len(found) < len(pairs or []):
        raise InputError(f"{option} names a key twice. Give all its values at once, between commas.")
    if key := min(found.keys() & keys, default=None):
        raise InputError(f"{key} is both in the {option[2:]} and set to {keys[key]}. Give it once.")
    return found


def grid_axes(pairs: list[str] | None, keys: "Layer") -> dict[str, list[str]]:
    return {
        key: [x.strip() for x in values.split(",")] if values else []
        for key, values in axes(pairs, keys, "--grid").items()
    }


@contextmanager
def tracked(folder: Path | None) -> Iterator[None]:
    """A context whose runs are written as TensorBoard's event files, if a folder is named."""
    from fedjax_rec.reports.tensorboard import TensorBoard
    from fedjax_rec.runs.training.listeners import listening

    with TensorBoard(folder) if folder else nullcontext() as board, listening(board):
        yield


def start_jax(keys: "Layer", config: Path | None = None, hosts: str | None = None) -> None:
    """Make a CPU device of each core, or as many as `devices` asks for, and keep a compilation cache."""
    import jax

    from fedjax_rec.config import KEYS, as_layer
    from fedjax_rec.engine import set_flags, use_all_cores
    from fedjax_rec.engine.machine.cache import keep_compiled_programs

    from .hosts import join

    jax.config.update("jax_traceback_in_locations_limit", 0)  # only a profiler reads them, and they slow the compiler
    if jax.config.values["jax_num_cpu_devices"] < 0:
        use_all_cores(KEYS["devices"].check("devices", (as_layer(config) | keys).get("devices", 0)))
    else:
        set_flags()
    keep_compiled_programs(least_seconds=0)
    if hosts is not None:
        join(hosts)
