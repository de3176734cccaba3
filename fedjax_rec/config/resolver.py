"""A run's complete configuration, from a preset, a file and the caller's keys, in rising order of rank."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from fedjax_rec.data import (
    DATAFRAME,
    FEATURE_KEYS,
    MATRIX,
    OF_ALL_DATA,
    OF_FILES,
    OF_SYNTHETIC,
    OF_TABLES,
    SYNTHETIC,
    check_silo_keys,
    declared_range,
    feature_source,
    has_silos,
    reading,
)
from fedjax_rec.data.holding_out import MOMENT_KEYS
from fedjax_rec.engine import COHORT, OF_UPLOADS, FunctionProbe, Implicit, Method, Probe, only, without
from fedjax_rec.engine.keys import KEYS as ENGINE_KEYS
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.evaluation.metrics import RATING_METRICS
from fedjax_rec.key import Key, Keys, KeyValues, Layer, Scaled, defaults, keys_of
from fedjax_rec.methods import METHODS
from fedjax_rec.models.choice import check_model, chosen_model, label, make_model
from fedjax_rec.noise.accounting import NOISE_KEYS, check_noise, has_noise
from fedjax_rec.noise.interface import Mechanism
from fedjax_rec.noise.mechanisms import MECHANISMS
from fedjax_rec.storage import migrations
from fedjax_rec.uploads import Noise

from .config import Config
from .keys import KEYS, OF_CHOICES, OF_FEDERATION, RUN_KEYS
from .objects import CLASS_KEYS, as_object, is_label, object_label
from .owners import chosen_parts, method_keys, network_keys, on_data, sampler_keys
from .vocabulary import our_key, our_method

ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | None
SECTIONS = ("settings", "grid", "space")  # tables of a file that hold no keys of one run
_ENGINE_DEFAULTS = defaults(ENGINE_KEYS | Implicit.keys)
_SHORT_NAMES = {"data": "data.source", "model": "model.name"}
_OF_A_SPLIT: dict[str, Layer] = {"time": {"data.minimums_count": "training"}, "none": {"data.min_interactions": 1}}
_OF_A_SOURCE = {SYNTHETIC: OF_SYNTHETIC, DATAFRAME: OF_TABLES, MATRIX: OF_TABLES}
_MOST_CHARACTERS = 2**24
_MOST_LEVELS = 20
_MOST_DIGITS = 100
_TEXT_OR_COMMENT = r'''"""[\s\S]*?"""|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'|#.*'''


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
        source = read_toml(Path(source))
    layer: Layer = {}
    for key, value in source.items():
        if isinstance(value, Mapping) and key not in (*SECTIONS, *FEATURE_KEYS, "network.chances"):
            layer |= as_layer({f"{key}.{inner}": x for inner, x in value.items()})
        else:
            layer[full_name(key)] = value
    return layer


def full_name(key: object) -> str:
    return _SHORT_NAMES.get(str(key), str(key))


def resolve(layers: Sequence[Layer]) -> Config:
    """Check the layers, of which a later one overrides an earlier, and fill in the preset and the defaults."""
    named: Any = find_method(value_of("method", merged(layers)))
    method, task, presets = on_data(named, _checked("data.feedback", merged(layers)) == "ratings")
    if not method.federated:
        layers = [migrations.without_defaults(layer, OF_FEDERATION) for layer in layers]
    written = merged(list(filter(migrations.is_written, layers)))
    federated = method.federated or bool(written.keys() & OF_FEDERATION)  # see `migrations.without_defaults`
    networked = federated and method.uploads
    # Another method's stored keys may lack those of noise only because they did not apply.
    same_method = migrations.short_label(written.get("method")) == named.name
    applicable = keys_of(method, Noise) if networked and same_method else keys_of(method)
    layers = [migrations.completed(layer, applicable) for layer in layers]
    given = _overlaid(layers)
    preset = _preset(method, presets, given) | _suiting_the_data(given)
    chosen = preset | given

    # Who takes part in the run, and so which keys it has.
    model = chosen_model(chosen["model.name"]) if "model.name" in preset else None
    parts = chosen_parts(method, chosen | _objects(only(CLASS_KEYS, chosen), {}), networked)
    declared = method_keys(method, task, preset | only(preset, written), model) | sampler_keys(method, task, parts)
    if federated:
        declared |= COHORT
    if networked:
        declared |= network_keys(method, parts)
    keys = {name: key for name, key in declared.items() if not name.startswith(method.without)}

    # Their values.
    objects = _objects(chosen, declared)
    plain = _overlaid([defaults(keys), only(keys, preset), given])
    values = {"method": method_label(named)} | resolve_data(data_part(given))
    for name, value in plain.items():
        if name.startswith("data.") or name in ("method", "probes"):
            continue
        key = _find_key(name, keys, method.name, plain)
        if name == "model.name" and model is not None:
            values[name] = label(model)
        else:
            values[name] = object_label(objects[name]) if name in objects else key.check(name, value)
    values |= _without_auto(values, keys, given)
    check_noise(values | only(["privacy.mechanism"], objects))

    module = make_model(values) if isinstance(model, str) else model
    if module is not None:
        check_model(module, values)
    unchanged = defaults(declared) | preset
    config = Config(
        method=method,
        task=task,
        preset=presets[values["preset"]],
        values=only(KEYS, values) | values,
        keys=declared,
        fixed=_ENGINE_DEFAULTS | only(declared.keys() - keys.keys(), unchanged),
        objects=objects,
        probes=as_probes(given.get("probes", ())),
        model=module,
        given=frozenset(name for name in given if name in values and values[name] != unchanged.get(name)),
    )
    return replace(config, scaled=_scaled(only(values.keys() - config.idle_rates.keys(), chosen)))


def value_of(name: str, keys: KeyValues) -> Any:
    """A built-in key's value among `keys`, or else its default."""
    return keys.get(name, KEYS[name].default)


