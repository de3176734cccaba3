"""A run's complete configuration, from a preset, a file and the caller's keys, in rising order of rank."""

import numbers
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from fedjax_rec.aggregators import RULE, RULES
from fedjax_rec.attacks import ATTACK, ATTACKS
from fedjax_rec.config.config import Config
from fedjax_rec.config.keys import KEYS
from fedjax_rec.config.objects import CLASS_KEYS, TRANSFORMS, as_object, is_label, object_label
from fedjax_rec.config.vocabulary import our_key, our_method
from fedjax_rec.data.moments import MOMENT_KEYS
from fedjax_rec.data.readers.text import read_text
from fedjax_rec.data.sources.opening import DATAFRAME, MATRIX, SYNTHETIC
from fedjax_rec.engine.interface.method import Method, own_keys
from fedjax_rec.engine.interface.probe import FunctionProbe, Probe
from fedjax_rec.engine.interface.server_step import server_optimizer
from fedjax_rec.engine.local.losses import LOSS, NEGATIVE_WEIGHT, check_loss
from fedjax_rec.engine.plans.storage import Layout
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.key import Key, Scaled, shorthand
from fedjax_rec.methods import METHODS
from fedjax_rec.models.choice import MODEL, MODEL_KEYS, check_model, chosen_model, keys_of, label, make_model
from fedjax_rec.noise.accounting import DELTA, MECHANISM, NOISE_KEYS, check_noise
from fedjax_rec.noise.mechanisms import MECHANISMS
from fedjax_rec.storage.migrations import completed

Layer = dict[str, Any]
ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | None
SECTIONS = ("settings", "grid", "space")  # tables of a file that hold no keys of one run
_SHORT_NAMES = {"data": "data.source", "model": "model.name"}
_OF_A_SPLIT: dict[str, Layer] = {"time": {"data.minimums_count": "training"}, "none": {"data.min_interactions": 1}}


class NotApplicable(InputError):
    """A key that this method, model or data does not take."""

    def __init__(self, key: str, message: str = "") -> None:
        super().__init__(message)
        self.key = key


def as_layer(source: ConfigSource) -> Layer:
    """Dotted keys from a mapping, nested or not, or from a TOML file."""
    if source is None:
        return {}
    if not isinstance(source, Mapping | str | os.PathLike):
        raise InputError(f"A configuration is a mapping of keys or a TOML file's path, not {source!r}.")
    if not isinstance(source, Mapping):
        try:
            source = tomllib.loads(read_text(Path(source)))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{source} is not valid TOML: {error}.") from error
    layer: Layer = {}
    for key, value in source.items():
        if isinstance(value, Mapping) and key not in (*SECTIONS, "network.chances"):
            layer |= as_layer({f"{key}.{inner}": x for inner, x in value.items()})
        else:
            layer[full_name(key)] = value
    return layer


def full_name(key: object) -> str:
    return _SHORT_NAMES.get(str(key), str(key))


