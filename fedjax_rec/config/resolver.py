"""A run's complete configuration, from a preset, a file and the caller's keys, in rising order of rank."""

import math
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import tomli_w
from flax.traverse_util import unflatten_dict

from fedjax_rec.config.keys import KEYS, Key
from fedjax_rec.data.readers.text import read_text
from fedjax_rec.data.sources.opening import DATAFRAME, MATRIX, SYNTHETIC
from fedjax_rec.engine.batching.cohort import most_rounds
from fedjax_rec.engine.interface.method import Method
from fedjax_rec.engine.probes.probe import FunctionProbe, Probe
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.methods import METHODS
from fedjax_rec.models.choice import MODEL_KEYS, check_model, keys_of, make_model
from fedjax_rec.privacy.accounting import NOISE_KEYS, noise_scale

Layer = dict[str, Any]
ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | None
# These add work to every step or upload, so a value of 0 is compiled in.
OFF_AT_ZERO = ("sam.rho_shared", "sam.rho_private", "privacy.damping")
_SMALLEST_NOISE, _LARGEST_NOISE = 1e-30, 1e30  # well within float32
_SHORT_NAMES = {"data": "data.source", "model": "model.name"}
_OUTSIDE_THE_ROUND = {
    "method",
    "preset",
    "rounds",
    "seed",
    "eval.every",
    "eval.k",
    "eval.select",
    "eval.users",
    "privacy.delta",
    "checkpoint.every",
}


@dataclass(frozen=True)
class Config:
    """A method, and a checked value for every key that applies to it."""

    method: type[Method]
    values: dict[str, Any]
    probes: tuple[Probe, ...] = ()
    model: nn.Module | None = None  # if the method has a choice of model

    def __getitem__(self, key: str) -> Any:
        return self.values[key] if key in self.values else self._fixed()[key]

    def _fixed(self) -> dict[str, Any]:
        """The keys that the engine reads but the method refuses."""
        values = {key: spec.default for key, spec in _engine_keys(self.method).items() if not spec.optional}
        values |= self.method.presets[self.values["preset"]]
        return {key: value for key, value in values.items() if key.startswith(self.method.without)}

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        """With other values, which are not checked."""
        return replace(self, values=self.values | dict(changes))

    @property
    def selection(self) -> str:
        """The validation metric that picks the best round."""
        return f"{self['eval.select']}@{self['eval.k']}"

    def noise(self, clients: int | None = None) -> float:
        """The noise's scale. A budget for the run is shared among the rounds of the most-chosen of `clients`."""
        rounds = self["rounds"]
        if clients and self["participation"] < 1 and "privacy.epsilon_total" in self.values:
            rounds = int(most_rounds(jax.random.key(self["seed"]), self["participation"], clients, rounds))
        return noise_scale(self.values, rounds)

    def settings(self, clients: int | None = None) -> dict[str, Any]:
        """The keys that the round reads, with the noise as a scale."""
        settings = {
            key: value
            for key, value in (self._fixed() | self.values).items()
            if key not in _OUTSIDE_THE_ROUND and key not in NOISE_KEYS and not key.startswith("data.")
        }
        settings["whole_table"] = self.method.whole_table
        if self.model is not None:
            settings["model"] = self.model
        if self.method.uploads and not _depends_on_data(self.values):
            settings["privacy.noise"] = self.noise(clients)
        return settings | {key: 0 for key in OFF_AT_ZERO if settings.get(key) == 0}  # an int is structure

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
            source = tomllib.loads(read_text(Path(source)))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{source} is not valid TOML: {error}.") from error
    layer: Layer = {}
    for key, value in source.items():
        if isinstance(value, Mapping):
            layer |= as_layer({f"{key}.{inner}": x for inner, x in value.items()})
        else:
            layer[full_name(key)] = value
    return layer


def full_name(key: object) -> str:
    return _SHORT_NAMES.get(str(key), str(key))


def resolve(layers: Sequence[Layer]) -> Config:
    """Check the layers, of which a later one overrides an earlier, and fill in the preset and the defaults."""
    given = {key: value for layer in layers for key, value in layer.items()}
    method = find_method(given.get("method", KEYS["method"].default))
    name = KEYS["preset"].check("preset", given.get("preset", KEYS["preset"].default))
    if name not in method.presets:
        raise InputError(f"{method.name} has no preset {name!r}. {nearest(name, method.presets)}")
    preset = method.presets[name]
    mechanism = given.get("privacy.mechanism", preset.get("privacy.mechanism", KEYS["privacy.mechanism"].default))
    mechanism = KEYS["privacy.mechanism"].check("privacy.mechanism", mechanism)
    presets = [preset, method.mechanism_presets.get(mechanism, {}).get(name, {})]
    model = _chosen_model(given.get("model.name", preset["model.name"])) if "model.name" in preset else None
    keys, refusals = _applicable(method, presets, model, mechanism)

    values = {key: spec.default for key, spec in keys.items() if not spec.optional}
    for layer in (*({key: x for key, x in preset.items() if key in keys} for preset in presets), *layers):
        if len(noises := [key for key in NOISE_KEYS if key in layer]) > 1:
            raise InputError(f"Give {noises[0]} or {noises[1]}, not both: each sets the other.")
        if noises:
            values = {key: value for key, value in values.items() if key not in NOISE_KEYS}
        for key, value in layer.items():
            if key == "model.name" and model is not None:
                values[key] = _label(model)
            elif key not in ("method", "probes") and not key.startswith("data."):
                values[key] = _find_key(key, keys, refusals.get(key, method.name)).check(key, value)
    values |= {"method": method.name} | resolve_data({k: v for k, v in given.items() if k.startswith("data.")})
    _check_together(values)

    module = make_model(values) if isinstance(model, str) else model
    if module is not None:
        check_model(module, values)
    ordered = {key: values[key] for key in (*KEYS, *values) if key in values}
    config = Config(method, ordered, _as_probes(given.get("probes", ())), module)
    configured = method(config.settings())
    configured.check()
    for probe in config.probes:
        probe.check(configured)
    return config


