"""A resumed sweep: which of its settings are stored already, and whether the new ones may stand beside them."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedjax_rec.config import KEYS, Config, data_part, inherited, same_preset
from fedjax_rec.data import FEATURE_KEYS, reads_of
from fedjax_rec.errors import InputError
from fedjax_rec.key import Layer
from fedjax_rec.storage import SWEEP, Identity, completed, short_label
from fedjax_rec.storage.migrations import IMPLIED_OF_DATA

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
        passed_over = {*stored.keys, *(design.named[own] if own != name else ())}
        varied = [key for key in (*point, *design.named[name], *design.named[own]) if key.startswith("data.")]
        if any(keys.get(key) != config.values.get(key) for key in varied):  # its rates suit another size
            passed_over |= set(config.scaled)
        if "client.loss" in (*point, *design.named[name]) and keys.get("client.loss") != config.values.get(
            "client.loss"
        ):
            passed_over.add("client.negative_weight")
        layer |= {key: x for key, x in inherited(keys, config).items() if key not in passed_over}
    if not sources:
        common = inherited(stored.settings[0], config)
        layer = {key: common[key] for key in _OF_ANY_METHOD if key in common and key not in stored.keys}
        everyone = [completed(keys, ()) for keys in stored.settings]
        layer = {key: x for key, x in layer.items() if all(keys.get(key) == x for keys in everyone)}
    return layer


def grown(path: Path, stored: Outline, asked: Outline, design: Design) -> tuple[Outline, list[int]]:
    """The stored outline with the new settings, and the place in it of each setting that was asked for."""
    keys = list(dict.fromkeys(stored.keys + asked.keys))

    def points(outline: Outline, short: bool) -> list[str]:
        values = (
            [setting.get(key, KEYS[key].default if key in KEYS else None) for key in keys]
            for setting in outline.settings
        )
        return [
            str([name, [short_label(x) if short else x for x in own]])
            for name, own in zip(outline.names, values, strict=True)
        ]

    known = {point: i for i, point in enumerate(points(stored, False))}
    without_code = {point: i for point, i in known.items() if not stored.code[i]}
    places = [known.get(a, without_code.get(b)) for a, b in zip(points(asked, False), points(asked, True), strict=True)]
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
                again = design.resolve(name, {key: old.keys[key] for key in keys if key in old.keys})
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
        code["contents"] = {name: x for name, x in code["contents"].items() if name not in varied}
    return Identity({}, code)
