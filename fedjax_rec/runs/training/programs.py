"""What a training loop compiles: the first state, and rounds that update a state in place."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_rec.config import Config
from fedjax_rec.engine import (
    STATE_SPEC,
    Hyper,
    Simulator,
    State,
    budgets,
    compiler_options,
    jit_by_work,
    return_freed_memory,
)

_MOST_ROUNDS_A_CALL = 32
_COST_OF_A_DRAW = 8  # in scores
Packed = dict[tuple[str, ...], Array]  # the names of the metrics of one type, and their `[rounds, names]` values
Advance = Callable[[State, int], tuple[State, Packed]]


def rounds_a_call(sim: Simulator, configs: Sequence[Config]) -> int:
    """Small rounds share a call, or its dispatch would cost more than they do. Every host gets the same number."""
    rows = sim.rows * sum(config["participation"] for config in configs) * configs[0]["client.epochs"]
    return int(np.clip(budgets().rows_a_call / rows, 1, _MOST_ROUNDS_A_CALL))


def first_state(sim: Simulator, rng: Array, hyper: Hyper) -> State:
    numbers = sum(x.size for x in jax.tree.leaves(_state_to_come(sim)))
    return jit_by_work(Simulator.init, _COST_OF_A_DRAW * numbers)(sim, rng, hyper)


def compile_rounds(
    sim: Simulator, hyper: Hyper, state: State | None, looped: bool, together: bool, meanwhile: Callable[[], State]
) -> tuple[Advance, State]:
    """A function that takes a state some rounds on, and what `meanwhile` gave. Unless `looped`, it takes one.

    The compiler leaves a core idle for much of its time, so the rest of a run's start goes in `meanwhile`.
    """
    lowered = advance_rounds.lower(sim, state or _state_to_come(sim), hyper, 1 if looped else None, together)
    with ThreadPoolExecutor(1) as pool:
        # `jax.log_compiles` holds in one thread alone.
        compile = jax.log_compiles(jax.config.values["jax_log_compiles"])(lowered.compile)
        compiling = pool.submit(compile, compiler_options())
        state = meanwhile()
        program = compiling.result()
    return_freed_memory()
    return lambda state, count: program(sim, state, hyper, count if looped else None), state


def stretches(
    advance: Advance, state: State, done: int, rounds: float, at_once: int = 1, pauses: Sequence[int] = ()
) -> Iterator[tuple[State, dict[str, np.ndarray], int, float]]:
    """The loop over rounds. After each call: the state, the metrics by round, the rounds taken and the seconds of each.

    It stops at every multiple of each of `pauses`. The next call overwrites the state, so copy one to keep it.
    """
    while done < rounds:
        count = int(min(at_once, rounds - done, *(pause - done % pause for pause in pauses)))
        start = time.perf_counter()
        state, packed = jax.block_until_ready(advance(state, count))
        seconds = (time.perf_counter() - start) / count
        done = done + count
        yield state, _unpacked(packed), count, seconds


def _unpacked(packed: Packed) -> dict[str, np.ndarray]:
    return {name: x[..., i] for names, x in jax.device_get(packed).items() for i, name in enumerate(names)}


def _state_to_come(sim: Simulator) -> State:
    def placed(spec: jax.P, part: Any) -> Any:
        sharding = jax.NamedSharding(sim.mesh, spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), part)

    rng = jax.eval_shape(jax.random.key, 0)
    return jax.tree.map(placed, STATE_SPEC, jax.eval_shape(Simulator.init, sim, rng, sim.hyper))


@partial(jax.jit, static_argnames="together", donate_argnames="state")
def advance_rounds(
    sim: Simulator, state: State, hyper: Hyper, count: Array | None, together: bool
) -> tuple[State, Packed]:
    """`count` rounds in place, and their metrics. Unlike a scan's length, `count` compiles nothing new.

    Without `count` it is one round, which compiles sooner for having no loop around it.
    """

    def one(state: State, hyper: Hyper) -> tuple[State, Packed]:
        state, metrics = sim.round(state, hyper)
        kinds = {tuple(name for name in metrics if metrics[name].dtype == x.dtype) for x in metrics.values()}
        return state, {names: jnp.stack([metrics[name] for name in names])[None] for names in sorted(kinds)}

    def many(state: State, hyper: Hyper) -> tuple[State, Packed]:
        def step(i: Array, carry: tuple[State, Packed]) -> tuple[State, Packed]:
            state, row = one(carry[0], hyper)
            return state, {n: jax.lax.dynamic_update_slice_in_dim(x, row[n], i, 0) for n, x in carry[1].items()}

        shapes = jax.eval_shape(one, state, hyper)[1]
        table = {names: jnp.zeros((_MOST_ROUNDS_A_CALL, len(names)), x.dtype) for names, x in shapes.items()}
        return jax.lax.fori_loop(0, count, step, (state, table))

    rounds = one if count is None else many
    return (jax.vmap(rounds) if together else rounds)(state, hyper)
