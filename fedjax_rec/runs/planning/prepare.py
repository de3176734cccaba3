"""`fr.load` and `fr.build`, and the steps from arguments to a simulator that every call shares."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import pandas as pd
import scipy

from fedjax_rec.config import Config, ConfigSource, as_layer, data_part, imported, merged, resolve, resolve_data
from fedjax_rec.data import (
    DATAFRAME,
    MATRIX,
    OF_FEATURES,
    SYNTHETIC,
    Dataset,
    follows_from_keys,
    open_source,
    with_dealt_silos,
    with_features,
)
from fedjax_rec.data.sources.opening import sampled
from fedjax_rec.engine import Method, Simulator, State, class_bounds
from fedjax_rec.engine.arrays.blocks import only, without
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.key import KeyValues, Layer

from .memory import check_generator_memory, check_memory
from .refitting import evaluator_of_test
from .refusals import check_new_run
from .vetting import warn_of_mistakes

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
    warn_of_mistakes(resolved, dataset)
    return make_simulator(resolved, dataset)


def evaluate(
    sim: Simulator, state: State, data: Dataset, part: str = "validation", k: int | Sequence[int] = 10
) -> dict[str, float]:
    """The metrics of a state, as Python numbers.

    Args:
        sim: the simulator that made the state.
        state: what `sim.init` or `sim.round` gave.
        data: the data set that `sim` was built from.
        part: `validation`, or `test`, which follows `eval.context`.
        k: the cut-off, or several.

    Examples:
        >>> fr.evaluate(sim, state, data, k=[5, 10])["ndcg@5"]
    """
    sim.check_data(data)
    make = evaluator_of_test if part == "test" else Evaluator
    return make(sim, EvaluationSet.of(data, part, ranked=sim.plan.config["eval.items"]))(sim, state).means(k)


def gather_layers(method: MethodSource, data: DataSource, config: ConfigSource, keys: KeyValues) -> list[Layer]:
    """The arguments of a public call as layers of keys, the lowest first."""
    stored = as_layer(config)
    named = as_layer(keys)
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


def open_data(config: KeyValues, source: DataSource) -> Dataset:
    """The data that the keys describe. A loaded data set is read again only if they differ from its own."""
    if isinstance(source, Dataset):
        own = resolve_data(dict(source.config))
        asked = data_part(config)
        if own == asked or not (source.config or asked.keys() & {*OF_FEATURES, "data.silos"}):
            return source
        if "data.clients" not in own and own | only(["data.clients"], asked) == asked:
            return sampled(source, asked["data.clients"])
        dealing = "data.silos", "data.silo_alpha"
        if without(dealing, own) == without(dealing, asked) and "data.silo_column" not in own:
            return with_dealt_silos(source, asked)
        of_features = {*OF_FEATURES, *([] if "data.encoding" in own else ["data.encoding"])}
        if without(of_features, own) == without(of_features, asked):
            return with_features(source, asked)
    if config["data.source"] == SYNTHETIC:
        check_generator_memory(config)
    return open_source(config, None if isinstance(source, str | os.PathLike | Dataset) else source)


def prepare(layers: Sequence[Layer], source: DataSource) -> tuple[Config, Dataset]:
    """The checked keys of a new run, and its data."""
    return loaded(resolve(layers), source)


def loaded(config: Config, source: DataSource, saved: bool = False, new: bool = True) -> tuple[Config, Dataset]:
    """The data, and the configuration that suits it. What cannot run, or cannot fit in memory, is refused."""
    generated = follows_from_keys(config.values)
    if generated:
        check_memory(config, None, saved)
    data = open_data(config.values, source)
    config = config.replace(data.config).sized(data)
    if new:
        check_new_run(config, data)
    if not generated:
        check_memory(config, data, saved)
    return config, data


def make_simulator(config: Config, data: Dataset, runs: int = 1) -> Simulator:
    """With size classes that repay their compilation over so many `runs`."""
    plan = config.bind(data)
    bounds = class_bounds(data.train.sizes, plan, rounds=runs * config["rounds"])
    return Simulator.create(plan, data, bounds, config.probes, config.chances(data))
