"""Who takes keys in a run: the method, its task, its model and its parts. The run's keys are the union of theirs."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from fedjax_rec.aggregators import RULES
from fedjax_rec.aggregators.mean import Mean
from fedjax_rec.attacks import ATTACKS
from fedjax_rec.attacks.attack import TARGET, Attack
from fedjax_rec.cohorts import COHORTS, SAMPLERS, Uniform, UniformNegatives
from fedjax_rec.engine import EVERY_RUN, NETWORK, OF_UPLOADS, Aggregator, Cohort, Method, Sampler, UploadTransform, only
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, Keys, keys_of
from fedjax_rec.models.choice import LAYER_RATE, MODELS
from fedjax_rec.noise.mechanisms import MECHANISMS
from fedjax_rec.uploads import chain

from .keys import KEYS, OF_CHOICES, PART_KEYS, RUN_KEYS, SAMPLER


class Parts(NamedTuple):
    transforms: tuple[type[UploadTransform], ...]
    aggregator: type[Aggregator]
    attack: type[Attack] | None
    cohort: type[Cohort]
    sampler: type[Sampler]

    def classes(self) -> list[type]:
        return [*self.transforms, self.aggregator, *filter(None, [self.attack]), self.cohort, self.sampler]


def chosen_parts(method: type[Method], chosen: Mapping[str, Any], networked: bool) -> Parts:
    """`chosen` has a name, or else the classes, for each key that chooses a part."""

    def part(key: str, built_in: Mapping[str, Any], default: Any) -> Any:
        choice = chosen.get(key)
        return choice if isinstance(choice, type) else built_in.get(str(choice), default)

    sampler = part("client.sampler", SAMPLERS, UniformNegatives)
    if not networked:
        return Parts(transforms=(), aggregator=method.aggregator or Mean, attack=None, cohort=Uniform, sampler=sampler)
    return Parts(
        transforms=chain(chosen.get("upload.transforms", ())),
        aggregator=method.aggregator or part("server.rule", RULES, Mean),
        attack=part("attack.name", ATTACKS, None),
        cohort=part("cohort.rule", COHORTS, Uniform),
        sampler=sampler,
    )


def method_keys(method: type[Method], preset: Mapping[str, Any], model: Any) -> Keys:
    """Those that the method takes or lists, those that its preset names, and its task's and its model's."""
    taken = [name for name in method.takes if method.uploads or name not in OF_UPLOADS]
    if unknown := set(taken) - KEYS.keys():
        raise InputError(f"{method.__name__}.takes names {min(unknown)!r}, which is no built-in key. List it in keys.")
    keys = RUN_KEYS | EVERY_RUN | method.task.keys | only(taken, KEYS)
    own = keys_of(method)
    for name, value in preset.items():
        if name not in own and not any(name in of_choices for of_choices in OF_CHOICES.values()):
            keys[name] = KEYS.get(name) or Key(value, least=-math.inf, most=math.inf)
    if model is not None:
        keys |= MODELS[model] if isinstance(model, str) else LAYER_RATE
    return keys | own


def sampler_keys(method: type[Method], parts: Parts) -> Keys:
    """A sampler needs a server, and a task that draws negatives for each positive."""
    return SAMPLER | keys_of(parts.sampler) if method.uploads and "client.negatives" in method.task.keys else {}


def network_keys(method: type[Method], parts: Parts, mechanism: str) -> Keys:
    """Those of the way from the clients to the server."""
    keys = NETWORK | PART_KEYS | keys_of(*parts.classes()) | MECHANISMS[mechanism].keys
    if method.aggregator:
        del keys["server.rule"]
    return keys | TARGET if parts.attack and parts.attack.width else keys
