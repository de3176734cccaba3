"""A sweep's finished runs, grouped by setting, with their statistics and their labels in tables and legends."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config import KEYS, selection, value_of
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.evaluation.groups import Groups
from fedjax_rec.evaluation.metrics import Ranks, baseline_of, direction
from fedjax_rec.key import KeyValues
from fedjax_rec.noise.accounting import WEAK_EPSILON
from fedjax_rec.reports import mean_and_margin
from fedjax_rec.reports.tables import escaped
from fedjax_rec.runs.results.by_group import group_table
from fedjax_rec.storage import devices_in_words, note_kinds

from .grid import describe
from .store import Outline, Record, RunId

Setting = KeyValues | int | str  # how a user names one: by grid values, by its row in the summary, or by its name
EPSILONS = ("epsilon_per_round", "epsilon_total")
_OF_ONE_RUN_ALONE = "An ε covers one run. Runs that share a seed share their noise, so together they have none."
Names = Mapping[str, str]  # from a data set's name or path to its title


@dataclass(frozen=True, eq=False)
class SettingRuns:
    """One setting of a sweep, with its finished runs."""

    place: int  # in the sweep's outline
    keys: KeyValues
    point: dict[str, Any]  # the values that tell it from the other settings
    runs: dict[int, Record]  # by seed

    @property
    def first(self) -> Record:
        """Any one run, for what all seeds share: the data, the metrics' names and the baselines."""
        return next(iter(self.runs.values()))

    def sound(self, metric: str | None = None) -> dict[int, Record]:
        """The runs that did not diverge. With `metric`, only those that have it."""
        sound = {seed: run for seed, run in self.runs.items() if run.summary["status"] == "ok"}
        return {seed: run for seed, run in sound.items() if not metric or run.summary["test"].get(metric) is not None}

    @property
    def diverged(self) -> int:
        return len(self.runs) - len(self.sound())

    @property
    def evaluation_set(self) -> tuple[str, int]:
        """The split in words, and `eval.users`. Two settings can be paired by user only if this is the same."""
        data = self.first.summary["data"]
        ratings = f" with the ratings {data['ratings']}" if "ratings" in data else ""
        items = " on new items" if value_of("eval.items", self.keys) == "new" else ""
        return data["fingerprint"] + ratings + items, self.keys["eval.users"]

    @property
    def contest(self) -> str:
        """Two settings can be compared by their validation scores only if this is the same."""
        return f"{self.evaluation_set} {self.keys['protocol']} {selection(self.keys)}"

    def epsilon(self, kind: str) -> float:
        """The largest of one of the `EPSILONS` over the seeds. NaN if there is no guarantee."""
        found = (run.summary["privacy"][kind] for run in self.runs.values())
        return max((x for x in found if x is not None), default=np.nan)

    def by_seed(self, metric: str) -> pd.Series:
        """A test metric in each run that did not diverge."""
        return pd.Series({seed: run.summary["test"][metric] for seed, run in self.sound(metric).items()}, dtype=float)

    def by_user(self, metric: str, members: np.ndarray | None = None) -> pd.DataFrame:
        """A test metric with a row for each user and a column for each seed. Empty if it is no mean over users."""
        values = {seed: self.per_user(run.ranks, metric, members) for seed, run in self.sound(metric).items()}
        return pd.DataFrame(values)

    def per_user(self, ranks: Ranks, metric: str, members: np.ndarray | None) -> np.ndarray:
        """A metric for each user, or for those in the mask `members`. Empty if it is no mean over users."""
        if members is None:
            return ranks.per_user(self.keys["eval.k"]).get(metric, np.zeros(0))
        return ranks.of_groups([members], self.keys["eval.k"], metric)[0]

    def by_group(self, metric: str, groups: Groups) -> pd.DataFrame:
        ranks = [run.ranks for run in self.sound(metric).values()]
        return group_table(ranks, self.keys["eval.k"], metric, groups)

    def summary(self) -> dict[str, Any]:
        """This setting's row in the sweep's summary."""
        sound = [run.summary for run in self.sound().values()]
        row = self.point | {"seeds": len(sound), "diverged": self.diverged}
        row["validation"], _ = mean_and_margin([_validation(self.keys, run) for run in sound])
        for metric in self.first.summary["test"]:
            row[metric], row[f"{metric}_ci"] = mean_and_margin([run["test"][metric] for run in sound])
            row[floor_column(metric)] = floor_of(self.first, metric)
        return row | {kind: self.epsilon(kind) for kind in EPSILONS}


