"""A resumed sweep: which of its settings are stored already, and whether the new ones may stand beside them."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedjax_rec.config import KEYS, Config, data_part, inherited, same_preset
from fedjax_rec.data import FEATURE_KEYS, reads_of
from fedjax_rec.engine import only, without
from fedjax_rec.errors import InputError
from fedjax_rec.key import Layer
from fedjax_rec.storage import IMPLIED_OF_DATA, SWEEP, Identity, completed, short_label

from .grid import Design
from .store import Outline

_FREE = ("seed", "data.source", *FEATURE_KEYS)  # the data's identity covers its sources
_OF_ANY_METHOD = ("protocol", "eval.select", "eval.k", "eval.users", *IMPLIED_OF_DATA)


def stored_keys(stored: Outline, design: Design, name: str, point: Layer, config: Config) -> Layer:
    """What a setting takes from the stored ones, so that a change of presets changes no sweep."""
    cases = [(own, keys) for own, keys in zip(stored.names, stored.settings, strict=True) if same_preset(keys, config)]
    cases.sort(key=lambda case: sum(case[1].get(key) == config.values.get(key) for key in point))  # the nearest last
    # A new name takes only what is known to be common: the keys that other settings do not set themselves.
    sources = [case for case in cases if case[0] == name][-1:] or [case for case in cases if case[0] in design.named]
    layer: Layer = {}
    for own, keys in sources:
        excluded = {*stored.keys, *(design.named[own] if own != name else ())}
        given = {*point, *design.named[name]}
        differing = {key for key in (*given, *design.named[own]) if keys.get(key) != config.values.get(key)}
        if any(key.startswith("data.") for key in differing):  # its rates suit another size
            excluded.update(config.scaled)
        if "client.loss" in given & differing:
            excluded.add("client.negative_weight")
        layer |= without(excluded, inherited(keys, config))
    if not sources:
        first = without(stored.keys, only(_OF_ANY_METHOD, inherited(stored.settings[0], config)))
        everyone = [completed(keys, ()) for keys in stored.settings]
        layer = {key: x for key, x in first.items() if all(keys.get(key) == x for keys in everyone)}
    return layer


def grown(path: Path, stored: Outline, asked: Outline, design: Design) -> tuple[Outline, list[int]]:
    """The stored outline with the new settings, and the place in it of each setting that was asked for."""
    keys = list(dict.fromkeys(stored.keys + asked.keys))

    def points(outline: Outline) -> Iterator[list[Any]]:
        for name, setting in zip(outline.names, outline.settings, strict=True):
            yield [name, *(setting.get(key, KEYS[key].default if key in KEYS else None) for key in keys)]

    known = {str(point): i for i, point in enumerate(points(stored))}
    without_code = {point: i for point, i in known.items() if not stored.code[i]}  # format 1, with shorter labels
    places = [
        known.get(str([name, *values]), without_code.get(str([name, *map(short_label, values)])))
        for name, *values in points(asked)
    ]
    if asked.inspection != stored.inspection:
        SWEEP.refuse(path, f"it was made by `{stored.inspection or 'sweep'}`, not `{asked.inspection or 'sweep'}`")
    for old, new, free in _must_agree(stored, asked, places, design, keys):
        SWEEP.check(path, old, new, KEYS, free)
    return stored.joined(asked, places)


def _must_agree(
    stored: Outline, asked: Outline, places: list[int | None], design: Design, keys: list[str]
) -> Iterator[tuple[Identity, Identity, Collection[str]]]:
    """What was stored, what is asked for, and the keys in which the two may differ."""
    before = stored.identities()
    now = asked.identities()
    for place, identity in zip(places, now, strict=True):
        if place is not None:
            yield before[place], identity, _FREE
    if None not in places:
        return
    # A new value of the grid must come with the same other keys and code as the stored values had.
    for name, old in zip(stored.names, before, strict=True):
        alike = [
            x for x, own in zip(now, asked.names, strict=True) if own == name and x.keys["method"] == old.keys["method"]
        ]
        if alike and "model.name" not in keys:
            yield _code(old, keys), _code(alike[0], keys), ()
        if name in design.named:
            with suppress(InputError):  # a value that was an object, and is not given again
                again = design.resolve(name, only(keys, dict(old.keys)))
                yield replace(old, data=None), Identity(again.values), (*_FREE, *again.scaled)

    def reading(identity: Identity) -> str:
        own: Layer = {key: x for key, x in data_part(completed(identity.keys, ())).items() if x != KEYS[key].default}
        return str([sorted(own.items()), reads_of(identity.data)])

    fingerprints = {reading(old): old.data for old in before}
    for new in now:
        yield Identity(data=fingerprints.get(reading(new))), Identity(data=new.data), ()


def _code(identity: Identity, varied: list[str]) -> Identity:
    """Its code alone, less the objects that are values of the grid."""
    code = dict(identity.code)
    if "contents" in code:
        code["contents"] = without(varied, code["contents"])
    return Identity({}, code)