def resolve(layers: Sequence[Layer]) -> Config:
    """Check the layers, of which a later one overrides an earlier, and fill in the preset and the defaults."""
    method = find_method(KEYS["method"](merged(layers)))
    layers = [completed(layer, own_keys(method)) for layer in layers]
    given = merged(layers)
    name = KEYS["preset"].check("preset", KEYS["preset"](given))
    if name not in method.presets:
        raise InputError(f"{method.name} has no preset {name!r}. {nearest(name, method.presets)}")
    preset = method.presets[name]
    mechanism = MECHANISM.check(MECHANISM.name, MECHANISM(preset | given))
    presets = [preset, method.mechanism_presets.get(mechanism, {}).get(name, {})]
    if LOSS(merged([*presets, given])) != LOSS(merged(presets)):  # that weight means another thing in each loss
        presets = [{key: x for key, x in layer.items() if key != NEGATIVE_WEIGHT.name} for layer in presets]
    model = chosen_model(MODEL(preset | given)) if MODEL.name in preset else None

    chosen = merged([*presets, given])
    classes = [as_object(key, chosen.get(key, ""), None) for key in CLASS_KEYS] + [method.aggregator]
    declared = _declared(method, merged(presets), given)
    named = RULES.get(str(RULE(chosen))), ATTACKS.get(str(ATTACK(chosen)))
    for part in jax.tree.leaves([classes, named]):
        declared |= own_keys(part)
    objects = {key: found for key, x in chosen.items() if (found := as_object(key, x, declared.get(key))) is not None}
    for key, value in chosen.items():
        if is_label(value) or (key in (TRANSFORMS.name, "network.chances") and key not in objects):
            raise InputError(
                f"This configuration was made with {key}={value}, which a file cannot hold. Pass it again."
            )
    refusals = {DELTA.name: f"{method.name} under {mechanism}, whose δ is 0"} if MECHANISMS[mechanism].pure else {}
    attack = objects.get(ATTACK.name) or named[1]
    if not attack:
        refusals |= dict.fromkeys(("attack.share", "attack.scale", "attack.target"), "a run with no attack.name")
    elif not attack.width:
        refusals["attack.target"] = "an attack that has no target"
    refusals |= {key: "this server.rule" for rule in RULES.values() for key in rule.keys if key not in declared}
    if method.aggregator:
        refusals["server.rule"] = f"{method.name}, which has a rule of its own"
    if model is not None:
        declared |= {key: KEYS[key] for key in keys_of(model)}
        refusals |= {key: f"{method.name} with model {label(model)}" for key in MODEL_KEYS if key not in keys_of(model)}
    refused = {key for key in declared if key.startswith(method.without)} - {
        key for key, x in own_keys(method).items() if x.name
    }
    keys = {key: x for key, x in declared.items() if key not in refusals and key not in refused}

    defaults = {key: spec.check(key, spec.default) for key, spec in declared.items() if not spec.optional}
    fixed = {key: x for key, x in (defaults | preset).items() if key in refused}
    values = {key: x for key, x in defaults.items() if key in keys}
    for layer in (*({key: x for key, x in preset.items() if key in keys} for preset in presets), *layers):
        if len(noises := [key for key in NOISE_KEYS if key in layer]) > 1:
            raise InputError(f"Give {noises[0]} or {noises[1]}, not both: each sets the other.")
        if noises:
            values = {key: value for key, value in values.items() if key not in NOISE_KEYS}
        for key, value in layer.items():
            if key == MODEL.name and model is not None:
                values[key] = label(model)
            elif key in objects and key in keys:
                values[key] = object_label(objects[key])
            elif as_object(key, value, declared.get(key)) is not None and key in keys:
                continue  # a later layer has a plain value
            elif key not in ("method", "probes") and not key.startswith("data."):
                values[key] = _find_key(key, keys, refusals.get(key, method.name)).check(key, value)
    values |= {"method": method_label(method)} | resolve_data(data_part(given))
    check_loss(values)
    values |= _without_auto(values, keys, given)

    module = make_model(values) if isinstance(model, str) else model
    if module is not None:
        check_model(module, values)
    ordered = {key: values[key] for key in (*KEYS, *values) if key in values}
    config = Config(method, ordered, declared, fixed, objects, as_probes(given.get("probes", ())), module)
    unchanged = defaults | merged(presets)
    changed = frozenset(key for key in given if key in values and values[key] != unchanged.get(key))
    in_use = {key: x for key, x in chosen.items() if key in values and key not in config.idle_rates}
    config = replace(config, scaled=_scaled(in_use), given=changed)
    check_noise(values, values["rounds"], config.against_noise())
    layout = Layout(configured := method(config.settings()))
    for part in (configured, layout.aggregator, *layout.transforms, *filter(None, [layout.attack])):
        part.check()
    if method not in METHODS.values() or config.own_parts():
        layout.check()
    server_optimizer(configured.config)
    for probe in config.probes:
        probe.check(configured)
    return config


