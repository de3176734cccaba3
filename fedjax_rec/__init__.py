"""Federated recommendation, with all clients batched and a whole round as one compiled JAX function."""

import gc
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

__version__ = version("fedjax-rec")


def _public() -> dict[str, Any]:
    """The public names. They load JAX and pandas, which `fedjax-rec --help` should not wait for."""
    collecting = gc.isenabled()
    gc.disable()  # importing makes no garbage, and searching for some would take a quarter of the time
    try:
        public = import_module("fedjax_rec.public")
    finally:
        if collecting:
            gc.enable()
    return {name: getattr(public, name) for name in ("__all__", *public.__all__)}


def __dir__() -> list[str]:
    return sorted(globals() | _public())


if TYPE_CHECKING:
    from fedjax_rec.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        globals().update(_public())
        if name not in globals():
            raise AttributeError(f"module 'fedjax_rec' has no attribute {name!r}")
        return globals()[name]
