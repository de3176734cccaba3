"""A run's complete configuration, from a preset, a file and the caller's keys, in rising order of rank."""

import math
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from flax.traverse_util import unflatten_dict

from fedjax_rec.data.sources import DATAFRAME, SYNTHETIC
from fedjax_rec.data.text import read_text
from fedjax_rec.engine.method import Method
from fedjax_rec.engine.probes import FunctionProbe, Probe
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.experiment.keys import KEYS, Key
from fedjax_rec.methods import METHODS
from fedjax_rec.privacy.accounting import noise_scale

Layer = dict[str, Any]
ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | None
RADII = ("sam.rho_shared", "sam.rho_private")
_NOISE_KEYS = ("privacy.noise", "privacy.epsilon")
_OUTSIDE_THE_ROUND = {
    "method",
    "preset",
    "rounds",
    "seed",
    "eval.every",
    "eval.k",
    "eval.select",
    "eval.users",
}


@dataclass(frozen=True)
class Config:
    """A method, and a checked value for every key that applies to it."""

    method: type[Method]
    values: dict[str, Any]
    probes: tuple[Probe, ...] = ()

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        """With other values, which are not checked."""
        return Config(self.method, self.values | dict(changes), self.probes)

    @property
    def selection(self) -> str:
        """The validation metric that picks the best round."""
        return f"{self['eval.select']}@{self['eval.k']}"

    def settings(self) -> dict[str, Any]:
        """The keys that the round reads, with the noise as a scale."""
        settings = {
            key: value
            for key, value in self.values.items()
            if key not in _OUTSIDE_THE_ROUND and key not in _NOISE_KEYS and not key.startswith("data.")
        }
        settings["whole_table"] = self.method.whole_table
        if self.method.uploads and not _depends_on_data(self.values):
            settings["privacy.noise"] = noise_scale(self.values)
        # SAM doubles the work of a step, so a radius of 0 is compiled in: an int is structure.
        return settings | {key: 0 for key in RADII if settings.get(key) == 0}

    def kept_tables(self, clients: int) -> int:
        """Enough past server tables that, but for one chance in a million, every local copy has its own."""
        if self.values.get("eval.table") != "local":
            return 0
        share = max(round(self["participation"] * clients), 1) / clients
        return 1 if share == 1 else min(self["rounds"], math.ceil(math.log(1e-6 / clients) / math.log1p(-share)))

    def to_toml(self) -> str:
        return tomli_w.dumps(unflatten_dict(self.values, sep="."))


def as_layer(source: ConfigSource) -> Layer:
    """Dotted keys from a mapping, nested or not, or from a TOML file."""
    if source is None:
        return {}
    if not isinstance(source, Mapping):
        try:
            source = tomllib.loads(read_text(Path(source), "utf-8"))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{source} is not valid TOML: {error}.") from error
    layer: Layer = {}
    for key, value in source.items():
        if isinstance(value, Mapping):
            layer |= {f"{key}.{inner}": x for inner, x in as_layer(value).items()}
        else:
            layer["data.source" if key == "data" else str(key)] = value
    return layer


def resolve(layers: Sequence[Layer]) -> Config:
    """Check the layers, of which a later one overrides an earlier, and fill in the preset and the defaults."""
    given = {key: value for layer in layers for key, value in layer.items()}
    method = find_method(given.get("method", KEYS["method"].default))
    name = KEYS["preset"].check("preset", given.get("preset", KEYS["preset"].default))
    if name not in method.presets:
        raise InputError(f"{method.name} has no preset {name!r}. {nearest(name, method.presets)}")
    preset = method.presets[name]

    scopes = {"all", "uploads"} if method.uploads else {"all"}
    keys = {key: spec for key, spec in KEYS.items() if spec.scope in scopes or key in preset}
    keys |= {key: Key(value, "", least=-math.inf, most=math.inf) for key, value in preset.items() if key not in KEYS}
    values = {key: spec.default for key, spec in keys.items()}
    if method.uploads:
        keys["privacy.epsilon"] = KEYS["privacy.epsilon"]
    for layer in (preset, *layers):
        if all(key in layer for key in _NOISE_KEYS):
            raise InputError("Give privacy.noise or privacy.epsilon, not both: each sets the other.")
        for key, value in layer.items():
            if key in _NOISE_KEYS:
                values = {other: x for other, x in values.items() if other not in _NOISE_KEYS}
            if key not in ("method", "probes") and not key.startswith("data."):
                values[key] = _find_key(key, keys, method.name).check(key, value)
    values |= {"method": method.name} | resolve_data({k: v for k, v in given.items() if k.startswith("data.")})
    _check_together(values)
    ordered = {key: values[key] for key in (*KEYS, *values) if key in values}
    config = Config(method, ordered, _as_probes(given.get("probes", ())))
    for probe in config.probes:
        probe.check(method(config.settings()))
    return config


def _as_probes(probes: Any) -> tuple[Probe, ...]:
    probes = probes if isinstance(probes, list | tuple) else [probes]
    for probe in probes:
        if isinstance(probe, type) or not (isinstance(probe, Probe) or callable(probe)):
            raise InputError(
                f"A probe is a function of one client's view, or one like fr.theory.Skew(), not {probe!r}."
            )
    return tuple(dict.fromkeys(probe if isinstance(probe, Probe) else FunctionProbe(probe) for probe in probes))


def resolve_data(given: Layer) -> dict[str, Any]:
    """The `data.*` keys that apply to the source."""
    source = given.get("data.source", SYNTHETIC)
    scopes = {"all", *{SYNTHETIC: ["synthetic"], DATAFRAME: ["table"]}.get(str(source), ["table", "file"])}
    keys = {key: spec for key, spec in KEYS.items() if key.startswith("data.") and spec.scope in scopes}
    checked = {key: _find_key(key, keys, f"loading {source}").check(key, value) for key, value in given.items()}
    return {key: spec.default for key, spec in keys.items()} | checked


def find_method(method: Any) -> type[Method]:
    if isinstance(method, type) and issubclass(method, Method):
        return method
    if not isinstance(method, str):
        raise InputError(f"A method is a name or a subclass of fr.Method, not {method!r}.")
    if method not in METHODS:
        raise InputError(f"Unknown method {method!r}. {nearest(method, METHODS)}")
    return METHODS[method]


def _find_key(key: str, keys: Mapping[str, Key], subject: str) -> Key:
    if key in keys:
        return keys[key]
    if key in KEYS:
        raise InputError(f"{key} does not apply to {subject}.")
    raise InputError(f"Unknown key {key!r}. {nearest(key, {*KEYS, *keys})}")


def _depends_on_data(values: Mapping[str, Any]) -> str | None:
    """The setting, if any, under which the server would learn from a client more than its noisy upload."""
    found = [("server.average", "touched"), ("server.weights", "size")]
    return next((f"{key}={value}" for key, value in found if values.get(key) == value), None)


def _check_together(values: Mapping[str, Any]) -> None:
    if "privacy.epsilon" in values and values["privacy.clip"] == 0:
        raise InputError("privacy.epsilon needs a bound on uploads: set privacy.clip, or set privacy.noise instead.")
    if noise_scale(values) > 0 and (setting := _depends_on_data(values)):
        raise InputError(
            f"{setting} tells the server about each client's history, so it cannot go with noise. "
            "Set privacy.noise=0 as well."
        )
    if values.get("buffer.rank", 0) > values["model.dim"]:
        raise InputError(f"buffer.rank={values['buffer.rank']} is above model.dim={values['model.dim']}.")
