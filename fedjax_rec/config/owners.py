"""Who takes keys in a run: the method, its task, its model and its parts. The run's keys are the union of theirs."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from fedjax_rec.aggregators import RULES
from fedjax_rec.aggregators.mean import Mean
from fedjax_rec.attacks import ATTACKS
from fedjax_rec.attacks.attack import TARGET, Attack
from fedjax_rec.cohorts import COHORTS, SAMPLERS, Uniform, UniformNegatives
from fedjax_rec.engine import (
    EVERY_RUN,
    NETWORK,
    OF_UPLOADS,
    Aggregator,
    Cohort,
    Implicit,
    Method,
    Ratings,
    Sampler,
    Task,
    UploadTransform,
    is_ours,
    only,
)
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, Keys, Layer, keys_of
from fedjax_rec.methods import IALS, FedMF
from fedjax_rec.methods.rated_als import RatedALS
from fedjax_rec.models.choice import LAYER_RATE, MODELS
from fedjax_rec.noise.interface import DELTA, Mechanism
from fedjax_rec.noise.mechanisms import MECHANISMS, Laplace
from fedjax_rec.uploads import chain

from .keys import KEYS, OF_CHOICES, PART_KEYS, RUN_KEYS, SAMPLER


class Parts(NamedTuple):
    transforms: tuple[type[UploadTransform], ...]
    aggregator: type[Aggregator]
    attack: type[Attack] | None
    cohort: type[Cohort]
    sampler: type[Sampler]
    mechanism: type[Mechanism] = Laplace

    def classes(self) -> list[type]:
        return [
            *self.transforms,
            self.aggregator,
            *filter(None, [self.attack]),
            self.cohort,
            self.sampler,
            self.mechanism,
        ]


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
        mechanism=part("privacy.mechanism", MECHANISMS, Laplace),
    )


def on_data(method: Any, ratings: bool) -> tuple[type[Method], type[Task], dict[str, Layer]]:
    """The class that a method's name stands for, its task and its presets, on data with or without `ratings`.

    On ratings, a user's subclass of `Method` or of `FedMF` keeps its own code and its own presets.
    """
    if ratings and method is IALS:
        method = RatedALS
    if not ratings or method.task.rated:
        return method, method.task, method.presets
    parent = next(filter(is_ours, method.__mro__))
    if parent not in (Method, FedMF) or "task" in vars(method) or method.task is not Implicit:
        raise InputError(
            f"{method.name} does not take data.feedback=ratings. fedmf, fedrec and ials do, and so does a class whose "
            "task is fr.tasks.Ratings. To train on the well-rated items alone, set data.min_rating in its place."
        )
    return method, Ratings, FedMF.rating_presets if method.presets is FedMF.presets else method.presets


def method_keys(method: type[Method], task: type[Task], preset: Mapping[str, Any], model: Any) -> Keys:
    """Those that the method takes or lists, those that its preset names, and its task's and its model's."""
    taken = [name for name in method.takes if method.uploads or name not in OF_UPLOADS]
    if unknown := set(taken) - KEYS.keys():
        raise InputError(f"{method.__name__}.takes names {min(unknown)!r}, which is no built-in key. List it in keys.")
    keys = RUN_KEYS | EVERY_RUN | task.keys | only(taken, KEYS)
    own = keys_of(method)
    for name, value in preset.items():
        if name not in own and not any(name in of_choices for of_choices in OF_CHOICES.values()):
            keys[name] = KEYS.get(name) or Key(value, least=-math.inf, most=math.inf)
    if model is not None:
        keys |= MODELS[model] if isinstance(model, str) else LAYER_RATE
    return keys | own


def sampler_keys(method: type[Method], task: type[Task], parts: Parts) -> Keys:
    """A sampler needs a server, and a task that draws negatives for each positive."""
    return SAMPLER | keys_of(parts.sampler) if method.uploads and "client.negatives" in task.keys else {}


def network_keys(method: type[Method], parts: Parts) -> Keys:
    """Those of the way from the clients to the server."""
    keys = NETWORK | PART_KEYS | keys_of(*parts.classes()) | ({} if parts.mechanism.pure else DELTA)
    if method.aggregator:
        del keys["server.rule"]
    return keys | TARGET if parts.attack and parts.attack.width else keys
