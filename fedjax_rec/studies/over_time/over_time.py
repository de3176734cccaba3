"""`fr.over_time`."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_rec.config import KEYS, Config, ConfigSource, data_part, merged, resolve
from fedjax_rec.data import Dataset, hash_ids, mix
from fedjax_rec.data.sources.opening import read_log
from fedjax_rec.data.split import Log, before_the_end
from fedjax_rec.engine import only, overrides, without
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.key import Key, Layer
from fedjax_rec.reports import to_csv
from fedjax_rec.runs.planning import DataSource, MethodSource, gather_layers, loaded, make_simulator
from fedjax_rec.runs.planning.refitting import Context, EvaluatorInContext
from fedjax_rec.runs.results.files import read_history, read_summary
from fedjax_rec.runs.results.result import Result, with_nan, with_null
from fedjax_rec.runs.run import run_in
from fedjax_rec.runs.starting import Earlier, start_from
from fedjax_rec.runs.training.listeners import Listener, Row, listening, renaming
from fedjax_rec.runs.training.programs import first_state
from fedjax_rec.runs.training.tracking import Evaluators
from fedjax_rec.storage import OVER_TIME, Folder, Identity, Output

from .blocks import Block, blocks_of
from .table import AFRESH, GOING_ON, NEVER, WAYS, OverTime

_SHARE_OF_ROUNDS = 0.25
_OWN_KEYS = ("data.validation_from", "data.test_from", "data.validation_share", "data.test_share", "init")


def over_time(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    blocks: int | Sequence[Any] = 5,
    more_rounds: int | None = None,
    out: Folder | None = None,
    resume: bool = False,
    callback: Listener | None = None,
    progress: bool | None = None,
    **keys: Any,
) -> OverTime:
    """Test each block of a log's time after training on what came before: afresh, going on, and never again.

    Args:
        method: as in `fr.run`.
        data: as in `fr.run`. It needs times.
        config: as in `fr.run`.
        blocks: how many, which share the later half of the interactions equally; or the moment at which each begins.
        more_rounds: those of going on from the last block's model; by default a quarter of `rounds`.
        out: a new folder. It gets over-time.csv, over-time.png, and a run's folder for each block and way.
        resume: go on with what is in `out`.
        callback: as in `fr.sweep`.
        progress: as in `fr.run`.
        **keys: keys that override `config`.

    Returns:
        A DataFrame with a row for each block and way, and with `plot_blocks()`.

    Examples:
        >>> fr.over_time("fedmf", "ratings.csv", blocks=2, rounds=4)  # doctest: +SKIP
    """
    layers = _on_a_time_split(gather_layers(method, data, config, keys), data)
    base = resolve(layers)
    if overrides(base.method, "fit"):
        raise InputError(f"{base['method']} is fitted anew to any data, so it has no model to go on from.")
    source = None if isinstance(data, str | Path | Dataset) else data
    log = before_the_end(read_log(data_part(base.values), source), base.values)
    cut = blocks_of(log, blocks)
    more_rounds = None if more_rounds is None else Key(1, least=1).check("more_rounds", more_rounds)

    with Output.locked(out, resume) as output, listening(callback):
        record = {"identity": asdict(replace(base.identity(), data=_digest(log)))}
        record |= {"blocks": [block.keys for block in cut], "more_rounds": more_rounds}  # type: ignore[dict-item]
        rows = _rows_so_far(output, resume, record)
        ways = _Ways(layers, source, more_rounds, output, progress)
        for number, block in enumerate(cut, 1):
            for way in WAYS:
                if not any((row["block"], row["way"]) == (number, way) for row in rows):
                    rows.append({"block": number, "way": way} | block.facts | ways.row(number, block, way))
                    OVER_TIME.write(output, record | {"rows": [with_null(row) for row in rows]})
        table = OverTime(rows)
        table.metric = base.selection
        output.write("over-time.csv", to_csv(table))
        output.plot("over-time.png", table.plot_blocks)
    return table


def _on_a_time_split(layers: list[Layer], data: DataSource) -> list[Layer]:
    if isinstance(data, Dataset):  # it is read again, since a split keeps no times
        layers[0] = without([*_OWN_KEYS, "data.split", "data.minimums_count"], layers[0])
    given = merged(layers)
    if own := [key for key in _OWN_KEYS if key in given and given[key] != KEYS[key].default]:
        raise InputError(f"{own[0]} does not apply over time, where each block has its own. See blocks.")
    if given.get("protocol", "strict") != "strict":
        raise InputError("protocol=published would leak each block into the training before it.")
    return [*layers, {"data.split": "time"}]


def _digest(log: Log) -> str:
    """Of the rows, in any order."""
    ids = (hash_ids(np.asarray(x.categories, object))[x.codes] for x in (log.users, log.items))
    numbers = (np.asarray(x, float).view(np.uint64) for x in (log.times, log.ratings) if x is not None)
    return hashlib.sha256(np.sort(mix(*ids, *numbers)).astype("<u8").tobytes()).hexdigest()[:16]


def _rows_so_far(output: Output, resume: bool, record: dict[str, Any]) -> list[Row]:
    if not (path := OVER_TIME.resumed(output, resume)):
        OVER_TIME.write(output, record | {"rows": []})
        return []

    def checked(stored: dict[str, Any]) -> list[Row]:
        OVER_TIME.check(path, Identity(**stored["identity"]), Identity(**record["identity"]), KEYS, ["data.source"])
        for name in ("blocks", "more_rounds"):
            if stored[name] != record[name]:
                OVER_TIME.refuse(path, f"it has other {name}")
        return [with_nan(row) for row in stored["rows"]]

    return OVER_TIME.read(path, checked)


class _Ways:
    """Trains and tests a block in each way. In the first block they are all one run."""

    def __init__(
        self, layers: list[Layer], source: DataSource, more_rounds: int | None, output: Output, progress: bool | None
    ) -> None:
        self._layers = layers
        self._source = source
        self._more_rounds = more_rounds
        self._output = output
        self._progress = progress
        self._results: dict[tuple[int, str], Result] = {}  # those that a later block needs, unless a folder has them
        self._block: tuple[int, Config, Dataset] | None = None

    def row(self, number: int, block: Block, way: str) -> Row:
        if not self._block or self._block[0] != number:
            try:
                self._block = number, *loaded(resolve([*self._layers, block.keys]), self._source)
            except InputError as error:
                raise InputError(f"In block {number}, from {block.facts['from']}: {error}") from None
        _, config, data = self._block
        if number == 1 and way != AFRESH:
            return self._row_of(1, AFRESH)
        if way == NEVER:
            scores = _frozen_scores(config, data, self._model(1, AFRESH), self._summary(1, AFRESH)["chosen"])
            return self._row_of(number, AFRESH) | scores | {"rounds": 0, "seconds": 0.0}
        layers = [*self._layers, block.keys, dict(data.config)]
        if way == GOING_ON:
            rounds = self._more_rounds or max(round(_SHARE_OF_ROUNDS * config["rounds"]), 1)
            layers.append({"init": self._model(number - 1, way), "rounds": rounds} | _shortened(config, rounds))
        with Output.locked(self._folder(number, way)) as output, renaming(f"block {number}, {way}"):
            result = run_in(output, layers, data, output.path is not None, self._progress)
        if not self._output.path:
            self._results = {key: x for key, x in self._results.items() if key[0] == 1 or key[1] != way}
            self._results[number, way] = result
        return self._row_of(number, way)

    def _folder(self, number: int, way: str) -> Path | None:
        return self._output.path and self._output.path / f"block-{number}-{way.replace(' ', '-')}"

    def _model(self, number: int, way: str) -> Result | Path:
        way = AFRESH if number == 1 else way
        return self._folder(number, way) or self._results[number, way]

    def _summary(self, number: int, way: str) -> dict[str, Any]:
        model = self._model(number, way)
        return model.summary() if isinstance(model, Result) else read_summary(model)

    def _row_of(self, number: int, way: str) -> Row:
        model = self._model(number, way)
        summary = self._summary(number, way)
        history = model.history if isinstance(model, Result) else read_history(model)
        floors = {f"{name}_{metric}": x for name, own in summary["baselines"].items() for metric, x in own.items()}
        row = {"status": summary["status"], "users": summary["evaluated_users"]} | summary["test"] | floors
        return with_nan(row | {"rounds": len(history), "seconds": float(history["seconds"].iloc[-1])})


def _shortened(config: Config, rounds: int) -> Layer:
    """The keys that follow the length of a run."""
    every = {"eval.every": max(round(config["eval.every"] * rounds / config["rounds"]), 1)}
    return every | ({"server.anneal": float(rounds)} if config.values.get("server.anneal") else {})


def _frozen_scores(config: Config, data: Dataset, model: Result | Path, chosen: Layer) -> Row:
    """The test under an earlier model's server. Each client learns its own parameters from its history, as of now."""
    config = config.replace(only(config.values, chosen))
    start = start_from(Earlier.of(model), config, data)
    sim = make_simulator(config, data)
    assert start.parameters
    state = start.parameters(sim, partial(first_state, sim, config.rng(), sim.hyper))
    context = Context(sim.plan, data, training_alone=config["eval.context"] == "train")
    test = EvaluatorInContext(context, EvaluationSet.of(data, "test", config["eval.users"], config["eval.items"]))
    scores = Evaluators(sim, data, [config]).scores(test, config, sim, state).metrics
    return {"status": "ok"} | scores if scores else {"status": "diverged", config.selection: np.nan}
