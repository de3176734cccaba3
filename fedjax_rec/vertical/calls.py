"""`fr.vertical.train`, `erase` and `load_run`."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedjax_rec.config import ConfigSource
from fedjax_rec.data import DATAFRAME, SYNTHETIC
from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues
from fedjax_rec.storage import Folder, Output

from . import store
from .features import Samples, Slots
from .federation import Federation, check_erasable, report_curve, trained, without
from .keys import OF_FILES, Source, gather, resolve, without_party
from .tables import keys_of_source, open_table
from .trainer import Trainer


def train(data: Source = None, config: ConfigSource = None, *, out: Folder | None = None, **keys: Any) -> Federation:
    """Train one split network, with parties joining and leaving at the epochs in `joins` and `leaves`.

    Args:
        data: `synthetic`, `ml-100k` or its folder, a CSV file or a DataFrame.
        config: a mapping of a vertical run's keys, or the path of a TOML file.
        out: a new folder for the run.
        **keys: keys that override `config`.

    Examples:
        >>> fr.vertical.train("synthetic", {"data.rows": 2000}, epochs=3, joins={"insurer": 1}).auc
    """
    with Output.locked(out) as output:
        output.check_unused()
        federation = trained(prepare(gather(data, config, keys), data))
        if output.mine:
            store.save(federation, output.mine)
    return federation


def erase(
    run: Federation | Folder, party: str, strategy: str = "rollback", optimizer: str | None = None, data: Source = None
) -> Federation:
    """The federation without a party.

    Args:
        run: a federation, or its folder. The new model is saved there, and then all that the party influenced is
            removed.
        party: the party's name.
        strategy: `scratch`, `rollback` or `warm`. Only `warm` is approximate.
        optimizer: `sgd`, `adam` or `hybrid`; by default the run's own.
        data: the other parties' data, if it has moved or was a DataFrame.

    Examples:
        >>> federation = fr.vertical.train("synthetic", {"data.rows": 2000}, epochs=3)
        >>> fr.vertical.erase(federation, "insurer").exact
    """
    if isinstance(run, Federation):
        check_erasable(party, run.trainer.samples.parties, run.trainer.samples.holder, run.erased)
        return without(run, party, strategy, optimizer)
    store.read_record(path := Path(run))
    with Output.locked(path):
        record = store.read_record(path)
        if party in record["erased"]:
            store.tidy(_load(path, data, None), path)  # the command that erased it may have been killed before this
        check_erasable(party, record["fingerprints"], record["label_holder"], record["erased"])
        after = without(_load(path, data, party), party, strategy, optimizer)
        if after.status != "ok":
            raise InputError(f"The retraining diverged, so {path} is as it was. Choose another optimiser.")
        store.save(after, path)
    report_curve(after, f"without {party}, {strategy}", after.trainer.config["seed"])
    return after


def load_run(path: Folder, data: Source = None) -> Federation:
    """The federation in a folder. The folder holds no data, so that is read again.

    Args:
        path: the run's `out`.
        data: the data, if it has moved or was a DataFrame.

    Examples:
        >>> federation = fr.vertical.train("synthetic", {"data.rows": 2000}, epochs=3, out="vertical")
        >>> fr.vertical.load_run("vertical").parties
    """
    return _load(Path(path), data, None)


def prepare(given: KeyValues, data: Source) -> Trainer:
    config, samples = _open(given, data)
    return Trainer(config, samples, Slots.of(samples.parties))


def _open(given: KeyValues, data: Source, unread: Collection[str] = ()) -> tuple[dict[str, Any], Samples]:
    source = os.path.expanduser(str(given.get("data.source", SYNTHETIC)))
    if source not in (SYNTHETIC, DATAFRAME, "ml-100k"):
        source = os.path.abspath(source)
    config = resolve({**given, "data.source": source}, keys_of_source(source))
    table = open_table(config, data if isinstance(data, pd.DataFrame) else None)
    table = replace(table, parties={name: own for name, own in table.parties.items() if name not in unread})
    return config, Samples.of(table, config["data.seed"])


def _load(path: Path, data: Source, leaving: str | None) -> Federation:
    """The columns of erased parties, and of one that is `leaving`, are not read: they may be gone already."""
    record = store.read_record(path)
    stored = record["config"] | gather(data, None, {})
    if stored["data.source"] == DATAFRAME:
        stored = {key: value for key, value in stored.items() if key not in OF_FILES}
    unread = record["erased"]
    if leaving is not None:
        stored = without_party(stored, leaving)
        unread = [*unread, leaving]
    config, samples = _open(stored, data, unread)
    return store.load(path, record | {"config": config}, samples)
