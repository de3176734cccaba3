"""Short names for settings, by which a reader can tell them apart."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from fedjax_rec.config import KEYS
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.reports.tables import escaped

from .store import Outline

Names = Mapping[str, str]  # from a data set's name or path to its title


class Incomparable(InputError):
    """Settings whose validation scores mean different things."""


def labels(outline: Outline, settings: Sequence[int], names: Names | None = None) -> dict[int, tuple[str, str]]:
    """For each setting, its data set, and its name or method with the keys in which it differs from its namesakes."""
    # One data set may lie at several paths, and is called by the first.
    first_paths: dict[str, str] = {}
    paths = {}
    for i in settings:
        path = outline.settings[i]["data.source"]
        fingerprint = (outline.fingerprints[i] or "").partition(",")[0]
        paths[i] = first_paths.setdefault(fingerprint, path) if fingerprint else path
    short = len({PurePath(path).name for path in paths.values()}) == len(set(paths.values()))
    sources = {i: PurePath(path).name if short else path for i, path in paths.items()}
    titles = _titles(sources, paths, names or {})
    found = {}
    for i in settings:
        keys = outline.settings[i]
        varied = [
            f"{key}={keys[key]}"
            for key in outline.keys
            if key.startswith("data.") and key != "data.source" and key in keys
        ]
        found[i] = ", ".join([titles[i], *varied]), escaped(outline.names[i]) or keys["method"]

    def telling(i: int) -> list[str]:
        keys = outline.settings[i]
        others = [outline.settings[j] for j in settings if found[j] == found[i]]
        free = [
            key
            for key in keys
            if key != "seed" and not key.startswith("data.") and not (key in KEYS and KEYS[key].incidental)
        ]
        differing = [key for key in free if any(other.get(key) != keys[key] for other in others)]
        # A preset or a grid's key brings other differences with it.
        chief = [key for key in differing if key in (*outline.keys, "preset", "protocol")]
        enough = len({str([other.get(key) for key in chief]) for other in others}) == len(others)
        return [f"{key}={keys[key]}" for key in (chief if enough else differing)]

    return {i: (data, ", ".join([name, *telling(i)])) for i, (data, name) in found.items()}


def _titles(sources: dict[int, str], paths: dict[int, str], names: Names) -> dict[int, str]:
    for name in names:
        if name not in (*sources.values(), *paths.values()):
            raise InputError(f"No data set is called {name!r}. {nearest(name, set(sources.values()))}")
    titles = {i: str(names.get(paths[i], names.get(source, source))) for i, source in sources.items()}
    if len(set(titles.values())) < len(set(sources.values())):
        raise InputError("Two data sets cannot have the same name.")
    return titles
