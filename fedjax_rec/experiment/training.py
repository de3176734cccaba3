"""The loop over rounds: train, validate, keep the best round, and test it once."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.data.dataset import Dataset
from fedjax_rec.engine.scoring import Evaluator
from fedjax_rec.engine.simulator import Hyper, Simulator
from fedjax_rec.engine.state import State
from fedjax_rec.engine.visit import Metrics
from fedjax_rec.evaluation.exam import Exam
from fedjax_rec.evaluation.metrics import Ranks
from fedjax_rec.experiment.clipping import clipping
from fedjax_rec.experiment.config import Config
from fedjax_rec.experiment.environment import environment
from fedjax_rec.experiment.interrupts import deferred
from fedjax_rec.experiment.journal import Journal, Progress
from fedjax_rec.experiment.result import Result
from fedjax_rec.experiment.traffic import traffic
from fedjax_rec.privacy.accounting import account

OnRounds = Callable[[int, dict[str, float]], None]  # the rounds just done, and their last row of the history
_MOST_ROUNDS_A_CALL = 32
_ROWS_A_CALL = {"cpu": 2**18}
_ACCELERATOR_ROWS_A_CALL = 2**26


class Examiner:
    """The two exams of a data set, laid out for one simulator and shared by all its runs."""

    def __init__(self, sim: Simulator, data: Dataset, sample: int) -> None:
        self.data, self._sim, self._sample = data, sim, sample
        self.validate = Evaluator(sim, Exam.of(data, "validation", sample))

    @cached_property
    def test(self) -> tuple[Evaluator, Ranks]:
        """The test's evaluator, and popularity's ranks in it."""
        exam = Exam.of(self.data, "test", self._sample)
        return Evaluator(self._sim, exam), exam.popularity()


def train(
    sim: Simulator,
    configs: Sequence[Config],
    examiner: Examiner,
    on_rounds: OnRounds,
    lanes: int = 1,
    watch: Callable[[State], None] | None = None,
    journal: Journal | None = None,
) -> list[Result]:
    """Train runs that differ only in traced numbers and the seed, vmapped over `lanes`, which is at least as many.

    `watch` sees the state after every round. A `journal` saves a single run, and may have a checkpoint to start from.
    """
    runs = [_Run(sim, config, examiner) for config in configs]
    together = lanes > 1
    start = time.perf_counter()
    if together:
        filled = runs + runs[-1:] * (lanes - len(runs))
        hyper = jax.tree.map(lambda *xs: jnp.stack(xs), *(run.sim.hyper for run in filled))
        state = _init_together(sim, jnp.stack([run.key for run in filled]), hyper)
    elif journal and (restored := journal.restore(sim)):
        hyper, (state, runs[0].progress) = runs[0].sim.hyper, restored
    else:
        hyper, state = runs[0].sim.hyper, sim.init(runs[0].key, runs[0].sim.hyper)

    def state_of(i: int) -> State:
        # What the probes hold can be most of the state, and neither scoring nor the result needs it.
        scored = state.without_probes(keep_copies=sim.kept_tables > 0)
        return _one_of(scored, i) if together else scored

    with ThreadPoolExecutor(1) as pool:
        evaluation = pool.submit(examiner.validate.compile, runs[0].sim, state_of(0))
        advance = _advance.lower(sim, state, hyper, 1, together).compile()
        evaluation.result()
    compile_s = time.perf_counter() - start

    rounds, every = configs[0]["rounds"], configs[0]["eval.every"]
    pauses = (every, journal.every or every) if journal else (every,)
    done, at_once = runs[0].progress.rounds, 1 if watch else _rounds_a_call(sim, configs)
    on_rounds(done, {})
    with deferred(journal is not None) as signals:
        while done < rounds and not all(run.progress.diverged for run in runs):
            count = min(at_once, rounds - done, *(pause - done % pause for pause in pauses))
            start = time.perf_counter()
            state, metrics = jax.block_until_ready(advance(sim, state, hyper, count))
            seconds, done = (time.perf_counter() - start) / count / lanes, done + count
            if watch:
                watch(state)
            metrics = jax.device_get(metrics)
            for i, run in enumerate(runs):
                run.record(jax.tree.map(itemgetter(i), metrics) if together else metrics, count, seconds)
                if done % every == 0:
                    run.validate(state_of(i), will_be_donated=done < rounds and not together)
            on_rounds(count * len(runs), runs[0].progress.history[-1])
            if journal:
                journal.note(sim, state, runs[0].progress, done == rounds or runs[0].progress.diverged, signals)
    on_rounds((rounds - done) * len(runs), {})
    # No checkpoint holds this validation, because a longer run would not have made it.
    for i, run in enumerate(runs if done % every else []):
        run.validate(state_of(i), will_be_donated=False)
    return [run.finish(state_of(i), compile_s) for i, run in enumerate(runs)]


def _rounds_a_call(sim: Simulator, configs: Sequence[Config]) -> int:
    """Small rounds share a call, or its dispatch would cost more than they do. Every host gets the same number."""
    rows = sim.rows * sum(config["participation"] for config in configs)
    budget = _ROWS_A_CALL.get(jax.default_backend(), _ACCELERATOR_ROWS_A_CALL)
    return int(np.clip(budget / (rows * configs[0]["client.epochs"]), 1, _MOST_ROUNDS_A_CALL))


@partial(jax.jit, static_argnames="together", donate_argnames="state")
def _advance(sim: Simulator, state: State, hyper: Hyper, count: Array, together: bool) -> tuple[State, Metrics]:
    """`count` rounds in place, and their metrics. Unlike a scan's length, `count` compiles nothing new."""

    def rounds(state: State, hyper: Hyper) -> tuple[State, Metrics]:
        def step(i: Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
            state, metrics = sim.round(carry[0], hyper)
            return state, {name: column.at[i].set(metrics[name]) for name, column in carry[1].items()}

        shapes = jax.eval_shape(sim.round, state, hyper)[1]
        table = {name: jnp.zeros(_MOST_ROUNDS_A_CALL, shape.dtype) for name, shape in shapes.items()}
        return jax.lax.fori_loop(0, count, step, (state, table))

    return (jax.vmap(rounds) if together else rounds)(state, hyper)


_init_together = jax.jit(jax.vmap(Simulator.init, in_axes=(None, 0, 0)))
_one_of = jax.jit(lambda states, i: jax.tree.map(itemgetter(i), states))
_copy = jax.jit(lambda state: jax.tree.map(jnp.copy, state))


class _Run:
    """One run's history and best round."""

    def __init__(self, sim: Simulator, config: Config, examiner: Examiner) -> None:
        numbers = {key: value for key, value in config.settings(sim.clients).items() if key in sim.hyper}
        self._noise = numbers.get("privacy.noise", 0)
        self.sim = replace(sim, hyper=sim.placed(numbers), probes=())
        self.key = jax.random.key(config["seed"])
        self.progress = Progress()
        self._config, self._examiner = config, examiner

    def record(self, metrics: Metrics, count: int, seconds: float) -> None:
        progress = self.progress
        progress.rounds += count
        progress.round_times += [seconds] * count
        for i in range(count):
            if not progress.diverged:
                row = {"round": len(progress.history) + 1} | {name: x[i].item() for name, x in metrics.items()}
                progress.history.append(row)
                progress.diverged = not np.isfinite(row["loss"])

    def validate(self, state: State, will_be_donated: bool) -> None:
        progress = self.progress
        if progress.diverged or not (ranks := self._examiner.validate(self.sim, state)).finite:
            progress.diverged = True
            return
        scores, chosen = ranks.means(self._config["eval.k"]), self._config.selection
        progress.history[-1] |= {f"val_{name}": score for name, score in scores.items()}
        if progress.best is None or scores[chosen] > progress.validation[chosen]:
            progress.best = None  # freed before its successor is made
            progress.best = _copy(state) if will_be_donated else state
            progress.best_round, progress.validation = progress.rounds, scores

    def finish(self, last: State, compile_s: float) -> Result:
        config, progress, history = self._config, self.progress, pd.DataFrame(self.progress.history)
        evaluate, popularity = self._examiner.test
        ranks = None if progress.diverged or progress.best is None else evaluate(self.sim, progress.best)
        most_rounds = max(int(process_allgather(own.rounds, tiled=True).max()) for own in last.clients)
        privacy = account(config.values, self._noise, min(most_rounds, len(history)), config.method.federated)
        return Result(
            config=config.values,
            data=self._examiner.data,
            history=history,
            best_round=progress.best_round,
            validation=progress.validation,
            privacy=privacy | {"clipping": clipping(config.values, history)},
            bytes=traffic(config, self._examiner.data),
            timing={"compile_s": compile_s, "round_s": float(np.median(progress.round_times))},
            environment=environment(self.sim.mesh.size),
            sim=self.sim,
            state=progress.best,
            _ranks=ranks if ranks is not None and ranks.finite else None,
            _popularity=popularity,
        )
