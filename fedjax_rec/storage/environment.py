"""What a run was made with."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import jax

_PACKAGES = ("fedjax-rec", "jax", "jaxlib", "flax", "optax", "numpy")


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
