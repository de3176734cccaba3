"""`fr.load` and `fr.build`, and the steps from arguments to a simulator that every call shares."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import pandas as pd
import scipy

from fedjax_rec.config.config import Config
from fedjax_rec.config.objects import imported
from fedjax_rec.config.resolver import ConfigSource, Layer, as_layer, data_part, merged, resolve, resolve_data
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.data.sources.opening import DATAFRAME, MATRIX, SYNTHETIC, open_source
from fedjax_rec.engine.interface.method import Method
from fedjax_rec.engine.rounds.state import State
from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.runs.planning.memory import check_generator_memory, check_memory
from fedjax_rec.runs.planning.refusals import check_new_run
from fedjax_rec.runs.planning.vetting import warn_of_mistakes

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

MethodSource = str | type[Method] | None
DataSource: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | sparray | spmatrix | Dataset | None"


def load(source: DataSource = None, config: ConfigSource = None, **keys: Any) -> Dataset:
    """Read a data set, and split it into training, validation and test.

    Args:
        source: `synthetic`, a named data set, a path, a DataFrame, or a sparse `[users, items]` matrix.
        config: a mapping of `data.*` keys, or the path of a TOML file.
        **keys: keys that override `config`.

    Examples:
        >>> fr.load("synthetic", {"data.clients": 100, "data.items": 50})
    """
    layers = gather_layers(None, source, config, keys)
    return open_data(resolve_data(merged(layers)), source)


def build(method: MethodSource = None, data: DataSource = None, config: ConfigSource = None, **keys: Any) -> Simulator:
    """The simulator that `fr.run` would train, given the same arguments.

    Args:
        method: as in `fr.run`.
        data: as in `fr.run`.
        config: as in `fr.run`.
        **keys: keys that override `config`.

    Examples:
        >>> sim = fr.build("fedmf", data)
        >>> state, metrics = sim.round(sim.init(jax.random.key(0)), {"client.lr": 0.5})
    """
    resolved, dataset = prepare(gather_layers(method, data, config, keys), data)
    check_new_run(resolved, dataset.users)
    return make_simulator(resolved, dataset)


def evaluate(
    sim: Simulator, state: State, data: Dataset, part: str = "validation", k: int | Sequence[int] = 10
) -> dict[str, float]:
    """The ranking metrics of a state, as Python numbers.

    Args:
        sim: the simulator that made the state.
        state: what `sim.init` or `sim.round` gave.
        data: the data set that `sim` was built from.
        part: `validation` or `test`.
        k: the cut-off, or several.

    Examples:
        >>> fr.evaluate(sim, state, data, k=[5, 10])["ndcg@5"]
    """
    sim.check_data(data)
    return Evaluator(sim, EvaluationSet.of(data, part))(sim, state).means(k)


def gather_layers(method: MethodSource, data: DataSource, config: ConfigSource, keys: Mapping[str, Any]) -> list[Layer]:
    """The arguments of a public call as layers of keys, the lowest first."""
    stored, named = as_layer(config), as_layer(keys)
    if method is not None:
        named["method"] = method
    named = {key: imported(key, value) for key, value in named.items()}
    if isinstance(data, Dataset):
        stored.pop("data.source", None)
        return [dict(data.config), stored, named]
    if isinstance(data, pd.DataFrame):
        named["data.source"] = DATAFRAME
    elif isinstance(data, str | os.PathLike):
        named["data.source"] = os.fspath(data)
    elif data is not None:
        if not scipy.sparse.issparse(data):
            raise InputError(
                f"Data is a name, a path, a DataFrame, a sparse matrix or a fr.Dataset, not a {type(data).__name__}."
            )
        named["data.source"] = MATRIX
    return [stored, named]


def open_data(config: Mapping[str, Any], source: DataSource) -> Dataset:
    """The data that the keys describe. A loaded data set is read again only if they differ from its own."""
    if isinstance(source, Dataset) and (not source.config or resolve_data(dict(source.config)) == data_part(config)):
        return source
    if config["data.source"] == SYNTHETIC:
        check_generator_memory(config)
    return open_source(config, None if isinstance(source, str | os.PathLike | Dataset) else source)


def prepare(layers: Sequence[Layer], source: DataSource, saved: bool = False) -> tuple[Config, Dataset]:
    """Check the keys, load the data, and refuse what cannot fit in memory."""
    config = resolve(layers)
    if config["data.source"] == SYNTHETIC:
        check_memory(config, None, saved)
    data = open_data(config.values, source)
    if config["data.source"] != SYNTHETIC:
        check_memory(config, data, saved)
    return config.replace(data.config).sized(data), data


def make_simulator(
    config: Config, data: Dataset, bounds: Sequence[int] | None = None, runs: int = 1, **options: Any
) -> Simulator:
    """`options` are the last arguments of `Simulator.create`."""
    warn_of_mistakes(config, data)
    settings, kept = config.settings(data.users), config.kept_tables(data.users)
    return Simulator.create(
        config.method,
        data,
        settings,
        config.traced(),
        kept,
        config.probes,
        bounds,
        runs * config["rounds"],
        config.chances(data),
        **options,
    )
