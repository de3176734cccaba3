"""One run's history, its best round, and its result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.config.config import Config
from fedjax_rec.data.dataset import Dataset
from fedjax_rec.engine.batching.size_classes import attack_target
from fedjax_rec.engine.machine.host import return_freed_memory
from fedjax_rec.engine.rounds.state import State
from fedjax_rec.engine.simulator import Simulator
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.evaluation.metrics import CutOffs, Ranks
from fedjax_rec.evaluation.ranking import measured
from fedjax_rec.key import as_list
from fedjax_rec.runs.results.clipping import clipping
from fedjax_rec.runs.results.result import Result
from fedjax_rec.runs.results.traffic import traffic
from fedjax_rec.runs.training.journal import Progress
from fedjax_rec.storage.environment import environment

Callback = Callable[[dict[str, float]], Any]  # gets each round's row of the history. True stops the run
_copy = jax.jit(lambda state: jax.tree.map(jnp.copy, state))
_finite = jax.jit(lambda tree: jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all())


class Evaluators:
    """The validation and the test of a data set, laid out for one simulator and shared by all its runs."""

    def __init__(self, sim: Simulator, data: Dataset, configs: Sequence[Config]) -> None:
        self.data, self._sim, self._sample = data, sim, configs[0]["eval.users"]
        evaluations = sum(config["rounds"] // config["eval.every"] + 1 for config in configs)
        self._scorings = evaluations * min(self._sample or data.users, data.users)
        attack, self._exposures = configs[0].parts.attack, {}  # type: ignore[var-annotated]
        self.target = attack_target(data, configs[0].values) if attack and attack.width else None
        self.validate: Evaluator | None = None
        if data.has_held_out:
            self.validate = Evaluator(sim, EvaluationSet.of(data, "validation", self._sample), self._scorings)

    def exposure(self, beside: Evaluator, rank: Callable[[Evaluator], Ranks], k: CutOffs) -> dict[str, float]:
        """ER@K, under a targeted attack: the share of users who do not have the target, and get it in their top K."""
        if self.target is None:
            return {}
        if beside not in self._exposures:
            part = EvaluationSet.exposure(self.data, beside.part, self.target)
            self._exposures[beside] = Evaluator(self._sim, part, self._scorings)
        ranks = rank(self._exposures[beside])
        return {f"er@{cut}": float((ranks.full <= cut).mean()) if ranks.finite else math.nan for cut in as_list(k)}

    @cached_property
    def test(self) -> tuple[Evaluator, Ranks]:
        """The test's evaluator, and popularity's ranks in it."""
        return_freed_memory()
        part = EvaluationSet.of(self.data, "test", self._sample)
        popularity = part.popularity()  # first, so that its work does not meet two copies of the candidates
        return Evaluator(self._sim, part, self._scorings), popularity


@dataclass(frozen=True)
class _Test:
    """What the held-out items say of a run. `floor` has the metrics of the ranks `popularity`."""

    validation: dict[str, float]
    ranks: Ranks | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    popularity: Ranks | None = None
    floor: dict[str, float] = field(default_factory=dict)


class Tracker:
    def __init__(self, sim: Simulator, config: Config, evaluators: Evaluators) -> None:
        numbers = {key: value for key, value in config.settings(sim.clients).items() if key in sim.hyper}
        self._noise = numbers.get("privacy.noise", 0)
        self.sim = replace(sim, hyper=sim.placed(numbers), probes=())
        self.key = jax.random.key(config["seed"])
        self.progress = Progress()
        self.chosen: dict[str, float] = {}
        self.most_rounds, self.compile_s = 0, 0.0
        self._config, self._evaluators, self._bytes = config, evaluators, traffic(config, evaluators.data)
        self._latest: State | None = None  # under a targeted attack, the last state that was validated
        attack = config.layout().attack
        self._patience_from = attack.first_round() if attack and config["attack.share"] else 0

    def resume(self, progress: Progress, patience_from: int) -> None:
        """A run that was stopped goes on, unless its patience is still spent."""
        self._patience_from = max(self._patience_from, patience_from)
        # Format 1 has no running totals, but all that they are made from.
        self.progress, totals = progress, {"bytes_uploaded": 0, "seconds": 0.0}
        for row, seconds in zip(progress.history, progress.round_times, strict=False):
            totals = self._totals(totals, row, seconds)
            row |= totals | row
        progress.stopped = progress.rounds % self._config["eval.every"] == 0 and self._out_of_patience()

    def _totals(self, before: dict[str, Any], row: dict[str, Any], seconds: float) -> dict[str, Any]:
        sent = (self._bytes["upload_per_client"] or 0) * row.get("arrived", row["cohort"])
        return {"bytes_uploaded": before.get("bytes_uploaded", 0) + sent, "seconds": before.get("seconds", 0) + seconds}

    def record(self, metrics: dict[str, np.ndarray], count: int, seconds: float) -> None:
        progress = self.progress
        progress.rounds += count
        progress.round_times += [seconds] * count
        for i in range(count):
            if not progress.over:
                row = {"round": len(progress.history) + 1} | {name: metrics[name][i].item() for name in sorted(metrics)}
                progress.history.append(
                    row | self._totals(progress.history[-1] if progress.history else {}, row, seconds)
                )
                progress.diverged = not np.isfinite(row["loss"])

    def validate(self, state: State, will_be_donated: bool) -> None:
        if not self.progress.over:
            self.consider(state, self.progress.rounds, will_be_donated)
            self.progress.stopped = self._out_of_patience()

    def _out_of_patience(self) -> bool:
        progress, config = self.progress, self._config
        if progress.diverged or not config["eval.patience"]:
            return False
        scores = pd.DataFrame(progress.history)[f"val_{config.selection}"]
        waited = progress.rounds - max(int(scores.idxmax()) + 1, self._patience_from)
        return waited >= config["eval.patience"] * config["eval.every"]

    def consider(self, state: State, round: int, will_be_donated: bool) -> None:
        """Validate a state, and keep it if it is to be the result."""
        progress, config, validate = self.progress, self._config, self._evaluators.validate
        scores = self._scores(validate, self.sim, state)[1] if validate else {}
        if not (scores if validate else _finite((state.shared, [own.private for own in state.clients]))):
            progress.diverged = True
            return
        progress.history[round - 1] |= {f"val_{name}": score for name, score in scores.items()}
        if self._evaluators.target is not None:
            self._latest = _copy(state) if will_be_donated else state
        if config.gives_last_round:
            better = round > (progress.best_round or 0)
        else:
            better = progress.best is None or scores[config.selection] > progress.validation[config.selection]
        if better:
            progress.best = None  # freed before its successor is made
            progress.best = _copy(state) if will_be_donated else state
            progress.best_round, progress.validation = round, scores

    def _scores(
        self, evaluate: Evaluator | None, sim: Simulator, state: State | None
    ) -> tuple[Any, dict[str, float], dict[str, float]]:
        """The ranks, the metrics and their standard errors; or nothing if a score is not finite."""
        if evaluate is None or state is None or not (ranks := evaluate(sim, state)).finite:
            return None, {}, {}
        data, config = self._evaluators.data, self._config
        k, top = config["eval.k"], lambda k: evaluate.top(sim, state, k)[0]
        means, errors = measured(data, ranks, top, k, config.extra_metrics)
        exposure = self._evaluators.exposure(evaluate, lambda x: x(sim, state), k)
        return ranks, means | exposure, errors | dict.fromkeys(exposure, math.nan)

    def end(self, last: State, compile_s: float) -> None:
        """For each key that is "auto", try its values on the best round until two in a row validate worse."""
        config, progress, self.compile_s = self._config, self.progress, compile_s
        most = max(
            int(process_allgather(own.rounds, tiled=True).max()) for own in last.clients[: len(self.sim._bounds)]
        )
        self.most_rounds = min(most, len(progress.history))
        if self._evaluators.target is not None and self._latest is None:  # resumed at its end
            self._latest = last
        for name in config.automatic() if progress.best is not None else ():
            self.chosen[name], worse = float(config.keys[name].default), 0
            for value in config.keys[name].auto:
                sim = replace(self.sim, hyper=self.sim.placed({name: value}))
                scores = self._scores(self._evaluators.validate, sim, progress.best)[1]
                if scores.get(config.selection, 0) > progress.validation[config.selection]:
                    self.chosen[name], worse, self.sim, progress.validation = value, 0, sim, scores
                elif (worse := worse + 1) == 2:
                    break

    def result(self) -> Result:
        """Test the best round."""
        config, progress, history = self._config, self.progress, pd.DataFrame(self.progress.history)
        data = self._evaluators.data
        test = self._test(history) if data.has_held_out else _Test(validation=progress.validation)
        sound = not progress.diverged and (test.ranks is not None or not data.has_held_out)
        privacy = config.privacy(self._noise, self.most_rounds, progress.stopped and len(history) < config["rounds"])
        each = self._bytes["upload_per_client"]
        arrived = {"upload_per_round": round(each * history["arrived"].mean())} if each and "arrived" in history else {}
        return Result(
            status="ok" if sound else "diverged",
            config=config.values,
            data=data,
            history=history,
            best_round=progress.best_round,
            test=test.metrics or dict.fromkeys(test.floor, math.nan),
            standard_error=test.errors or dict.fromkeys(test.floor, math.nan),
            validation=test.validation,
            baselines={"popularity": test.floor},
            chosen=self.chosen,
            privacy=privacy | {"clipping": clipping(config.values, history)},
            bytes=self._bytes | arrived,
            timing={"compile_s": self.compile_s, "round_s": float(np.median(progress.round_times))},
            environment=environment(self.sim.mesh.size),
            sim=self.sim,
            state=progress.best,
            _ranks=test.ranks,
            _popularity=test.popularity,
            _resolved=config,
        )

    def _test(self, history: pd.DataFrame) -> _Test:
        config, evaluators, k = self._config, self._evaluators, self._config["eval.k"]
        evaluate, popularity = evaluators.test
        ranks, metrics, errors = self._scores(evaluate, self.sim, self.progress.best)
        floor = measured(evaluators.data, popularity, evaluate.part.popular_lists, k, config.extra_metrics)[0]
        floor |= evaluators.exposure(evaluate, lambda x: x.part.popularity(), k)
        validation = dict(self.progress.validation)
        if metrics and (latest := self._latest) is not None:  # the best round may come before the attack has worked
            exposure = evaluators.exposure(evaluate, lambda x: x(self.sim, latest), k)
            metrics |= exposure
            validation |= {name: float(history[f"val_{name}"].dropna().iloc[-1]) for name in exposure}
        return _Test(validation, ranks, metrics, errors, popularity, floor)