@dataclass(frozen=True)
class Sweep:
    outline: Outline
    records: dict[RunId, Record]

    def joined(self, other: "Sweep") -> "Sweep":
        """With another's runs. A setting that both have is one setting."""
        known = {word: i for i, word in enumerate(self.outline.ids)}
        outline, places = self.outline.joined(other.outline, list(map(known.get, other.outline.ids)))
        return Sweep(outline, self.records | {(places[i], seed): x for (i, seed), x in other.records.items()})

    @cached_property
    def settings(self) -> list[SettingRuns]:
        """Those that have a finished run."""
        runs: dict[int, dict[int, Record]] = {}
        for (place, seed), record in self.records.items():
            runs.setdefault(place, {})[seed] = record
        return [SettingRuns(i, self.outline.settings[i], self.outline.point(i), runs[i]) for i in runs]

    def summary(self) -> pd.DataFrame:
        rows = {setting.place: setting.summary() for setting in self.settings}
        summary = pd.DataFrame.from_dict(rows, orient="index").rename_axis("setting")
        rivals = self.with_merits(summary).query("diverged == 0")
        return summary.assign(best=summary.index.isin(rivals.groupby("contest")["merit"].idxmax()))

    def with_merits(self, summary: pd.DataFrame) -> pd.DataFrame:
        """A summary with each setting's `contest`, and its `merit`: its validation score, signed so more is better."""
        signs = [direction(selection(setting.keys)) for setting in self.settings]
        contests = [setting.contest for setting in self.settings]
        return summary.assign(contest=contests, merit=summary["validation"] * signs)

    def notes(self) -> list[str]:
        """What holds for the runs, each said once. The ε of each is a column."""
        notes = []
        for record in self.records.values():
            summary = record.summary
            privacy = summary["privacy"]
            notes += [
                text for kind, text in zip(note_kinds(summary), summary["notes"], strict=True) if kind == "setting"
            ]
            if privacy["epsilon_total"] is not None:
                delta = f" at δ = {privacy['delta']:g}" if privacy["delta"] else ""
                notes.append(
                    f"Under {privacy['mechanism']}, ε is the largest over seeds{delta}. {privacy['neighbouring']}"
                )
                notes.append(_OF_ONE_RUN_ALONE)
                if privacy["epsilon_total"] > WEAK_EPSILON:
                    notes.append(f"An ε above {WEAK_EPSILON} in all is no real guarantee.")
            elif summary.get("bytes", {}).get("upload_per_client") != 0:  # a method that uploads nothing needs no ε
                notes.append("A run with no ε has no privacy guarantee.")
        return list(dict.fromkeys(notes))

    def where(self) -> str:
        used = dict.fromkeys(devices_in_words(record.summary["environment"]) for record in self.records.values())
        return f"Run on {', and on '.join(used)}."

    def metric(self, metric: str | None) -> str:
        names = list(dict.fromkeys(name for record in self.records.values() for name in record.summary["test"]))
        if metric is not None and metric not in names:
            raise InputError(f"Unknown metric {metric!r}. {nearest(metric, names)}")
        return metric or names[0]

    def chosen_metric(self) -> str:
        """The metric that chose the rounds of the first setting."""
        return selection(self.settings[0].keys)

    def find(self, wanted: Setting) -> SettingRuns:
        wanted = {"name": wanted} if isinstance(wanted, str) else wanted
        if isinstance(wanted, Mapping):
            name = describe(wanted)
            found = [setting for setting in self.settings if wanted.items() <= setting.point.items()]
        else:
            name = f"setting {wanted}"
            found = [setting for setting in self.settings if setting.place == wanted]
        if len(found) != 1:
            raise InputError(f"{name} matches {len(found)} settings of the grid {self.outline.grid()}, not one.")
        return found[0]

    def row(self, place: int, seed: int) -> dict[str, Any]:
        """One run's row in the sweep's table."""
        outline = self.outline
        record = self.records[place, seed]
        summary = record.summary
        row = outline.point(place) | {"seed": seed, "status": summary["status"]}
        row |= {name: np.nan if value is None else value for name, value in summary["test"].items()}
        row |= {"validation": _validation(outline.settings[place], summary), "best_round": summary["best_round"]}
        row |= {key: summary["privacy"][key] for key in EPSILONS}
        row |= summary.get(outline.inspection, {})
        row |= {f"bytes_{name}": count for name, count in summary.get("bytes", {}).items()}
        evaluated = summary.get("evaluated_users", len(record.activity))
        row |= {"protocol": summary["protocol"], "evaluated_users": evaluated, "round_s": summary["timing"]["round_s"]}
        return row | {"device": summary["environment"]["device"], "setting_id": outline.ids[place]}


