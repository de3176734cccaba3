"""What a run writes before its first round, and the checks before a later command may continue it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fedjax_rec.config.keys import first_difference
from fedjax_rec.config.resolver import Config, Layer, as_layer, data_keys_of, find_method, resolve, resolve_data
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.data.stored import load_dataset, save_dataset
from fedjax_rec.engine.interface.method import Method
from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.errors import InputError
from fedjax_rec.methods import METHODS
from fedjax_rec.runs.memory import check_memory
from fedjax_rec.runs.prepare import DataSource, open_data
from fedjax_rec.storage import folder
from fedjax_rec.storage.checkpoints import FORMAT, check_format
from fedjax_rec.storage.environment import environment

RECORD, CONFIG, DATA = START_FILES = "run.json", "config.toml", "data.npz"


def begin(path: Path, config: Config, data: Dataset, sim: Simulator) -> None:
    """The record comes last, so a folder that has it can be resumed. It keeps every environment that was used."""
    used = Begun.read(path).record["environments"] if (path / RECORD).exists() else []
    used += [now for now in [environment(sim.mesh.size)] if now not in used]
    record = {"format": FORMAT, "data": data.summary(), "environments": used}
    record |= {"size_classes": sim._bounds, **_code(config)}
    with folder.writing(path):
        with folder.replacing(path / DATA) as partial:
            save_dataset(data, partial)
        folder.write_whole(path / CONFIG, config.to_toml())
        folder.write_whole(path / RECORD, json.dumps(record, indent=2) + "\n")


def _own_class(method: type[Method]) -> str | None:
    return None if method in METHODS.values() else method.__name__


def _code(config: Config) -> dict[str, Any]:
    """The names of what a configuration file cannot hold."""
    probes = [getattr(getattr(probe, "function", None), "__name__", type(probe).__name__) for probe in config.probes]
    return {"own_method": _own_class(config.method), "probes": probes}


@dataclass(frozen=True)
class Begun:
    """A folder in which a run has begun."""

    path: Path
    record: dict[str, Any]
    keys: Layer

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            record = json.loads((path / RECORD).read_bytes())
            version = record["format"]
        except folder.UNREADABLE as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(
                f"{path} is not the folder of a single run: cannot read its {RECORD} ({reason})."
            ) from error
        check_format(path, version)
        return cls(path, record, as_layer(path / CONFIG))

    def data(self) -> Dataset:
        try:
            return load_dataset(self.path / DATA)
        except folder.UNREADABLE as error:
            raise InputError(
                f"{self.path / DATA} is damaged ({error}). Give --data with --resume to mend it."
            ) from error

    def config(self, layers: Sequence[Layer]) -> Config:
        """The stored keys, with what is given on top. Those of the data are left as they were stored."""
        given = {key: value for layer in layers for key, value in layer.items()}
        own = self.record["own_method"]
        if own and isinstance(given.get("method", ""), str):
            raise InputError(f"The run in {self.path} was made with the class {own}. Pass it again, as method=.")
        method = find_method(given.get("method", self.keys["method"]))
        # Under another of these, other keys apply, and an error about one of them would hide the cause.
        roots = {
            key: x for key in ("preset", "model.name", "privacy.mechanism") if isinstance(x := given.get(key), str)
        }
        self._refuse(first_difference(self.keys, self.keys | {"method": method.name} | roots, ()))
        if _own_class(method) != own:
            self._refuse(f"its method is {own or 'the built-in one'}, not {method.__name__}")
        return resolve(
            [self.keys, *({k: x for k, x in layer.items() if not k.startswith("data.")} for layer in layers)]
        )

    def continued(self, layers: Sequence[Layer], source: DataSource) -> tuple[Config, Dataset]:
        """The configuration and the data with which to go on. Only the number of rounds may differ."""
        config = self.config(layers)
        self._refuse(first_difference(self.keys, config.values, {"rounds"}))
        if "privacy.epsilon_total" in self.keys and config["rounds"] != self.keys["rounds"]:
            self._refuse(
                f"its privacy.epsilon_total is shared among rounds={self.keys['rounds']}, not {config['rounds']}"
            )
        if (probes := _code(config)["probes"]) != self.record["probes"]:
            self._refuse(f"its probes are {self.record['probes']}, not {probes}")

        stored = {key: x for key, x in self.keys.items() if key.startswith("data.")}
        given = {key: x for layer in layers for key, x in layer.items() if key.startswith("data.")}
        if not given:
            data = self.data()
        else:
            # The keys that say how to read one source need not fit another.
            fitting = data_keys_of(given.get("data.source", stored["data.source"]))
            data = open_data(resolve_data({key: x for key, x in stored.items() if key in fitting} | given), source)
            if data.fingerprint != self.record["data"]["fingerprint"]:
                keys = first_difference(stored, data.config, ())
                self._refuse(
                    f"its data has fingerprint {self.record['data']['fingerprint']}, not {data.fingerprint}"
                    + (f"; {keys}" if keys else "")
                )
            data = replace(data, config=stored)
        check_memory(config, data, saved=True)
        return config, data

    def _refuse(self, difference: str | None) -> None:
        if difference:
            raise InputError(f"That is not the run in {self.path}: {difference}.")