def _checked(name: str, keys: Layer) -> Any:
    return KEYS[name].check(name, value_of(name, keys))


def _preset(method: type[Method], presets: dict[str, Layer], given: Layer) -> Layer:
    """With its changes for silos, or else for the run's privacy mechanism or the nearest one that this extends."""
    name = _checked("preset", given)
    if name not in presets:
        raise InputError(f"{method.name} has no preset {name!r}. {nearest(name, presets)}")
    mechanism = _mechanism(presets[name] | given)
    names = (
        getattr(owner, "name", "") for owner in mechanism.__mro__ if getattr(owner, "local", None) == mechanism.local
    )
    changes = next((method.mechanism_presets[x] for x in names if x in method.mechanism_presets), {})
    if method.federated and has_silos(given):
        changes = {name: _for_silos(method, presets[name], name)}
    preset = _overlaid([presets[name], changes.get(name, {}), mechanism.preset if method.uploads else {}])
    if value_of("client.loss", preset | given) != value_of("client.loss", preset):
        preset.pop("client.negative_weight", None)  # it means another thing in each loss
    return preset


def _for_silos(method: type[Method], preset: Layer, name: str) -> Layer:
    taken = {
        *preset,
        *RUN_KEYS,
        *NOISE_KEYS,
        *method.task.keys,
        *(key for key in method.takes if method.uploads or key not in OF_UPLOADS),
    }
    return only(taken, method.silo_presets.get(name, {}))


def _mechanism(keys: Layer) -> type[Mechanism]:
    name = "privacy.mechanism"
    return _objects(only([name], keys), {}).get(name) or MECHANISMS[_checked(name, keys)]


def _suiting_the_data(given: Layer) -> Layer:
    """The defaults that follow from the data's keys."""
    keys = {}
    if value_of("data.feedback", given) == "ratings":
        keys["eval.select"] = "rmse"
    elif (chosen := _checked("eval.select", given)) in RATING_METRICS:
        raise InputError(f"eval.select={chosen} needs data.feedback=ratings.")
    if value_of("data.split", given) == "new-items":
        keys["eval.items"] = "new"
    return keys


def _overlaid(layers: Sequence[Layer]) -> Layer:
    """As `merged`, but any of the keys that set the noise replaces the others."""
    keys: Layer = {}
    for layer in layers:
        noises = list(only(NOISE_KEYS, layer))
        if len(noises) > 1:
            raise InputError(f"Give {noises[0]} or {noises[1]}, not both: each sets the other.")
        keys = (without(NOISE_KEYS, keys) if noises else keys) | layer
    return keys


def _objects(chosen: Layer, declared: Keys) -> Layer:
    """The values that are Python objects."""
    objects = {}
    for name, value in chosen.items():
        if (found := as_object(name, value, declared.get(name))) is not None:
            objects[name] = found
        elif is_label(value) or name in ("upload.transforms", "network.chances"):
            raise InputError(
                f"This configuration was made with {name}={value}, which a file cannot hold. Pass it again."
            )
    return objects