def floor_column(metric: str) -> str:
    """The column of a summary that has the baseline's value."""
    return f"{baseline_of(metric)}_{metric}"


def floor_of(run: Record, metric: str) -> float | None:
    """The baseline's value in one run."""
    return run.summary["baselines"].get(baseline_of(metric), {}).get(metric)


def _validation(keys: KeyValues, summary: Mapping[str, Any]) -> float:
    return summary["validation"].get(selection(keys), np.nan)


class Incomparable(InputError):
    """Settings whose validation scores mean different things."""


def labels(sweep: Sweep, names: Names | None = None) -> dict[SettingRuns, tuple[str, str]]:
    """For each setting, the title of its data set, and its name or method. Keys are added to tell namesakes apart."""
    outline = sweep.outline
    varied = [key for key in outline.keys if key.startswith("data.") and key != "data.source"]
    bare = {
        setting: (_with_keys(title, setting, varied), escaped(outline.names[setting.place]) or setting.keys["method"])
        for setting, title in _titles(sweep, names or {}).items()
    }

    def telling(setting: SettingRuns) -> list[str]:
        namesakes = [other.keys for other in bare if bare[other] == bare[setting]]
        differing = [
            key
            for key, value in setting.keys.items()
            if key != "seed" and not key.startswith("data.") and not (key in KEYS and KEYS[key].incidental)
            if any(other.get(key) != value for other in namesakes)
        ]
        # A preset or a grid's key brings other differences with it.
        chief = [key for key in differing if key in (*outline.keys, "preset", "protocol")]
        enough = len({str([other.get(key) for key in chief]) for other in namesakes}) == len(namesakes)
        return chief if enough else differing

    return {setting: (data, _with_keys(name, setting, telling(setting))) for setting, (data, name) in bare.items()}


def _with_keys(name: str, setting: SettingRuns, keys: list[str]) -> str:
    return ", ".join([name, *(f"{key}={setting.keys[key]}" for key in keys if key in setting.keys)])


def _titles(sweep: Sweep, names: Names) -> dict[SettingRuns, str]:
    """Each setting's data set, by its title in `names` or its file's name. Paths stay whole if two end alike."""
    first_paths: dict[str, str] = {}  # one data set may lie at several paths, and is called by the first
    paths = {}
    for setting in sweep.settings:
        path = setting.keys["data.source"]
        fingerprint = (sweep.outline.fingerprints[setting.place] or "").partition(",")[0]
        paths[setting] = first_paths.setdefault(fingerprint or path, path)
    short = {path: PurePath(path).name for path in paths.values()}
    if len(set(short.values())) < len(short):
        short = {path: path for path in short}
    for name in names:
        if name not in (*short, *short.values()):
            raise InputError(f"No data set is called {name!r}. {nearest(name, short.values())}")
    titles = {path: str(names.get(path, names.get(name, name))) for path, name in short.items()}
    if len(set(titles.values())) < len(titles):
        raise InputError("Two data sets cannot have the same name.")
    return {setting: titles[path] for setting, path in paths.items()}
