"""The loop over rounds: train, validate, keep the best round, and test it once."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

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
) -> list[Result]:
    """Train runs that differ only in traced numbers and the seed, vmapped over `lanes`, which is at least as many.

    `watch` sees the state after every round.
    """
    runs = [_Run(sim, config, examiner) for config in configs]
    together = lanes > 1
    start = time.perf_counter()
    if together:
        filled = runs + runs[-1:] * (lanes - len(runs))
        hyper = jax.tree.map(lambda *xs: jnp.stack(xs), *(run.sim.hyper for run in filled))
        state = _init_together(sim, jnp.stack([run.key for run in filled]), hyper)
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
    compile_s, round_times = time.perf_counter() - start, []

    rounds, every, at_once = configs[0]["rounds"], configs[0]["eval.every"], _rounds_a_call(sim, configs)
    done = 0
    while done < rounds and not all(run.diverged for run in runs):
        count = min(1 if watch else at_once, every - done % every, rounds - done)
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(advance(sim, state, hyper, count))
        round_times += [(time.perf_counter() - start) / count / lanes] * count
        done += count
        if watch:
            watch(state)
        metrics = jax.device_get(metrics)
        for i, run in enumerate(runs):
            run.record(jax.tree.map(itemgetter(i), metrics) if together else metrics, count)
            if not run.diverged and (done % every == 0 or done == rounds):
                run.validate(state_of(i), will_be_donated=done < rounds and not together)
        on_rounds(count * len(runs), runs[0].history[-1])
    on_rounds((rounds - done) * len(runs), {})
    timing = {"compile_s": compile_s, "round_s": float(np.median(round_times))}
    return [run.finish(state_of(i), timing) for i, run in enumerate(runs)]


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
        self.history: list[dict[str, Any]] = []
        self.diverged = False
        self._config, self._examiner = config, examiner
        self._best: State | None = None
        self._best_round: int | None = None
        self._validation: dict[str, float] = {}

    def record(self, metrics: Metrics, count: int) -> None:
        for i in range(count):
            if not self.diverged:
                self.history.append({"round": len(self.history) + 1} | {k: v[i].item() for k, v in metrics.items()})
                self.diverged = not np.isfinite(self.history[-1]["loss"])

    def validate(self, state: State, will_be_donated: bool) -> None:
        ranks = self._examiner.validate(self.sim, state)
        self.diverged = not ranks.finite
        if self.diverged:
            return
        scores, chosen = ranks.means(self._config["eval.k"]), self._config.selection
        self.history[-1] |= {f"val_{name}": score for name, score in scores.items()}
        if self._best is None or scores[chosen] > self._validation[chosen]:
            self._best = None  # freed before its successor is made
            self._best = _copy(state) if will_be_donated else state
            self._best_round, self._validation = len(self.history), scores

    def finish(self, last: State, timing: dict[str, float]) -> Result:
        evaluate, popularity = self._examiner.test
        ranks = None if self.diverged or self._best is None else evaluate(self.sim, self._best)
        most_rounds = max(int(process_allgather(own.rounds, tiled=True).max()) for own in last.clients)
        config, history = self._config, pd.DataFrame(self.history)
        privacy = account(config.values, self._noise, min(most_rounds, len(history)), config.method.federated)
        return Result(
            config=self._config.values,
            data=self._examiner.data,
            history=history,
            best_round=self._best_round,
            validation=self._validation,
            privacy=privacy | {"clipping": clipping(config.values, history)},
            bytes=traffic(self._config, self._examiner.data),
            timing=timing,
            sim=self.sim,
            state=self._best,
            _ranks=ranks if ranks is not None and ranks.finite else None,
            _popularity=popularity,
        )