def _without_auto(values: Layer, keys: Mapping[str, Key], given: Layer) -> Layer:
    """Defaults for a preset's "auto" keys, if there are no validation items, or noise forbids reading them."""
    if not (values["data.split"] == "none" or any(values.get(key) for key in NOISE_KEYS)):
        return {}
    automatic = (name for name, key in keys.items() if key.auto and values.get(name) == "auto")
    return {name: keys[name].default for name in automatic if name not in given}


def _scaled(chosen: Layer) -> dict[str, Scaled]:
    """The preset's values that follow the data's size. A rate that the user gives stands, and so does its decay."""
    marked = {key: x for key, x in chosen.items() if isinstance(x, Scaled)}
    return {key: x for key, x in marked.items() if x.against is None or x.against in marked}


def merged(layers: Sequence[Layer]) -> Layer:
    return {key: value for layer in layers for key, value in layer.items()}


def data_part(keys: Mapping[str, Any]) -> Layer:
    return {key: value for key, value in keys.items() if key.startswith("data.")}


def _declared(method: type[Method], preset: Layer, given: Layer) -> dict[str, Key]:
    """The keys of every run, those that the preset names, and the method's own."""
    scopes, own = {"all", "uploads"} if method.uploads else {"all"}, own_keys(method)
    common = {name: key for name, key in KEYS.items() if key.name and key.scope in scopes}
    named = {name: KEYS.get(name) or shorthand(x, given.get(name, x)) for name, x in preset.items() if name not in own}
    return common | named | own


def method_label(method: type[Method]) -> str:
    """The method's name. A subclass that kept a built-in's name is told apart by its class: `Mine(fedmf)`."""
    return method.name if METHODS.get(method.name, method) is method else f"{method.__name__}({method.name})"


def as_probes(probes: Any) -> tuple[Probe, ...]:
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
    rule = KEYS["data.split"](checked)
    if rule != "time" and (timed := checked.keys() & set(MOMENT_KEYS)):
        raise InputError(f"{min(timed)} applies only if data.split is time.")
    if rule != "none" and (least := KEYS["data.min_interactions"](checked)) < 3:
        raise InputError(
            f"data.min_interactions must be at least 3, not {least}: each part of the split needs an item."
        )
    values = {key: spec.default for key, spec in keys.items() if not spec.optional}
    values |= _OF_A_SPLIT.get(rule, {}) | checked
    return {key: x for key, x in values.items() if rule == "time" or key != "data.minimums_count"}


def seed_list(seeds: int | Iterable[int], first: int) -> list[int]:
    """A count of seeds from `first` on, or the seeds themselves."""
    if isinstance(seeds, numbers.Number | str) or not isinstance(seeds, Iterable):
        count = Key(1, "", least=1, most=100_000).check("seeds", seeds)
        seeds = range(first, first + count)
    checked = [KEYS["seed"].check("seed", seed) for seed in seeds]
    if not checked or len(set(checked)) < len(checked):
        raise InputError(f"seeds must be a count, or a list of different seeds, not {checked}.")
    return checked


def find_method(method: Any) -> type[Method]:
    if isinstance(method, type) and issubclass(method, Method):
        return method
    if not isinstance(method, str):
        raise InputError(f"A method is a name or a subclass of fr.Method, not {method!r}.")
    if ":" in method:
        raise InputError(f"A file never causes an import. Give {method} on the command line, as --method.")
    if method.endswith(")"):
        raise InputError(f"This configuration was made with the class {method}. Pass it again, as method= or --method.")
    if method not in METHODS:
        raise InputError(f"Unknown method {method!r}. {our_method(method) or nearest(method.lower(), METHODS)}")
    return METHODS[method]


def _find_key(key: str, keys: Mapping[str, Key], subject: str) -> Key:
    if key in keys:
        return keys[key]
    if key in KEYS:
        raise NotApplicable(key, f"{key} does not apply to {subject}.")
    if key in SECTIONS:
        raise InputError(f"[{key}] belongs to `{'tune' if key == 'space' else 'sweep'}`, and not to this command.")
    raise NotApplicable(key, f"Unknown key {key!r}. {our_key(key) or nearest(key, {*KEYS, *keys})}")
