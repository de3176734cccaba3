"""The run in a folder, finished or not, and the checks before a later command may read or resume it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from fedjax_rec.config import (
    CONFIG,
    INCIDENTAL,
    KEYS,
    Config,
    Start,
    as_layer,
    data_part,
    merged,
    privacy_of,
    resolve,
    resolver,
    unedited,
    value_of,
)
from fedjax_rec.data import Dataset, reads_of
from fedjax_rec.engine import only, without
from fedjax_rec.errors import InputError
from fedjax_rec.key import Layer
from fedjax_rec.noise.accounting import has_noise
from fedjax_rec.storage import RUN, UNREADABLE, Identity, load_dataset, run_record

from .planning import DataSource, open_data
from .replacing import settle_for_reader
from .results.files import DATA, START, read_history, read_summary

_FREE = ("rounds", "eval.patience")  # beside the incidental keys, those that a resumed run may change


@dataclass(frozen=True)
class StoredRun:
    """A folder with a run's record, from which its keys and data are read again."""

    path: Path
    record: dict[str, Any]
    identity: Identity
    file_keys: Layer  # those of config.toml, where the user may have changed the rounds and the incidental keys

    @classmethod
    def read(cls, path: Path) -> Self:
        settle_for_reader(path)

        def parsed(record: dict[str, Any]) -> StoredRun:
            record = run_record(record, partial(_keys_in_file, path))
            identity = Identity(**record["identity"])
            return cls(path, record, identity, unedited(path, identity.keys, KEYS, _FREE))

        return RUN.read(path, parsed)

    def summary(self) -> dict[str, Any]:
        """Empty unless the run has finished."""
        with suppress(*UNREADABLE):
            return read_summary(self.path)
        return {}

    @property
    def ended(self) -> int | None:
        """The best round so far, if it was validated only because it was the last. A longer run will skip it."""
        best = self.summary().get("best_round") or self.record.get("ended")
        return best if best and best % value_of("eval.every", self.identity.keys) else None

    def patience_from(self, config: Config, saved: int, was_stopped: bool) -> int:
        """A stopped run that is given more rounds, and no other patience, starts to count afresh."""
        before = self.identity.keys
        longer = config["rounds"] > before["rounds"] and config["eval.patience"] == value_of("eval.patience", before)
        return saved if was_stopped and longer else self.record.get("patience_from", 0)

    def data(self) -> Dataset:
        mend = "Give --data with --resume to mend it."
        try:
            data = load_dataset(self.path / DATA)
        except UNREADABLE as error:
            raise InputError(f"{self.path / DATA} is damaged ({error}). {mend}") from error
        if (found := data.identity(reads_of(self.identity.data))) != self.identity.data:
            raise InputError(f"{self.path / DATA} has fingerprint {found}, not {self.identity.data}. {mend}")
        return data

    def start(self) -> Start | None:
        """What the run inherited, if it has the key `init`."""
        if "init" not in self.identity.keys:
            return None
        try:
            return Start(**self.record["start"], trained_on=load_dataset(self.path / START))
        except UNREADABLE as error:
            raise InputError(f"The record of the start of {self.path}, in {START}, is damaged ({error}).") from error

    def _config(self, layers: Sequence[Layer]) -> Config:
        """The stored keys, with what is given on top. Those of the data are left as they were stored."""
        given = merged(layers)
        keys = dict(self.identity.keys)
        if (own := self.identity.code["class"]) and isinstance(given.get("method", ""), str):
            raise InputError(
                f"The run in {self.path} was made with the class {own}. Pass it again, as method= or --method."
            )
        # Under another of these, other keys apply, and an error about one of them would hide the cause.
        roots = {
            key: x for key in ("preset", "model.name", "privacy.mechanism") if isinstance(x := given.get(key), str)
        }
        roots["method"] = resolver.method_label(resolver.find_method(given.get("method", keys["method"])))
        self._check(Identity(keys | roots))
        later = (without(data_part(layer), layer) for layer in layers)
        config = replace(resolve([keys, *later]), start=self.start())
        return config.lowered(self.record["data"]["users"], self.record["data"]["items"])

    def finished(self, layers: Sequence[Layer]) -> Config:
        """The configuration in which to read the result, which needs no probe."""
        config = self._config(layers)
        now = config.identity()
        stored = self.identity.code
        of_probes = {
            name: x for name, x in stored.get("contents", {}).items() if name.split(".")[0] in stored["probes"]
        }
        code = {**now.code, "probes": stored["probes"], "contents": now.code["contents"] | of_probes}
        self._check(replace(now, code=code))
        return config

    def same(self, layers: Sequence[Layer]) -> Config:
        """The configuration with which to train it again, which needs its probes too."""
        config = self._config(layers)
        self._check(config.identity())
        return config

    def rounds_done(self) -> int:
        """As many as the history has, or 0 without one."""
        with suppress(*UNREADABLE):
            return len(read_history(self.path))
        return 0

    def continued(self, layers: Sequence[Layer]) -> Config:
        """The configuration with which to go on. Only its length may differ."""
        keys = self.identity.keys
        free = only([*_FREE, *INCIDENTAL], self.file_keys)
        config = self.same([free, *layers])
        if "privacy.epsilon_total" in keys and config["rounds"] != keys["rounds"]:
            RUN.refuse(
                self.path, f"its privacy.epsilon_total is shared among rounds={keys['rounds']}, not {config['rounds']}"
            )
        if config.mechanism.chosen() and has_noise(keys) and config["rounds"] != keys["rounds"]:
            RUN.refuse(
                self.path, f"its correlated noise was planned for rounds={keys['rounds']}, not {config['rounds']}"
            )
        return config

    def same_data(self, config: Config, given: Layer, source: DataSource) -> Dataset:
        """The stored data. If `given` names data, that is read, and must be the same."""
        stored = data_part(config.values)
        if not given and (self.path / DATA).exists():
            return self.data()
        # The keys that say how to read one source need not fit another.
        fitting = resolver.data_keys_of((stored | given)["data.source"])
        data = open_data(resolver.resolve_data(only(fitting, stored) | given), source)
        if difference := Identity(data=self.identity.data).difference(Identity(data=config.data_identity(data)), KEYS):
            cause = Identity(stored).difference(Identity(data.config), KEYS)
            RUN.refuse(self.path, f"{difference}; {cause}" if cause else difference)
        return replace(data, config=stored)

    def _check(self, now: Identity) -> None:
        RUN.check(self.path, self.identity, now, KEYS, _FREE)

    def check_epsilon(self, config: Config, data: Dataset) -> None:
        """If the record could not check config.toml, a finished run's summary shows an edit that would change ε."""
        if self.record.get("keys_unchecked") and (stated := self.summary().get("privacy")):
            config = config.replace(self.identity.keys)
            old = stated["epsilon_per_round"]
            new = privacy_of(config, config.bind(data), stated.get("most_rounds", 1))["epsilon_per_round"]
            if not math.isclose(old or 0, new or 0, rel_tol=1e-6):
                raise InputError(
                    f"{self.path / CONFIG} was edited after training: its privacy keys give ε = {new} a round, "
                    f"but the run had {old}. Undo that."
                )


def _keys_in_file(path: Path) -> Layer:
    keys = as_layer(path / CONFIG)
    if missing := {"method", "preset", "rounds", "data.source"} - keys.keys():
        raise InputError(f"{path / CONFIG} has lost keys, such as {min(missing)}. Restore it.")
    return keys
