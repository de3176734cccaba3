"""Find the mistakes in a user's own code that would otherwise give a wrong number without a word."""

import difflib
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset
from fedjax_rec.engine import (
    NORM,
    History,
    Params,
    Simulator,
    compile_ahead,
    is_ours,
    jit_by_work,
    masked,
    only,
    shapes_of,
    state_to_come,
)
from fedjax_rec.engine.plans.given import USER_FEATURES, for_client, given_of
from fedjax_rec.engine.scores.scorer import reads_history
from fedjax_rec.errors import InputError
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.storage import names_in

PADDING = (
    "Its result depends on padding, and so on engine.classes. Leave out the rows where client.real is false: take "
    "client.mean(x) for jnp.mean(x), mask any sum, and draw for rows with client.row_keys(name)."
)
TILES = (
    "Its result in tiles is not its result in size classes. Pass every sum over rows through client.total, take "
    "gradients with client.train, client.gradient or client.grad, and use elementwise optimisers; or set tiled = False."
)
_TILE = 2  # positives, so that even short histories have several tiles
_ROUNDS = 2
_TOLERANCE = 0.01
_ROUNDING = 1e-4
_CLIENTS = 8
_CUTS = 8
_EVERYONE = {"participation": 1.0}
_BESIDE_THE_CLIENTS = {
    *("name", "source", "keys", "takes", "presets", "mechanism_presets", "rating_presets", "space", "check"),
    *("server_state", "server_update", "measure_server"),
}
_vetted: set[Any] = set()


def own_classes(config: Config) -> list[type]:
    owners = (owner for x in (config.method, *config.own_parts()) for owner in x.__mro__[:-1])
    return [owner for owner in owners if not is_ours(owner)]


def misspelt_hooks(config: Config) -> Iterator[str]:
    """Members that look like a hook which the class lacks, and that none of its own code uses."""
    used = {name for owner in own_classes(config) for member in vars(owner).values() for name in names_in(member)}
    for owner in own_classes(config):
        hooks = {name for base in owner.__mro__ if is_ours(base) for name in vars(base)}
        for name in vars(owner).keys() - hooks - used:
            close = difflib.get_close_matches(name, hooks - vars(owner).keys(), 1, 0.78)
            if close and not name.startswith("_"):
                yield f"Nothing uses {owner.__name__}.{name}. Did you mean {close[0]}?"


def _changes_the_clients(config: Config) -> bool:
    """Whether the user's code can see a client's rows. A method that has only other keys, or another server, cannot."""
    ours = {name for base in config.method.__mro__ if is_ours(base) for name in vars(base) if not name.startswith("__")}
    parts = [part for part in config.own_parts() if part is not config.parts.mechanism]
    written = {name for owner in config.method.__mro__[:-1] if not is_ours(owner) for name in vars(owner)}
    return bool(parts or written & {*ours, "__init__"} - _BESIDE_THE_CLIENTS)


def outcome(
    config: Config, data: Dataset, bounds: Sequence[int], finite: bool = False, measures: bool = False
) -> Params:
    """How every parameter has changed after two rounds, with the size classes that end at `bounds`.

    With `finite`, it raises `InputError` unless those changes, the loss and the scores are finite.
    With `measures`, it also gives the last round's metrics, the parts' state on the server, and some scores.
    """
    sim = Simulator.create(config.bind(data), data, bounds)
    start = jit_by_work(Simulator.init, 0)
    advance = jit_by_work(Simulator.round, 0)
    compile_ahead(start, sim, jax.random.key(0), sim.hyper)
    compile_ahead(advance, sim, state_to_come(sim), sim.hyper)
    states = [start(sim, jax.random.key(0), sim.hyper)]
    for _ in range(_ROUNDS):
        state, metrics = advance(sim, states[-1], sim.hyper)
        states.append(state)
    storage = sim.plan.storage
    sizes = sim.plan.clients_of(data).train.sizes

    def parameters(state: Any) -> Params:
        found = jax.device_get(state.shared) | sim.private(state)
        own_rows = np.arange(sizes.max())[None] < sizes[:, None]
        return {name: x[:, : sizes.max()][own_rows] if storage[name].history_only else x for name, x in found.items()}

    changes = jax.tree.map(lambda a, b: np.asarray(b, float) - a, parameters(states[0]), parameters(states[-1]))
    if finite:
        scores = jit_by_work(Simulator.scores, 0)(sim, states[-1], np.arange(min(data.users, _CLIENTS)))
        _check_finite(config["method"], changes | {"the loss": metrics["loss"], "the scores": scores})
    if measures:  # a quantile of the norms is a histogram's bin, which rounding can change
        changes |= {f"the history's {name}": x for name, x in metrics.items() if not name.startswith(f"{NORM}_q")}
        changes |= {f"the state {name!r}": x for name, x in states[-1].kept.items()}
        if reads_history(sim.plan):  # which it does in the round's schedule
            changes["the best scores"] = Evaluator(sim, EvaluationSet.everyone(data), 0).top(sim, states[-1], 1)[1]
    return changes


