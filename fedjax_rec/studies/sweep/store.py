"""A sweep's folder: its plan, and a run folder for each finished run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedjax_rec.config.config import Config
from fedjax_rec.config.keys import KEYS
from fedjax_rec.config.stored import CONFIG, unedited
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.metrics import Ranks
from fedjax_rec.runs.result import Result
from fedjax_rec.runs.result_files import SUMMARY, read_ranks, save_result
from fedjax_rec.storage.folder import UNREADABLE, Kind, Output
from fedjax_rec.storage.identity import Identity, short_label

SWEEP = Kind("a sweep", "sweep.json", 2)
_FREE_ON_RESUME = {"seed", "data.source"}  # the fingerprint covers the source

RunId = tuple[int, int]  # the setting's place in the grid, and the seed


@dataclass(frozen=True)
class Plan:
    keys: list[str]
    settings: list[dict[str, Any]]  # every key of each setting
    fingerprints: list[str | None]  # of each setting's data; `synthetic` is fixed by its keys
    code: list[Mapping[str, Any]]  # the user's own, in each setting
    seeds: list[int]
    inspection: str = ""  # what is measured of each run beside its accuracy, such as "audit"

    def protocol(self) -> str:
        return "published" if any(setting["protocol"] == "published" for setting in self.settings) else "strict"

    def point(self, setting: int) -> dict[str, Any]:
        return {key: self.settings[setting][key] for key in self.keys}

    def grid(self) -> dict[str, list[Any]]:
        return {key: list(dict.fromkeys(setting[key] for setting in self.settings)) for key in self.keys}

    def runs(self) -> list[RunId]:
        return [(setting, seed) for setting in range(len(self.settings)) for seed in self.seeds]

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = SWEEP.read(path)
        try:
            if stored.pop("format") == 1:  # it did not record the user's code
                stored["code"] = [{} for _ in stored["settings"]]
            return cls(**stored)
        except (TypeError, KeyError) as error:
            raise InputError(f"{path / SWEEP.record} is damaged ({error}).") from error

    def identities(self) -> list[Identity]:
        return list(map(Identity, self.settings, self.code, self.fingerprints))

    def difference(self, stored: "Plan") -> str | None:
        """Why this plan cannot continue the stored one. More seeds can."""
        if self.inspection != stored.inspection:
            return f"it was made by `{stored.inspection or 'sweep'}`, not `{self.inspection or 'sweep'}`"
        grids = [[(key, list(map(short_label, x))) for key, x in plan.grid().items()] for plan in (self, stored)]
        if grids[0] != grids[1]:
            return f"its grid is {stored.grid()}, not {self.grid()}"
        for now, before in zip(self.identities(), stored.identities(), strict=True):
            if difference := before.difference(now, KEYS, _FREE_ON_RESUME):
                return difference
        if not set(stored.seeds) <= set(self.seeds):
            return f"its seeds are {stored.seeds}, not {self.seeds}"
        return None


@dataclass(frozen=True)
class Record:
    """What a sweep keeps of a run. `activity` is the training history's length for each evaluated user."""

    summary: dict[str, Any]
    ranks: Ranks
    activity: np.ndarray

    @classmethod
    def of(cls, summary: dict[str, Any], columns: Mapping[str, Any]) -> Self:
        users = columns["user_number"]
        ranks = Ranks(users, np.empty(0), columns["rank"], columns["full_rank"])
        return cls(summary, ranks, columns["history"][np.diff(users, prepend=-1) != 0])


def _run_folder(path: Path, run: RunId) -> Path:
    return path / "runs" / f"setting-{run[0]}-seed-{run[1]}"


def save_run(path: Path, run: RunId, config: Config, result: Result, summary: dict[str, Any]) -> None:
    output = Output(_run_folder(path, run))
    output.write(CONFIG, config.to_toml())
    save_result(result, output, summary, plot=False)


def read_runs(path: Path, plan: Plan) -> dict[RunId, Record]:
    """The runs that finished. One that a kill cut short has no `summary.json`."""
    records = {}
    for run in plan.runs():
        target = _run_folder(path, run)
        if (target / SUMMARY).exists():
            unedited(target, plan.settings[run[0]] | {"seed": run[1]}, KEYS)
            try:
                records[run] = Record.of(json.loads((target / SUMMARY).read_bytes()), read_ranks(target))
            except UNREADABLE as error:
                raise InputError(f"{target} is damaged ({error}). Remove it, and --resume runs it again.") from error
    return records
