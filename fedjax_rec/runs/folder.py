"""A run's folder, new or resumed. Either gives a run its keys, its data and its simulator in the same three steps."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from fedjax_rec.config import CONFIG, Config, data_part, merged, resolve
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Simulator
from fedjax_rec.errors import InputError
from fedjax_rec.key import Layer
from fedjax_rec.storage import RUN, Output, save_dataset
from fedjax_rec.storage.migrations import same_value
from fedjax_rec.storage.store import environment

from .planning import DataSource, check_memory, check_new_run, loaded, make_simulator
from .replacing import settle
from .results.by_client import CLIENTS
from .results.files import DATA, RESULT_FILES, START
from .resume import Begun
from .starting.checks import start_from
from .starting.earlier import Earlier
from .training.journal import Journal, log


class RunFolder:
    """`outdated` are the files that the caller makes from the result, and which a longer run makes wrong."""

    journal: Journal  # once the run has been planned

    def __init__(self, output: Output, resume: bool, outdated: Sequence[str]) -> None:
        self._output = output
        self._outdated = outdated
        self._earlier: Earlier | None = None
        if output.mine and resume:
            settle(output)
        resumed = RUN.resumed(output, resume)
        self._begun = resumed and Begun.read(resumed)

    def resolve(self, layers: Sequence[Layer]) -> Config:
        source = merged(layers).get("init")
        stored = self._begun and self._begun.identity.keys.get("init")
        if source is not None and not (isinstance(source, str) and source == stored):
            self._earlier = Earlier.of(source)
        label = {"init": stored} if stored else {}
        if self._earlier and not same_value(stored, self._earlier.label, {}):  # the stored label seeds the run
            label = {"init": self._earlier.label}
        layers = [*({key: x for key, x in layer.items() if key != "init"} for layer in layers), label]
        return self._begun.continued(layers) if self._begun else resolve(layers)

    def load(self, config: Config, layers: Sequence[Layer], source: DataSource) -> tuple[Config, Dataset]:
        if self._begun:
            data = self._begun.same_data(config, data_part(merged(layers)), source)
            self._begun.check_epsilon(config, data)
            check_memory(config, data, saved=True)
        else:
            config, data = loaded(config, source, saved=self._output.path is not None, new=False)
        if self._earlier:
            config = replace(config, start=start_from(self._earlier, config, data))
        if not self._begun:
            check_new_run(config, data)
        return config, data

    def plan(self, config: Config, data: Dataset) -> Simulator:
        """The simulator. The folder is then ready for training."""
        begun = self._begun
        output = self._output
        ended = begun.ended if begun else None
        journal = self.journal = Journal(output, config["checkpoint.every"], config["checkpoint.keep"], ended)
        if journal.saved > config["rounds"]:
            raise InputError(
                f"The run in {output.path} has done {journal.saved} rounds, so it cannot end at {config['rounds']}."
            )
        if config.start and not (config.start.parameters or journal.saved):
            raise InputError(
                f"The run in {output.path} has no checkpoint yet. Pass its start again, as init= or --init."
            )
        sim = make_simulator(config, data)
        output.check_hosts_agree(journal.saved)
        if begun:
            if journal.saved < config["rounds"] or config["rounds"] != begun.identity.keys["rounds"]:
                output.remove(*RESULT_FILES, CLIENTS, *self._outdated)
            journal.patience_from = begun.patience_from(config, journal.saved, journal.was_stopped)
            log.warning(
                "Resuming %s %s.", begun.path, f"after round {journal.saved}" if journal.saved else "from the start"
            )
        if output.mine:
            self._write_start(config, data, sim)
        return sim

    def _write_start(self, config: Config, data: Dataset, sim: Simulator) -> None:
        """The record comes first, and lists every environment that was used."""
        begun = self._begun
        used = begun.record["environments"] if begun else []
        now = environment(sim.mesh.size)
        record = {
            "data": data.summary(),
            "identity": asdict(config.identity(config.data_identity(data))),
            "environments": used if now in used else [*used, now],
            "ended": self.journal.ended,
            "patience_from": self.journal.patience_from,
        }
        if config.start:
            record["start"] = {"note": config.start.note, "privacy": config.start.privacy}
        RUN.write(self._output, record)
        if config.start:
            self._output.write(START, partial(save_dataset, config.start.trained_on))
        self._output.write(DATA, partial(save_dataset, data))
        # An unchanged config.toml stays, with the user's comments.
        if not (begun and begun.file_keys == config.values and self._output.has(CONFIG)):
            self._output.write(CONFIG, config.to_toml())
