"""A sweep's folder: its outline, and a run folder for each finished run."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from flax.traverse_util import unflatten_dict

from fedjax_rec.config import CONFIG, INCIDENTAL, KEYS, as_toml, unedited, value_of
from fedjax_rec.engine import without
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.groups import Trait
from fedjax_rec.evaluation.metrics import Ranks
from fedjax_rec.reports.tables import escaped
from fedjax_rec.runs.results.files import (
    SUMMARY,
    read_history,
    read_ranks,
    read_summary,
    save_tables,
    stored_ranks,
    stored_traits,
)
from fedjax_rec.storage import LATER_KEYS, SWEEP, UNREADABLE, Identity, Output, sweep_record, with_totals

_COLUMNS_IF_VARIED = ("method", "data.source", "protocol", "eval.select", "eval.context", "eval.items")

RunId = tuple[int, int]  # the setting's place in the grid, and the seed


@dataclass(frozen=True)
class Outline:
    """A sweep's settings. They only ever grow in number, so each keeps its place."""

    keys: list[str]  # those of the grids
    names: list[str]  # of each setting, or empty
    settings: list[dict[str, Any]]  # every key of each
    fingerprints: list[str | None]  # of each setting's data; `synthetic` is fixed by its keys
    code: list[Mapping[str, Any]]  # the user's own, in each setting
    seeds: list[int]
    inspection: str = ""  # what is measured of each run beside its accuracy, such as "audit"

    @classmethod
    def read(cls, path: Path) -> Self:
        return SWEEP.read(path, lambda record: cls(**without(["format"], sweep_record(record))))

    @classmethod
    def of_run(cls, run: Identity) -> Self:
        return cls([], [""], [dict(run.keys)], [run.data], [run.code], [run.keys["seed"]])

    def protocol(self) -> str:
        return "published" if any(setting["protocol"] == "published" for setting in self.settings) else "strict"

    @cached_property
    def columns(self) -> list[str]:
        """What tells the settings apart in a table."""
        differing = [
            key for key in _COLUMNS_IF_VARIED if len({str(value_of(key, setting)) for setting in self.settings}) > 1
        ]
        return list(dict.fromkeys([*(["name"] if any(self.names) else []), *self.keys, *differing]))

    def point(self, setting: int) -> dict[str, Any]:
        values = self.settings[setting] | {"name": escaped(self.names[setting])}
        return {key: ",".join(map(str, x)) if isinstance(x := values.get(key, ""), list) else x for key in self.columns}

    def title(self, setting: int) -> str:
        """What a callback's rows call a setting: its name and its grid values, or else its method."""
        values = self.settings[setting]
        words = [self.names[setting], *(f"{key}={values[key]}" for key in self.keys if key in values)]
        return ", ".join(filter(None, words)) or values["method"]

    def grid(self) -> dict[str, list[Any]]:
        points = list(map(self.point, range(len(self.settings))))
        return {key: list(dict.fromkeys(point[key] for point in points)) for key in self.columns}

    @cached_property
    def ids(self) -> list[str]:
        """A hash of each setting, which is the same in any sweep that has the setting."""

        def hashed(name: str, identity: Identity) -> str:
            keys = without(["seed", *INCIDENTAL], dict(identity.keys))
            keys = {k: x for k, x in keys.items() if k not in LATER_KEYS or x != KEYS[k].default}
            code = identity.code.get("contents") or identity.code.get("digests") or None
            text = json.dumps([name, keys, identity.data, code], sort_keys=True)
            return "s" + hashlib.sha256(text.encode()).hexdigest()[:11]

        return list(map(hashed, self.names, self.identities()))

    def identities(self) -> list[Identity]:
        return list(map(Identity, self.settings, self.code, self.fingerprints))

    def joined(self, other: "Outline", places: Sequence[int | None]) -> tuple["Outline", list[int]]:
        """With those of `other`'s settings that have no place here yet; and the place of each in the result."""
        new = [i for i, place in enumerate(places) if place is None]
        free = itertools.count(len(self.settings))
        lists = {
            x: getattr(self, x) + [getattr(other, x)[i] for i in new]
            for x in ("names", "settings", "fingerprints", "code")
        }
        lists |= {x: list(dict.fromkeys(getattr(self, x) + getattr(other, x))) for x in ("keys", "seeds")}
        return replace(self, **lists), [next(free) if place is None else place for place in places]


@dataclass(frozen=True)
class Record:
    """What a sweep keeps of a run. `activity` is the training history's length for each evaluated user."""

    summary: dict[str, Any]
    ranks: Ranks
    activity: np.ndarray
    history: pd.DataFrame  # a row a round
    popularity: Ranks | None  # in the same test, with the biases' predictions. Format 2 does not store them
    traits: dict[str, Trait]  # of the evaluated users

    @classmethod
    def of(cls, summary: dict[str, Any], columns: Mapping[str, Any], rows: pd.DataFrame) -> Self:
        ranks = stored_ranks(columns)
        rows = with_totals(rows, summary["timing"]["round_s"], summary.get("bytes", {}).get("upload_per_client"))
        popularity = None
        if "popularity_rank" in columns:
            popularity = replace(
                ranks,
                sampled=columns["popularity_rank"],
                full=columns["popularity_full_rank"],
                predictions=columns.get("biases_prediction"),
            )
        activity = columns["history"][np.diff(ranks.users, prepend=-1) != 0]
        return cls(summary, ranks, activity, rows, popularity, stored_traits(columns))

    @property
    def curve(self) -> pd.DataFrame:
        """The validated rounds."""
        return self.history.filter(regex="^(round|seconds|bytes_uploaded|val_.*)$").dropna(thresh=4)

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.of(read_summary(folder), read_ranks(folder), read_history(folder))
        except UNREADABLE as error:
            raise InputError(f"{folder} is damaged ({error}). Remove it, and --resume runs it again.") from error


def _run_folder(path: Path, run: RunId) -> Path:
    return path / "runs" / f"setting-{run[0]}-seed-{run[1]}"


class Finished(NamedTuple):
    """All that a sweep takes from a run. It has no weights, so a worker sends little."""

    run: RunId
    keys: dict[str, Any]
    summary: dict[str, Any]
    ranks: dict[str, np.ndarray]
    history: pd.DataFrame

    def record(self) -> Record:
        return Record.of(self.summary, self.ranks, self.history)

    def save(self, path: Path) -> None:
        output = Output(_run_folder(path, self.run))
        output.write(CONFIG, as_toml(unflatten_dict(self.keys, sep=".")))
        save_tables(output, self.history, self.ranks, self.summary)


def read_runs(path: Path, outline: Outline) -> dict[RunId, Record]:
    """The runs that finished. One that a kill cut short has no `summary.json`."""
    records = {}
    for run in itertools.product(range(len(outline.settings)), outline.seeds):
        if ((target := _run_folder(path, run)) / SUMMARY).exists():
            unedited(target, outline.settings[run[0]] | {"seed": run[1]}, KEYS)
            records[run] = Record.read(target)
    return records
