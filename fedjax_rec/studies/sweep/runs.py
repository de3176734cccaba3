"""A sweep's finished runs, as plain records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.config import KEYS, selection, value_of
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.evaluation.metrics import baseline_of, direction
from fedjax_rec.noise.accounting import WEAK_EPSILON
from fedjax_rec.reports import mean_and_margin
from fedjax_rec.reports.tables import escaped
from fedjax_rec.storage import devices_in_words, note_kinds

from .grid import describe
from .store import Outline, Record, RunId

Setting = Mapping[str, Any] | int | str
_OF_ONE_RUN_ALONE = "An ε covers one run. Runs that share a seed share their noise, so together they have none."
Names = Mapping[str, str]  # from a data set's name or path to its title


@dataclass(frozen=True)
class Sweep:
    outline: Outline
    records: dict[RunId, Record]

    def joined(self, other: "Sweep") -> "Sweep":
        """With another's runs. A setting that both have is one setting."""
        known = {word: i for i, word in enumerate(self.outline.ids)}
        outline, places = self.outline.joined(other.outline, list(map(known.get, other.outline.ids)))
        return Sweep(outline, self.records | {(places[i], seed): x for (i, seed), x in other.records.items()})

    def ordered(self) -> "Sweep":
        runs = sorted(self.records, key=lambda run: (run[0], self.outline.seeds.index(run[1])))
        return replace(self, records={run: self.records[run] for run in runs})

    def summary(self) -> pd.DataFrame:
        rows = {}
        for setting in self.settings():
            runs = self.runs(setting)
            config = self.outline.settings[setting]
            finished = [r.summary for r in runs.values() if r.summary["status"] == "ok"]
            first = next(iter(runs.values())).summary
            row = self.outline.point(setting) | {"seeds": len(finished), "diverged": len(runs) - len(finished)}
            row["validation"] = mean_and_margin([_selection(config, run) for run in finished])[0]
            for metric in first["test"]:
                row[metric], row[f"{metric}_ci"] = mean_and_margin([run["test"][metric] for run in finished])
                row[floor_column(metric)] = floor_of(first, metric)
            for key in ("epsilon_per_round", "epsilon_total"):
                row[key] = max(
                    (x for r in runs.values() if (x := r.summary["privacy"][key]) is not None), default=np.nan
                )
            rows[setting] = row
        summary = pd.DataFrame.from_dict(rows, orient="index").rename_axis("setting")
        merits = self.merits(summary)[summary["diverged"] == 0]
        winners = merits.groupby(merits.index.map(self.contest)).idxmax()
        return summary.assign(best=summary.index.isin(winners))

    def merits(self, summary: pd.DataFrame) -> pd.Series:
        """A summary's validation scores, with the sign that makes more better."""
        return summary["validation"] * [direction(selection(self.outline.settings[i])) for i in summary.index]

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

    def settings(self) -> list[int]:
        return list(dict.fromkeys(setting for setting, _ in self.records))

    def runs(self, setting: int, metric: str | None = None) -> dict[int, Record]:
        """A setting's runs by seed; with `metric`, only those that have it and did not diverge."""
        runs = {seed: record for (own, seed), record in self.records.items() if own == setting}
        sound = {
            seed
            for seed, r in runs.items()
            if r.summary["status"] == "ok" and r.summary["test"].get(metric) is not None
        }
        return {seed: r for seed, r in runs.items() if metric is None or seed in sound}

    def evaluation_set(self, setting: int) -> tuple[str, int]:
        data = next(iter(self.runs(setting).values())).summary["data"]
        keys = self.outline.settings[setting]
        split = data["fingerprint"] + (f" with the ratings {data['ratings']}" if "ratings" in data else "")
        return split + (" on new items" if value_of("eval.items", keys) == "new" else ""), keys["eval.users"]

    def contest(self, setting: int) -> str:
        """Settings may be compared by their validation scores only if this is the same."""
        config = self.outline.settings[setting]
        return f"{self.evaluation_set(setting)} {config['protocol']} {selection(config)}"

    def by_user(self, setting: int, seeds: list[int], metric: str) -> np.ndarray | None:
        """`[seeds, users]`, if the stored ranks give the metric for each user."""
        k = self.outline.settings[setting]["eval.k"]
        found = [self.records[setting, seed].ranks.per_user(k).get(metric) for seed in seeds]
        return None if found[0] is None else np.array(found)

    def metric(self, metric: str | None) -> str:
        names = list(dict.fromkeys(name for record in self.records.values() for name in record.summary["test"]))
        if metric is not None and metric not in names:
            raise InputError(f"Unknown metric {metric!r}. {nearest(metric, names)}")
        return metric or names[0]

    def find(self, wanted: Setting) -> int:
        wanted = {"name": wanted} if isinstance(wanted, str) else wanted
        if isinstance(wanted, Mapping):
            found = [s for s in self.settings() if wanted.items() <= self.outline.point(s).items()]
        else:
            found = [s for s in self.settings() if s == wanted]
        if len(found) != 1:
            name = describe(wanted) if isinstance(wanted, Mapping) else f"setting {wanted}"
            raise InputError(f"{name} matches {len(found)} settings of the grid {self.outline.grid()}, not one.")
        return found[0]

    def row(self, run: RunId) -> dict[str, Any]:
        outline = self.outline
        config = outline.settings[run[0]]
        record = self.records[run]
        summary = record.summary
        row = outline.point(run[0]) | {"seed": run[1], "status": summary["status"]}
        row |= {name: np.nan if value is None else value for name, value in summary["test"].items()}
        row |= {"validation": _selection(config, summary), "best_round": summary["best_round"]}
        row |= {key: summary["privacy"][key] for key in ("epsilon_per_round", "epsilon_total")}
        row |= summary.get(outline.inspection, {})
        row |= {f"bytes_{name}": count for name, count in summary.get("bytes", {}).items()}
        evaluated = summary.get("evaluated_users", len(record.activity))
        row |= {"protocol": summary["protocol"], "evaluated_users": evaluated, "round_s": summary["timing"]["round_s"]}
        return row | {"device": summary["environment"]["device"], "setting_id": outline.ids[run[0]]}


def floor_column(metric: str) -> str:
    """The column of a summary that has the baseline's value."""
    return f"{baseline_of(metric)}_{metric}"


def floor_of(summary: Mapping[str, Any], metric: str) -> float | None:
    """The baseline's value in one run."""
    return summary["baselines"].get(baseline_of(metric), {}).get(metric)


def _selection(config: Mapping[str, Any], summary: Mapping[str, Any]) -> float:
    return summary["validation"].get(selection(config), np.nan)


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
