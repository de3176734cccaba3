"""What a training loop compiles: the first state, and rounds that update a state in place."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_rec.config import Config
from fedjax_rec.engine import (
    Hyper,
    Params,
    Simulator,
    State,
    budgets,
    compile_ahead,
    jit_by_work,
    return_freed_memory,
    state_to_come,
)
from fedjax_rec.engine.arrays import for_each, not_finite, take
from fedjax_rec.engine.machine.hardware import in_background, round_options

_MOST_ROUNDS_A_CALL = 32
_COST_OF_A_DRAW = 8  # in scores


class Seen(NamedTuple):
    """What some rounds showed. Every array has a first axis over them."""

    metrics: Any  # on the devices, those of one type are one `[rounds, names]` array, under the tuple of their names
    spoilt: Any  # whether the round made a number on the server NaN or infinite
    by_user: Params  # `[rounds, users]`, the probes' values for the users who are watched


class Advance(Protocol):
    def __call__(self, state: State, count: int, hyper: Hyper = ...) -> tuple[State, Seen]: ...


def rounds_a_call(sim: Simulator, configs: Sequence[Config]) -> int:
    """Small rounds share a call, or its dispatch would cost more than they do. Every host gets the same number."""
    rows = sim.rows * sum(config["participation"] for config in configs) * configs[0]["client.epochs"]
    return int(np.clip(budgets().rows_a_call / rows, 1, _MOST_ROUNDS_A_CALL))


def first_state(sim: Simulator, rng: Array, hyper: Hyper, shared: Params | None = None) -> State:
    return _init_of(sim)(sim, rng, hyper, shared)


def compile_first_state(sim: Simulator, rng: Array) -> None:
    compile_ahead(_init_of(sim), sim, rng, sim.hyper, None)


def _init_of(sim: Simulator) -> jax.stages.Wrapped:
    numbers = sum(x.size for x in jax.tree.leaves(state_to_come(sim)))
    return jit_by_work(Simulator.init, _COST_OF_A_DRAW * numbers)


def compile_rounds(
    sim: Simulator,
    hyper: Hyper,
    state: State | None,
    looped: bool,
    together: bool,
    meanwhile: Callable[[], State],
    watched: np.ndarray | None = None,
) -> tuple[Advance, State]:
    """A function that takes a state some rounds on, and what `meanwhile` gave. Unless `looped`, it takes one.

    The compiler does not need Python, so the rest of a run's start goes in `meanwhile`.
    """
    lowered = advance_rounds.lower(sim, state or state_to_come(sim), hyper, 1 if looped else None, together, watched)
    compiling = in_background(partial(lowered.compile, round_options(len(sim.mesh.local_devices))))
    state = meanwhile()
    program = compiling.result()
    return_freed_memory()

    def advance(state: State, count: int, hyper: Hyper = hyper) -> tuple[State, Seen]:
        return program(sim, state, hyper, count if looped else None, watched)

    return advance, state


def stretches(
    advance: Advance, state: State, done: int, rounds: float, at_once: int = 1, pauses: Sequence[int] = ()
) -> Iterator[tuple[State, Seen, int, float]]:
    """The loop over rounds. After each call: the state, what was seen, the rounds taken and the seconds of each.

    It stops at every multiple of each of `pauses`. The next call overwrites the state, so copy one to keep it.
    """
    while done < rounds:
        count = int(min(at_once, rounds - done, *(pause - done % pause for pause in pauses)))
        start = time.perf_counter()
        state, seen = jax.block_until_ready(advance(state, count))
        seconds = (time.perf_counter() - start) / count
        done = done + count
        yield state, on_host(seen), count, seconds


def on_host(seen: Seen) -> Seen:
    """With the metrics by name."""
    seen = jax.device_get(seen)
    metrics = {name: x[..., i] for names, x in seen.metrics.items() for i, name in enumerate(names)}
    return seen._replace(metrics=metrics)


@partial(jax.jit, static_argnames="together", donate_argnames="state")
def advance_rounds(
    sim: Simulator, state: State, hyper: Hyper, count: Array | None, together: bool, watched: Array | None = None
) -> tuple[State, Seen]:
    """`count` rounds in place, and what they showed. Unlike a scan's length, `count` compiles nothing new.

    Without `count` it is one round, which compiles sooner for having no loop around it.
    """

    def one(state: State, hyper: Hyper) -> tuple[State, Seen]:
        spoilt_before = not_finite(state.shared)
        state, metrics, by_user = sim.observe(state, hyper)
        kinds = {tuple(name for name in metrics if metrics[name].dtype == x.dtype) for x in metrics.values()}
        seen = Seen(
            metrics={names: jnp.stack([metrics[name] for name in names]) for names in sorted(kinds)},
            spoilt=not_finite(state.shared) > spoilt_before,
            by_user={} if watched is None else take(by_user, watched),
        )
        return state, for_each(1, seen)

    def many(state: State, hyper: Hyper) -> tuple[State, Seen]:
        def step(i: Array, carry: tuple[State, Seen]) -> tuple[State, Seen]:
            state, row = one(carry[0], hyper)
            return state, jax.tree.map(lambda x, new: jax.lax.dynamic_update_slice_in_dim(x, new, i, 0), carry[1], row)

        shapes = jax.eval_shape(one, state, hyper)[1]
        table = jax.tree.map(lambda x: jnp.zeros((_MOST_ROUNDS_A_CALL, *x.shape[1:]), x.dtype), shapes)
        return jax.lax.fori_loop(0, count, step, (state, table))

    rounds = one if count is None else many
    return (jax.vmap(rounds) if together else rounds)(state, hyper)
