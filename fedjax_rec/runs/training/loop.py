"""The loop over rounds: train, validate, and keep the best round."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Hyper, Simulator, State
from fedjax_rec.engine.rounds.local_copies import without_probes

from ..results.by_client import watched_users
from .divergence import diagnose, largest, state_before
from .interrupts import deferred
from .journal import Journal
from .programs import Advance, compile_rounds, first_state, rounds_a_call, stretches
from .tracking import Callback, Evaluators, Tracker

OnRounds = Callable[[int, dict[str, float]], None]  # the rounds just done, and their last row of the history


def train(
    sim: Simulator,
    configs: Sequence[Config],
    evaluators: Evaluators,
    on_rounds: OnRounds,
    vmapped: int = 1,
    watch: Callable[[State], None] | None = None,
    journal: Journal | None = None,
    callback: Callback | None = None,
    batched: bool = False,
    alone: bool = False,
) -> list[Tracker]:
    """Train runs that differ only in traced numbers and the seed, in a vmap of size `vmapped`, at least their number.

    `watch` sees the state after every round. A `journal` saves a single run, and may have a checkpoint to start from.
    A `batched` callback gets its rows only when a call of several rounds ends, as each validation does.
    A run that is `alone` keeps its probes' values for each client, and finds its cause if it diverges.
    No test score is computed until a run's `result` is asked for.
    """
    runs = [Tracker(sim, config, evaluators) for config in configs]
    together = vmapped > 1
    start = time.perf_counter()
    hyper = runs[0].sim.hyper
    state = None
    if together:
        filled = runs + runs[-1:] * (vmapped - len(runs))
        hyper = jax.tree.map(lambda *xs: jnp.stack(xs), *(run.sim.hyper for run in filled))
        state = _init_together(sim, jnp.stack([run.rng for run in filled]), hyper)
    elif journal and (restored := journal.restore(sim)):
        runs[0].resume(restored[1], journal.patience_from)
        state = restored[0]
        restored = None

    def scored(state: State, i: int) -> State:
        # What the probes hold can be most of the state, and neither scoring nor the result needs it.
        state = without_probes(state, sim.plan)
        return _one_of(state, i) if together else state

    def get_ready() -> State:
        first = state or start_of(sim, configs[0], hyper)
        if evaluators.validate:
            evaluators.validate.compile(runs[0].sim, scored(first, 0))
        return first

    at_once = 1 if watch or (callback and not batched) else rounds_a_call(sim, configs)
    watched = watched_users(evaluators.data, configs[0]["observe.users"]) if alone and sim.probes else None
    advance, state = compile_rounds(sim, hyper, state, at_once > 1, together, get_ready, watched)
    compile_s = time.perf_counter() - start

    rounds = configs[0]["rounds"]
    every = configs[0]["eval.every"]
    pauses = (every, journal.every or every) if journal else (every,)
    done = runs[0].progress.rounds
    on_rounds(done, {})
    with deferred(journal is not None) as signals:
        to_come = () if runs[0].progress.over else stretches(advance, state, done, rounds, at_once, pauses)
        for state, seen, count, seconds in to_come:
            done += count
            if watch:
                watch(state)
            for i, run in enumerate(runs):
                run.record(jax.tree.map(itemgetter(i), seen) if together else seen, count, seconds / vmapped, watched)
                if done % every == 0:
                    run.validate(scored(state, i), will_be_donated=done < rounds and not together)
            for row in runs[0].progress.rows[done - count :] if callback else ():
                runs[0].progress.stopped |= callback is not None and _is_true(callback(dict(row)))
            on_rounds(count * len(runs), runs[0].progress.rows[-1])
            if journal:
                journal.note(sim, state, runs[0].progress, done == rounds or runs[0].progress.over, signals)
            if all(run.progress.over for run in runs):
                break
    on_rounds((rounds - done) * len(runs), {})
    # No checkpoint holds this validation, because a longer run would not have made it.
    for i, run in enumerate(runs):
        unjudged = done % every or (configs[i].gives_last_round and run.progress.best_round != done)
        if unjudged and len(run.progress.rows) == done and not run.progress.diverged:
            run.consider(scored(state, i), done, will_be_donated=False)
    if journal and runs[0].progress.diverged and (earlier := journal.earlier_result(sim)):
        runs[0].consider(*earlier, will_be_donated=False)
    for i, run in enumerate(runs):
        run.end(scored(state, i), compile_s)
    if alone and runs[0].progress.diverged:
        del state
        _explain(runs[0], replace(sim, hyper=hyper), configs[0], evaluators.data, advance, at_once)
    return runs


def start_of(sim: Simulator, config: Config, hyper: Hyper) -> State:
    """The state before a run's first round."""
    start = config.start
    if start is None or start.parameters is None:
        return first_state(sim, config.rng(), hyper)
    return start.parameters.placed(sim, partial(first_state, sim, config.rng(), hyper))


def _explain(run: Tracker, sim: Simulator, config: Config, data: Dataset, advance: Advance, at_once: int) -> None:
    progress = run.progress
    round = len(progress.rows)
    if config.start and config.start.parameters is None and (progress.best_round or round) >= round:
        return  # a resumed run that was not given its start again has nothing to go on from
    first = start_of(sim, config, sim.hyper)
    at_first = largest(first)
    before = state_before(round, advance, at_once, first, progress.best)
    run.divergence = diagnose(sim, data, advance, before, at_first)
    run.last_finite = without_probes(before, sim.plan)


def _is_true(answer: object) -> bool:
    """Python's, NumPy's or JAX's True. Another value, such as the count that `file.write` gives, stops nothing."""
    return isinstance(answer, bool | np.bool_ | np.ndarray | jax.Array) and np.asarray(answer).tolist() is True


_init_together = jax.jit(jax.vmap(Simulator.init, in_axes=(None, 0, 0)))
_one_of = jax.jit(lambda states, i: jax.tree.map(itemgetter(i), states))