def _applicable(
    method: type[Method], presets: Sequence[Layer], model: nn.Module | str | None, mechanism: str
) -> tuple[dict[str, Key], dict[str, str]]:
    """The keys that apply; and for those that another model or mechanism would take, what they do not apply to."""
    keys = _engine_keys(method)
    refusals: dict[str, str] = {}
    for preset in presets:
        keys |= {key: KEYS.get(key, Key(x, "", least=-math.inf, most=math.inf)) for key, x in preset.items()}
    if model is not None:
        keys |= {key: KEYS[key] for key in MODEL_KEYS}
        refusals |= {
            key: f"{method.name} with model {_label(model)}" for key in MODEL_KEYS if key not in keys_of(model)
        }
    if mechanism == "laplace":
        refusals["privacy.delta"] = f"{method.name} under laplace, whose δ is 0"
    return {k: spec for k, spec in keys.items() if k not in refusals and not k.startswith(method.without)}, refusals


def _engine_keys(method: type[Method]) -> dict[str, Key]:
    scopes = {"all", "uploads"} if method.uploads else {"all"}
    return {key: spec for key, spec in KEYS.items() if spec.scope in scopes}


def _label(model: nn.Module | str) -> str:
    return model if isinstance(model, str) else f"<flax module {type(model).__name__}>"


def _chosen_model(model: Any) -> nn.Module | str:
    if isinstance(model, nn.Module):
        return model
    if str(model).startswith("<flax module"):
        raise InputError(f"This configuration was made with {model}. Pass the module again, as model=.")
    if isinstance(model, type):
        raise InputError(f"model takes an instance of a flax module, not the class: write {model.__name__}().")
    return KEYS["model.name"].check("model.name", model)


def _as_probes(probes: Any) -> tuple[Probe, ...]:
    probes = probes if isinstance(probes, list | tuple) else [probes]
    for probe in probes:
        if isinstance(probe, type) or not (isinstance(probe, Probe) or callable(probe)):
            raise InputError(
                f"A probe is a function of one client's view, or one like fr.theory.Skew(), not {probe!r}."
            )
    return tuple(dict.fromkeys(probe if isinstance(probe, Probe) else FunctionProbe(probe) for probe in probes))


def data_keys_of(source: object) -> dict[str, Key]:
    """The `data.*` keys that apply to a source."""
    scopes = {SYNTHETIC: ["synthetic"], DATAFRAME: ["table"], MATRIX: ["table"]}.get(str(source), ["table", "file"])
    return {key: spec for key, spec in KEYS.items() if key.startswith("data.") and spec.scope in ("all", *scopes)}


def resolve_data(given: Layer) -> dict[str, Any]:
    source = given.get("data.source", SYNTHETIC)
    keys = data_keys_of(source)
    checked = {key: _find_key(key, keys, f"loading {source}").check(key, value) for key, value in given.items()}
    return {key: spec.default for key, spec in keys.items() if not spec.optional} | checked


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
    budget = next((key for key in NOISE_KEYS[1:] if key in values), None)
    if budget and values["privacy.clip"] == 0:
        raise InputError(f"{budget} needs a bound on uploads: set privacy.clip, or set privacy.noise instead.")
    noise = noise_scale(values, values["rounds"])
    if (noise > 0 or budget) and not _SMALLEST_NOISE <= noise <= _LARGEST_NOISE:
        raise InputError(f"{budget or 'privacy.noise'} gives a noise scale of {noise:.3g}, which float32 cannot carry.")
    if values.get("client.loss") == "bpr" and values["client.negative_weight"] != 1:
        raise InputError("client.negative_weight does not apply to client.loss=bpr. Set it to 1.")
    if noise > 0 and (setting := _depends_on_data(values)):
        raise InputError(
            f"{setting} tells the server about each client's history, so it cannot go with noise. "
            "Set privacy.noise=0 as well."
        )
    if values.get("buffer.rank", 0) > values.get("model.dim", math.inf):
        raise InputError(f"buffer.rank={values['buffer.rank']} is above model.dim={values['model.dim']}.")