def _check_finite(method: str, found: Params) -> None:
    spoilt = [name for name, x in found.items() if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(x))]
    if spoilt:
        raise InputError(
            f"After two rounds of {method}, these are not finite: {', '.join(spoilt)}. "
            "Look for a 0 under a root or a division, or lower the learning rates."
        )


def differences(a: Params, b: Params, tolerance: float = _TOLERANCE) -> str:
    """The names of the parameters that differ by more than rounding."""

    def far(x: np.ndarray, y: np.ndarray) -> bool:
        x = np.nan_to_num(x, nan=1e30)
        y = np.nan_to_num(y, nan=1e30)
        return bool(np.linalg.norm(x - y) > tolerance * np.linalg.norm(x) + 1e-7 * np.sqrt(x.size))

    return ", ".join(name for name in a if any(map(far, jax.tree.leaves(a[name]), jax.tree.leaves(b[name]))))


def schedule_fault(config: Config, data: Dataset) -> str | None:
    """Whether the result depends on padding, or differs between tiles and size classes."""
    longest = int(data.train.sizes.max())
    whole = config.replace({"engine.tile": 0})
    plain = outcome(whole, data, [longest], measures=True)
    in_tiles = ""
    if config.bind(data).tiled:
        tiled = outcome(config.replace({"engine.tile": _TILE}), data, [longest], measures=True)
        if not (in_tiles := differences(plain, tiled)):  # tiles have other padding too
            return None
    if changed := differences(outcome(whole, data, [2 * longest + 1]), plain):
        return f"{checked(config)}: {PADDING} It shows in {changed}."
    return f"{checked(config)}: {TILES} It shows in {in_tiles}." if in_tiles else None


def checked(config: Config) -> str:
    """The method, and the user's own parts."""
    parts = ", ".join(part.__name__ for part in config.own_parts())
    return f"{config['method']} with {parts}" if parts else config["method"]


def looking_ahead(config: Config, data: Dataset) -> str | None:
    """Whether a next-item method's query at a step changes with later rows, or with their being padding."""
    plan = config.bind(data)
    if not plan.task.ordered:
        return None
    steps = plan.config["sequence.window"]
    cuts = np.unique(np.linspace(1, steps, min(steps, _CUTS)).astype(int))

    given = jax.tree.map(jnp.asarray, given_of(plan.reads, data))

    def queries(key: jax.Array | None, cut: jax.Array) -> jax.Array:
        params = _random_like(shapes_of(only(plan.storage.own, plan.storage), steps))
        real = jnp.arange(steps) < cut
        tables = {name: x for name, x in params.items() if plan.storage[name].declared.rows == "all"}
        for name, source in plan.storage.given.items():
            params[name] = for_client(source, given[source], jnp.int32(0), jnp.arange(steps) % data.items)
        tables |= {name: params[name] for name, source in plan.storage.given.items() if source != USER_FEATURES}
        return plan.method.encode(params, History(masked(real, tables), real), key)

    def in_and_out_of_training() -> list[jax.Array]:
        return [jax.vmap(partial(queries, key))(jnp.asarray(cuts)) for key in (None, jax.random.key(0))]

    for found in jax.device_get(jit_by_work(in_and_out_of_training, 0)()):
        if found.shape[1:2] != (steps,):
            return f"{config['method']}'s encode must give a query for each of {steps} steps, not {found.shape[1:]}."
        for cut, shorter in zip(cuts, found, strict=True):
            if differences({"query": shorter[:cut]}, {"query": found[-1, :cut]}, _ROUNDING):
                return (
                    f"{config['method']} looks ahead: the queries of its first {cut} steps change with the rows after "
                    "them. So it sees the item that it should predict, and depends on padding. Mask attention "
                    "causally, and take no mean, norm or reversal over all steps."
                )
    return None


def _random_like(shapes: Params) -> Params:
    """No weight is 0, as one might be at the start, where it would hide a path."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(0.3 * rng.standard_normal(x.shape), x.dtype), shapes)


def warn_of_mistakes(config: Config, data: Dataset) -> None:
    """Once for each class, on the few shortest histories of the run's own data."""
    if not (own := tuple(own_classes(config))) or own in _vetted:
        return
    _vetted.add(own)
    warnings: list[str | None] = [*misspelt_hooks(config)]
    by_size = np.argsort(data.train.sizes, kind="stable")
    few = data.of(np.sort(by_size[~data.forgotten[by_size]][:_CLIENTS]))
    checks = {"looks ahead": (looking_ahead, config), "depends on padding": (schedule_fault, config.replace(_EVERYONE))}
    if not _changes_the_clients(config):
        checks = {}
    for question, (check, keys) in checks.items():
        try:
            warnings.append(check(keys, few))
        except InputError:  # the run itself raises it again
            pass
        except Exception as error:  # the code may need the whole data
            warnings.append(
                f"Could not check whether {config['method']} {question}: on a few clients it raised "
                f"{type(error).__name__}. fr.check shows where."
            )
    for warning in filter(None, warnings):
        logging.getLogger("fedjax_rec").warning(warning)