def _without_auto(values: Layer, keys: Mapping[str, Key], given: Layer) -> Layer:
    """Defaults for a preset's "auto" keys, if there are no validation items, or noise forbids reading them."""
    if not (values["data.split"] == "none" or has_noise(values)):
        return {}
    automatic = (name for name, key in keys.items() if key.auto and values.get(name) == "auto")
    return {name: keys[name].default for name in automatic if name not in given}


def _scaled(chosen: Layer) -> dict[str, Scaled]:
    """The preset's values that follow the data's size. A rate that the user gives stands, and so does its decay."""
    marked = {key: x for key, x in chosen.items() if isinstance(x, Scaled)}
    return {key: x for key, x in marked.items() if x.against is None or x.against in marked}


def merged(layers: Sequence[Layer]) -> Layer:
    return {key: value for layer in layers for key, value in layer.items()}


def data_part(keys: KeyValues) -> Layer:
    return {key: value for key, value in keys.items() if key.startswith("data.")}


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


def data_keys_of(source: object) -> Keys:
    """The `data.*` keys that apply to a source."""
    return OF_ALL_DATA | _OF_A_SOURCE.get(str(source), OF_TABLES | OF_FILES)


def resolve_data(given: Layer) -> Layer:
    source = given.get("data.source", SYNTHETIC)
    keys = data_keys_of(source)
    checked = {name: feature_source(name, x) for name, x in only(FEATURE_KEYS, given).items()}
    for name, value in without(FEATURE_KEYS, given).items():
        checked[name] = _find_key(name, keys, f"loading {source}", {}).check(name, value)
    check_silo_keys(checked)
    rule = value_of("data.split", checked)
    if rule != "time" and (timed := checked.keys() & {*MOMENT_KEYS, "data.test_until"}):
        raise InputError(f"{min(timed)} applies only if data.split is time.")
    if declared_range(checked) and value_of("data.feedback", checked) != "ratings":
        raise InputError("data.rating_range applies only if data.feedback is ratings.")
    if rule != "none" and (least := value_of("data.min_interactions", checked)) < 3:
        raise InputError(
            f"data.min_interactions must be at least 3, not {least}: each part of the split needs an item."
        )
    values = defaults(keys) | _OF_A_SPLIT.get(rule, {}) | checked
    return values if rule == "time" else without(["data.minimums_count"], values)


def seed_list(seeds: int | Iterable[int], first: int) -> list[int]:
    """A count of seeds from `first` on, or the seeds themselves."""
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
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


def _find_key(name: str, keys: Keys, subject: str, chosen: Layer) -> Key:
    """The declaration of a key, which one of the run's owners must take."""
    if name in keys:
        return keys[name]
    if name in SECTIONS:
        raise InputError(f"[{name}] belongs to `{'tune' if name == 'space' else 'sweep'}`, and not to this command.")
    if name not in KEYS:
        raise NotApplicable(name, f"Unknown key {name!r}. {our_key(name) or nearest(name, {*KEYS, *keys})}")
    for chooser in only(keys, OF_CHOICES):
        if name in OF_CHOICES[chooser]:
            subject += f" with {chooser}={getattr(choice := chosen[chooser], '__name__', choice)}"
    raise NotApplicable(name, f"{name} does not apply to {subject}. {nearest(name, keys)}")


def read_toml(path: Path) -> dict[str, Any]:
    with reading(path, " as TOML in UTF-8"), path.open(encoding="utf-8-sig") as file:
        text = file.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"{path} has more than {_MOST_CHARACTERS:,} characters, which is the limit for TOML.")
    _check_limits(path, re.sub(_TEXT_OR_COMMENT, "x", text))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is nested too deeply, or has too long a number.") from error


def _check_limits(path: Path, structure: str) -> None:
    """`structure` is the file without its strings and comments."""
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", structure))
    if max(depths, default=0) > _MOST_LEVELS or re.search(rf"(?:\.[\w \t-]++){{{_MOST_LEVELS}}}", structure):
        raise InputError(f"{path} is nested more than {_MOST_LEVELS} deep, which is the limit for TOML.")
    if re.search(rf"\b\d\w{{{_MOST_DIGITS}}}", structure):
        raise InputError(f"{path} has a number of more than {_MOST_DIGITS} digits, which is the limit for TOML.")
