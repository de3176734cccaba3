"""The loop over stretches of rounds. After each it records and validates, and then does what the caller asks."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedjax_rec.engine import Hyper, Simulator, State, state_to_come
from fedjax_rec.engine.rounds.local_copies import without_probes

from ..planning.vetting import warn_of_mistakes
from .divergence import diagnose, largest, state_before
from .programs import Advance, compile_first_state, compile_rounds, first_state, rounds_a_call, stretches
from .tracking import Tracker

Callback = Callable[[dict[str, float]], Any]  # gets each round's row of the history. True stops the run


class After(NamedTuple):
    """Something to do after each stretch of rounds, with the runs, their state and the stretch's length."""

    do: Callable[[Sequence[Tracker], State, int], None]
    every: int = 0  # a stretch ends at each multiple of this


def train(sim: Simulator, runs: Sequence[Tracker], after: Sequence[After] = (), vmapped: int = 1) -> None:
    """Train runs that differ only in traced numbers and the seed, in a vmap of size `vmapped`, at least their number.

    No test score is computed until a run's result is asked for.
    """
    first = runs[0]
    config = first.config
    together = vmapped > 1
    start = time.perf_counter()
    hyper = first.sim.hyper
    state, first.resumed = first.resumed, None
    if together:
        filled = [*runs, *[runs[-1]] * (vmapped - len(runs))]
        hyper = jax.tree.map(lambda *xs: jnp.stack(xs), *(run.sim.hyper for run in filled))
        state = _init_together(sim, jnp.stack([run.config.rng() for run in filled]), hyper)

    def scored(state: State, i: int) -> State:
        # What the probes hold can be most of the state, and neither scoring nor the result needs it.
        state = without_probes(state, sim.plan)
        return _one_of(state, i) if together else state

    def get_ready() -> State:
        warn_of_mistakes(config, first.evaluators.data)
        return state or _start_of(sim, first, hyper)

    # These two compile on the other cores, while this one traces the round.
    if state is None and not config.start:
        compile_first_state(sim, config.rng())
    if first.evaluators.validate:
        first.evaluators.validate.compile(first.sim, without_probes(state_to_come(sim), sim.plan))

    pauses = [config["eval.every"], *(step.every for step in after if step.every)]
    at_once = 1 if any(step.every == 1 for step in after) else rounds_a_call(sim, [run.config for run in runs])
    advance, state = compile_rounds(sim, hyper, state, at_once > 1, together, get_ready, first.watched)
    compile_s = time.perf_counter() - start

    done = first.progress.rounds
    to_come = () if first.progress.over else stretches(advance, state, done, config["rounds"], at_once, pauses)
    for state, seen, count, seconds in to_come:
        done += count
        for i, run in enumerate(runs):
            run.record(jax.tree.map(itemgetter(i), seen) if together else seen, count, seconds / vmapped)
            if done % config["eval.every"] == 0:
                run.validate(scored(state, i), will_be_donated=done < config["rounds"] and not together)
            run.report()
        for step in after:
            step.do(runs, state, count)
        if all(run.progress.over for run in runs):
            break

    for i, run in enumerate(runs):
        run.end(scored(state, i), compile_s)
    if first.alone and first.progress.diverged:
        del state
        _explain(first, replace(sim, hyper=hyper), advance, at_once)


def calling(callback: Callback, every: int = 1) -> After:
    """Give a single run's new rows to `callback`. With `every=0` they come only when a stretch ends anyway."""

    def call(runs: Sequence[Tracker], state: State, count: int) -> None:
        progress = runs[0].progress
        for row in progress.rows[progress.rounds - count :]:
            answer = callback(dict(row))
            # Python's, NumPy's or JAX's True. Another value, such as the count that `file.write` gives, stops nothing.
            progress.stopped |= (
                isinstance(answer, bool | np.bool_ | np.ndarray | jax.Array) and np.asarray(answer).tolist() is True
            )

    return After(call, every)


@contextmanager
def round_bar(total: int, show: bool | None, done: int = 0) -> Iterator[After]:
    """A progress bar on standard error. With `show=None`, it appears in a terminal only."""
    show = sys.stderr.isatty() if show is None else show
    if not show or jax.process_index() > 0:
        yield After(lambda *_: None)
        return
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("rounds,"),
        TimeRemainingColumn(compact=True),
        TextColumn("left"),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, speed_estimate_period=600) as bar:
        task = bar.add_task("compiling", total=total, completed=done)
        shown: dict[str, float] = {}

        def draw(runs: Sequence[Tracker], state: State, count: int) -> None:
            if not runs:  # rounds that a worker took
                bar.update(task, advance=count, description="")
                return
            progress = runs[0].progress
            if all(run.progress.over for run in runs):
                count += runs[0].config["rounds"] - progress.rounds
            row = progress.rows[-1]
            shown.update(
                {name: row[name] for name in row if name in ("loss", "val_rmse") or name.startswith("val_hr@")}
            )
            text = "  ".join(f"{name} {x:.3f}" for name, x in shown.items())
            bar.update(task, advance=count * len(runs), description=text)

        yield After(draw)


def _start_of(sim: Simulator, run: Tracker, hyper: Hyper) -> State:
    """The state before a run's first round."""
    start = run.config.start
    first = partial(first_state, sim, run.config.rng(), hyper)
    return start.parameters(sim, first) if start and start.parameters else first()


def _explain(run: Tracker, sim: Simulator, advance: Advance, at_once: int) -> None:
    progress = run.progress
    round = len(progress.rows)
    if run.config.start and run.config.start.parameters is None and (progress.best_round or round) >= round:
        return  # a resumed run that was not given its start again has nothing to go on from
    first = _start_of(sim, run, sim.hyper)
    at_first = largest(first)
    before = state_before(round, advance, at_once, first, progress.best)
    run.divergence = diagnose(sim, run.evaluators.data, advance, before, at_first)
    run.last_finite = without_probes(before, sim.plan)


_init_together = jax.jit(jax.vmap(Simulator.init, in_axes=(None, 0, 0)))
_one_of = jax.jit(lambda states, i: jax.tree.map(itemgetter(i), states))
