"""A sweep's folder: its plan, and a run folder for each finished run."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedjax_rec.config.keys import first_difference
from fedjax_rec.config.resolver import Config
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.metrics import Ranks
from fedjax_rec.runs.result import Result
from fedjax_rec.runs.result_files import read_ranks, save_result
from fedjax_rec.storage import folder
from fedjax_rec.storage.checkpoints import FORMAT

PLAN = "sweep.json"
_FREE_ON_RESUME = {"seed", "data.source"}  # the fingerprint covers the source

RunId = tuple[int, int]  # the setting's place in the grid, and the seed


@dataclass(frozen=True)
class Plan:
    keys: list[str]
    settings: list[dict[str, Any]]  # every key of each setting
    fingerprints: list[str | None]  # of each setting's data; `synthetic` is fixed by its keys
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

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT} | asdict(self), indent=1) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads((path / PLAN).read_bytes())
            if (version := stored.pop("format")) == FORMAT:
                return cls(**stored)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"{path} is not a sweep's folder: cannot read its {PLAN} ({error}).") from error
        raise InputError(f"{path} has format {version}, from a later release.")

    def difference(self, stored: "Plan") -> str | None:
        """Why this plan cannot continue the stored one. More seeds can."""
        if self.inspection != stored.inspection:
            return f"it was made by `{stored.inspection or 'sweep'}`, not `{self.inspection or 'sweep'}`"
        if list(self.grid().items()) != list(stored.grid().items()):
            return f"its grid is {stored.grid()}, not {self.grid()}"
        for now, before in zip(self.settings, stored.settings, strict=True):
            if difference := first_difference(before, now, _FREE_ON_RESUME):
                return difference
        for new, old in zip(self.fingerprints, stored.fingerprints, strict=True):
            if new != old:
                return f"its data has fingerprint {old}, not {new}"
        if not set(stored.seeds) <= set(self.seeds):
            return f"its seeds are {stored.seeds}, not {self.seeds}"
        return None


@dataclass(frozen=True)
class Record:
    """What a sweep keeps of a run. `activity` is the training history's length for each examined user."""

    summary: dict[str, Any]
    ranks: Ranks
    activity: np.ndarray

    @classmethod
    def of(cls, summary: dict[str, Any], columns: Mapping[str, Any]) -> Self:
        ids = np.asarray(columns["user"])
        first = np.append(True, ids[1:] != ids[:-1])[: len(ids)]
        users = np.cumsum(first, dtype=np.int32)
        ranks = Ranks(users, np.empty(0), np.asarray(columns["rank"]), np.asarray(columns["full_rank"]))
        return cls(summary, ranks, np.asarray(columns["history"])[first])


def _run_folder(path: Path, run: RunId) -> Path:
    return path / "runs" / f"setting-{run[0]}-seed-{run[1]}"


def save_run(path: Path, run: RunId, config: Config, result: Result, summary: dict[str, Any]) -> None:
    target = _run_folder(path, run)
    with folder.writing(target):
        target.mkdir(parents=True, exist_ok=True)
        (target / "config.toml").write_text(config.to_toml(), encoding="utf-8")
    save_result(result, target, summary, plot=False)


def read_runs(path: Path, plan: Plan) -> dict[RunId, Record]:
    """The runs that finished. One that a kill cut short has no `summary.json`."""
    records = {}
    for run in plan.runs():
        target = _run_folder(path, run)
        if (target / "summary.json").exists():
            try:
                records[run] = Record.of(json.loads((target / "summary.json").read_bytes()), read_ranks(target))
            except folder.UNREADABLE as error:
                raise InputError(f"{target} is damaged ({error}). Remove it, and --resume runs it again.") from error
    return records
