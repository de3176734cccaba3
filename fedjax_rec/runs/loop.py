"""The loop over rounds: train, validate, keep the best round, and test it once."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.config.config import Config
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.engine.batching.host import return_freed_memory
from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.engine.state import State
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.evaluation.metrics import Ranks
from fedjax_rec.runs.clipping import clipping
from fedjax_rec.runs.interrupts import deferred
from fedjax_rec.runs.journal import Journal, Progress
from fedjax_rec.runs.programs import compile_rounds, first_state, rounds_a_call, stretches
from fedjax_rec.runs.result import Result
from fedjax_rec.runs.traffic import traffic
from fedjax_rec.storage.environment import environment

OnRounds = Callable[[int, dict[str, float]], None]  # the rounds just done, and their last row of the history


class Evaluators:
    """The validation and the test of a data set, laid out for one simulator and shared by all its runs."""

    def __init__(self, sim: Simulator, data: Dataset, configs: Sequence[Config]) -> None:
        self.data, self._sim, self._sample = data, sim, configs[0]["eval.users"]
        evaluations = sum(config["rounds"] // config["eval.every"] + 1 for config in configs)
        self._scorings = evaluations * min(self._sample or data.users, data.users)
        self.validate = Evaluator(sim, EvaluationSet.of(data, "validation", self._sample), self._scorings)

    @cached_property
    def test(self) -> tuple[Evaluator, Ranks]:
        """The test's evaluator, and popularity's ranks in it."""
        return_freed_memory()
        part = EvaluationSet.of(self.data, "test", self._sample)
        return Evaluator(self._sim, part, self._scorings), part.popularity()


def train(
    sim: Simulator,
    configs: Sequence[Config],
    evaluators: Evaluators,
    on_rounds: OnRounds,
    vmapped: int = 1,
    watch: Callable[[State], None] | None = None,
    journal: Journal | None = None,
) -> list[Result]:
    """Train runs that differ only in traced numbers and the seed, in a vmap of size `vmapped`, at least their number.

    `watch` sees the state after every round. A `journal` saves a single run, and may have a checkpoint to start from.
    """
    runs = [_Run(sim, config, evaluators) for config in configs]
    together = vmapped > 1
    start, hyper, state = time.perf_counter(), runs[0].sim.hyper, None
    if together:
        filled = runs + runs[-1:] * (vmapped - len(runs))
        hyper = jax.tree.map(lambda *xs: jnp.stack(xs), *(run.sim.hyper for run in filled))
        state = _init_together(sim, jnp.stack([run.key for run in filled]), hyper)
    elif journal and (restored := journal.restore(sim)):
        (state, runs[0].progress), restored = restored, None

    def scored(state: State, i: int) -> State:
        # What the probes hold can be most of the state, and neither scoring nor the result needs it.
        state = state.without_probes(keep_copies=sim.kept_tables > 0)
        return _one_of(state, i) if together else state

    def get_ready() -> State:
        first = state or first_state(sim, runs[0].key, hyper)
        evaluators.validate.compile(runs[0].sim, scored(first, 0))
        return first

    at_once = 1 if watch else rounds_a_call(sim, configs)
    advance, state = compile_rounds(sim, hyper, state, at_once > 1, together, get_ready)
    compile_s = time.perf_counter() - start

    rounds, every = configs[0]["rounds"], configs[0]["eval.every"]
    pauses = (every, journal.every or every) if journal else (every,)
    done = runs[0].progress.rounds
    on_rounds(done, {})
    with deferred(journal is not None) as signals:
        to_come = () if runs[0].progress.diverged else stretches(advance, state, done, rounds, at_once, pauses)
        for state, metrics, count, seconds in to_come:
            done += count
            if watch:
                watch(state)
            for i, run in enumerate(runs):
                run.record(jax.tree.map(itemgetter(i), metrics) if together else metrics, count, seconds / vmapped)
                if done % every == 0:
                    run.validate(scored(state, i), will_be_donated=done < rounds and not together)
            on_rounds(count * len(runs), runs[0].progress.history[-1])
            if journal:
                journal.note(sim, state, runs[0].progress, done == rounds or runs[0].progress.diverged, signals)
            if all(run.progress.diverged for run in runs):
                break
    on_rounds((rounds - done) * len(runs), {})
    # No checkpoint holds this validation, because a longer run would not have made it.
    for i, run in enumerate(runs if done % every else []):
        run.validate(scored(state, i), will_be_donated=False)
    if journal and runs[0].progress.diverged and (earlier := journal.earlier_result(sim)):
        runs[0].consider(*earlier, will_be_donated=False)
    return [run.finish(scored(state, i), compile_s) for i, run in enumerate(runs)]


_init_together = jax.jit(jax.vmap(Simulator.init, in_axes=(None, 0, 0)))
_one_of = jax.jit(lambda states, i: jax.tree.map(itemgetter(i), states))
_copy = jax.jit(lambda state: jax.tree.map(jnp.copy, state))


class _Run:
    """One run's history and best round."""

    def __init__(self, sim: Simulator, config: Config, evaluators: Evaluators) -> None:
        numbers = {key: value for key, value in config.settings(sim.clients).items() if key in sim.hyper}
        self._noise = numbers.get("privacy.noise", 0)
        self.sim = replace(sim, hyper=sim.placed(numbers), probes=())
        self.key = jax.random.key(config["seed"])
        self.progress = Progress()
        self._config, self._evaluators = config, evaluators

    def record(self, metrics: dict[str, np.ndarray], count: int, seconds: float) -> None:
        progress = self.progress
        progress.rounds += count
        progress.round_times += [seconds] * count
        for i in range(count):
            if not progress.diverged:
                row = {"round": len(progress.history) + 1} | {name: metrics[name][i].item() for name in sorted(metrics)}
                progress.history.append(row)
                progress.diverged = not np.isfinite(row["loss"])

    def validate(self, state: State, will_be_donated: bool) -> None:
        if not self.progress.diverged:
            self.consider(state, self.progress.rounds, will_be_donated)

    def consider(self, state: State, round: int, will_be_donated: bool) -> None:
        progress = self.progress
        if not (ranks := self._evaluators.validate(self.sim, state)).finite:
            progress.diverged = True
            return
        scores, chosen = ranks.means(self._config["eval.k"]), self._config.selection
        progress.history[round - 1] |= {f"val_{name}": score for name, score in scores.items()}
        if progress.best is None or scores[chosen] > progress.validation[chosen]:
            progress.best = None  # freed before its successor is made
            progress.best = _copy(state) if will_be_donated else state
            progress.best_round, progress.validation = round, scores

    def _choose(self) -> dict[str, float]:
        """For each key that is "auto", try its values on the best round until two in a row validate worse."""
        config, progress, chosen = self._config, self.progress, {}
        for name in config.automatic() if progress.best is not None else ():
            chosen[name], worse = float(config.keys[name].default), 0
            for value in config.keys[name].auto:
                sim = replace(self.sim, hyper=self.sim.placed({name: value}))
                scores = self._evaluators.validate(sim, progress.best).means(config["eval.k"])  # type: ignore[arg-type]
                if scores[config.selection] > progress.validation[config.selection]:
                    chosen[name], worse, self.sim, progress.validation = value, 0, sim, scores
                elif (worse := worse + 1) == 2:
                    break
        return chosen

    def finish(self, last: State, compile_s: float) -> Result:
        config, progress, history = self._config, self.progress, pd.DataFrame(self.progress.history)
        chosen = self._choose()
        evaluate, popularity = self._evaluators.test
        ranks = None if progress.best is None else evaluate(self.sim, progress.best)
        ranks = ranks if ranks and ranks.finite else None
        most_rounds = max(int(process_allgather(own.rounds, tiled=True).max()) for own in last.clients)
        privacy = config.privacy(self._noise, min(most_rounds, len(history)))
        return Result(
            config=config.values,
            data=self._evaluators.data,
            history=history,
            best_round=progress.best_round,
            validation=progress.validation,
            chosen=chosen,
            privacy=privacy | {"clipping": clipping(config.values, history)},
            bytes=traffic(config, self._evaluators.data),
            timing={"compile_s": compile_s, "round_s": float(np.median(progress.round_times))},
            environment=environment(self.sim.mesh.size),
            sim=self.sim,
            state=progress.best,
            status="ok" if ranks and not progress.diverged else "diverged",
            _ranks=ranks,
            _popularity=popularity,
        )
