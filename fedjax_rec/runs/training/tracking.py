"""One run's history, its best round, and its result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.attacks.attack import attack_target, fakes_in
from fedjax_rec.config import Config, privacy_of
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Simulator, State, only, return_freed_memory
from fedjax_rec.engine.rounds.faults import not_finite
from fedjax_rec.evaluation.biases import with_biases
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.evaluation.metrics import CutOffs, Ranks, baseline_of, direction
from fedjax_rec.evaluation.ranking import measured
from fedjax_rec.key import as_list
from fedjax_rec.storage import with_totals
from fedjax_rec.storage.environment import environment

from ..planning.context import evaluator_of_test
from ..results.clipping import clipping
from ..results.divergence import Divergence
from ..results.result import Result
from ..results.traffic import traffic
from .divergence import copied
from .journal import Progress
from .programs import Seen

Callback = Callable[[dict[str, float]], Any]  # gets each round's row of the rows. True stops the run
_finite = jax.jit(lambda tree: not_finite(tree) == 0)


class Evaluators:
    """The validation and the test of a data set, laid out for one simulator and shared by all its runs."""

    def __init__(self, sim: Simulator, data: Dataset, configs: Sequence[Config]) -> None:
        self.data = data
        self._sim = sim
        self._sample = configs[0]["eval.users"]
        self._ranked = configs[0]["eval.items"]
        evaluations = sum(config["rounds"] // config["eval.every"] + 1 for config in configs)
        self._scorings = evaluations * min(self._sample or sim.plan.clients, sim.plan.clients)
        self._exposures: dict[Evaluator, Evaluator] = {}
        attack = configs[0].parts.attack
        self.target = attack_target(data, configs[0].values) if attack and attack.width else None
        self.validate: Evaluator | None = None
        if data.has_held_out:
            part = EvaluationSet.of(data, "validation", self._sample, self._ranked)
            self.validate = Evaluator(sim, part, self._scorings)

    def exposure(self, usual: Evaluator, rank: Callable[[Evaluator], Ranks], k: CutOffs) -> dict[str, float]:
        """ER@K, under a targeted attack: the share of users who do not have the target, and get it in their top K."""
        if self.target is None:
            return {}
        if usual not in self._exposures:
            part = EvaluationSet.exposure(self.data, usual.part, self.target)
            self._exposures[usual] = usual.beside(part)
        ranks = rank(self._exposures[usual])
        return {f"er@{cut}": float((ranks.full <= cut).mean()) if ranks.finite else math.nan for cut in as_list(k)}

    @cached_property
    def test(self) -> tuple[Evaluator, Ranks]:
        """The test's evaluator, and the baselines in it: popularity's ranks, and the biases' predictions."""
        return_freed_memory()
        part = EvaluationSet.of(self.data, "test", self._sample, self._ranked)
        popularity = part.popularity()  # first, so that its work does not meet two copies of the candidates
        if self.data.ratings is not None:
            popularity = with_biases(popularity, self.data)
        return evaluator_of_test(self._sim, part, self._scorings), popularity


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
        self._plan = config.bind(evaluators.data)
        self.sim = replace(sim.without_probes(), hyper=sim.placed(only(sim.hyper, self._plan.config)))
        self.rng = config.rng()
        self.progress = Progress()
        self.chosen: dict[str, float] = {}
        self.most_rounds = 0
        self.compile_s = 0.0
        self.divergence: Divergence | None = None
        self.last_finite: State | None = None
        self._config = config
        self._evaluators = evaluators
        self._bytes = traffic(config, evaluators.data)
        self._latest: State | None = None  # under a targeted attack, the last state that was validated
        fakes = fakes_in(self._plan)
        self._patience_from = fakes.attack.first_round() if fakes else 0

    def resume(self, progress: Progress, patience_from: int) -> None:
        """A run that was stopped goes on, unless its patience is still spent."""
        self._patience_from = max(self._patience_from, patience_from)
        self.progress = progress
        totals = with_totals(pd.DataFrame(progress.rows), progress.round_times, self._bytes["upload_per_client"])
        for row, more in zip(progress.rows, totals[["bytes_uploaded", "seconds"]].to_dict("records"), strict=True):
            row |= more
        progress.stopped = progress.rounds % self._config["eval.every"] == 0 and self._out_of_patience()

    def record(self, seen: Seen, count: int, seconds: float, watched: np.ndarray | None) -> None:
        """`seen` has the probes' values of the `watched` users."""
        progress = self.progress
        metrics = seen.metrics
        progress.rounds += count
        progress.round_times += [seconds] * count
        for i in range(count):
            if progress.over:
                return
            before = progress.rows[-1] if progress.rows else {"bytes_uploaded": 0, "seconds": 0}
            row = {"round": len(progress.rows) + 1} | {name: metrics[name][i].item() for name in sorted(metrics)}
            row["bytes_uploaded"] = before["bytes_uploaded"] + (self._bytes["upload_per_client"] or 0) * row["arrived"]
            row["seconds"] = before["seconds"] + seconds
            progress.rows.append(row)
            progress.diverged = bool(seen.spoilt[i]) or not np.isfinite(row["loss"])
            if watched is not None and seen.by_user and row["round"] % self._config["observe.every"] == 0:
                progress.by_client.add(row["round"], watched, {name: x[i] for name, x in seen.by_user.items()})

    def validate(self, state: State, will_be_donated: bool) -> None:
        if not self.progress.over:
            self.consider(state, self.progress.rounds, will_be_donated)
            self.progress.stopped = self._out_of_patience()

    def _out_of_patience(self) -> bool:
        progress = self.progress
        config = self._config
        if progress.diverged or not config["eval.patience"]:
            return False
        scores = direction(config.selection) * pd.DataFrame(progress.rows)[f"val_{config.selection}"]
        waited = progress.rounds - max(int(scores.idxmax()) + 1, self._patience_from)
        return waited >= config["eval.patience"] * config["eval.every"]

    def consider(self, state: State, round: int, will_be_donated: bool) -> None:
        """Validate a state, and keep it if it is to be the result."""
        progress = self.progress
        config = self._config
        validate = self._evaluators.validate
        scores = self._scores(validate, self.sim, state)[1]
        if not (scores if validate else _finite((state.shared, state.clients.private))):
            progress.diverged = True
            return
        progress.rows[round - 1] |= {f"val_{name}": score for name, score in scores.items()}
        if self._evaluators.target is not None:
            self._latest = copied(state) if will_be_donated else state
        if config.gives_last_round:
            better = round > (progress.best_round or 0)
        else:
            better = progress.best is None or config.merit(scores) > config.merit(progress.validation)
        if better:
            progress.best = None  # freed before its successor is made
            progress.best = copied(state) if will_be_donated else state
            progress.best_round = round
            progress.validation = scores

    def _scores(
        self, evaluate: Evaluator | None, sim: Simulator, state: State | None
    ) -> tuple[Any, dict[str, float], dict[str, float]]:
        """The ranks, the metrics and their standard errors; or nothing if a score is not finite."""
        if evaluate is None or state is None or not (ranks := evaluate(sim, state)).finite:
            return None, {}, {}
        data = self._evaluators.data
        config = self._config
        k = config["eval.k"]
        means, errors = measured(data, ranks, lambda k: evaluate.top(sim, state, k)[0], k, config.extra_metrics)
        exposure = self._evaluators.exposure(evaluate, lambda x: x(sim, state), k)
        return ranks, means | exposure, errors | dict.fromkeys(exposure, math.nan)

    def end(self, last: State, compile_s: float) -> None:
        """For each key that is "auto", try its values on the best round until two in a row validate worse."""
        config = self._config
        progress = self.progress
        self.compile_s = compile_s
        most = int(process_allgather(last.clients.rounds, tiled=True).max())
        # If a client's turns are secret, or follow from earlier results, every round counts against it.
        every_round = config.sampling or self._plan.cohort.has_priorities
        self.most_rounds = len(progress.rows) if every_round else min(most, len(progress.rows))
        if self._evaluators.target is not None and self._latest is None:  # resumed at its end
            self._latest = last
        for name in config.automatic() if progress.best is not None else ():
            self.chosen[name] = float(config.keys[name].default)
            worse = 0
            for value in config.keys[name].auto:
                sim = replace(self.sim, hyper=self.sim.placed({name: value}))
                scores = self._scores(self._evaluators.validate, sim, progress.best)[1]
                if scores and config.merit(scores) > config.merit(progress.validation):
                    self.chosen[name] = value
                    worse = 0
                    self.sim = sim
                    progress.validation = scores
                elif (worse := worse + 1) == 2:
                    break

    def result(self) -> Result:
        """Test the best round."""
        config = self._config
        progress = self.progress
        rows = pd.DataFrame(self.progress.rows)
        data = self._evaluators.data
        test = self._test(rows) if data.has_held_out else _Test(validation=progress.validation)
        finite = test.ranks is not None or not data.has_held_out
        stopped_early = progress.stopped and len(rows) < config["rounds"]
        privacy = privacy_of(config, self._plan, self.most_rounds, stopped_early, data)
        each = self._bytes["upload_per_client"]
        arrived = {"upload_per_round": round(each * rows["arrived"].mean())} if each and "arrived" in rows else {}
        baselines: dict[str, dict[str, float]] = {"popularity": {}}
        for metric, value in test.floor.items():
            baselines.setdefault(baseline_of(metric), {})[metric] = value
        return Result(
            status=progress.status if finite else "diverged",
            config=config.values,
            data=data,
            history=rows,
            best_round=progress.best_round,
            test=test.metrics or dict.fromkeys(test.floor, math.nan),
            standard_error=test.errors or dict.fromkeys(test.floor, math.nan),
            validation=test.validation,
            baselines=baselines,
            chosen=self.chosen,
            privacy=privacy | {"clipping": clipping(config.values, rows)},
            bytes=self._bytes | arrived,
            timing={"compile_s": self.compile_s, "round_s": float(np.median(progress.round_times))},
            environment=environment(self.sim.mesh.size),
            sim=self.sim,
            state=progress.best,
            test_ranks=test.ranks,
            popularity_ranks=test.popularity,
            resolved=config,
            by_client=progress.by_client,
            divergence=self.divergence,
            last_finite=self.last_finite,
        )

    def _test(self, rows: pd.DataFrame) -> _Test:
        config = self._config
        evaluators = self._evaluators
        k = self._config["eval.k"]
        evaluate, popularity = evaluators.test
        ranks, metrics, errors = self._scores(evaluate, self.sim, self.progress.best)
        floor = measured(evaluators.data, popularity, evaluate.part.popular_lists, k, config.extra_metrics)[0]
        floor |= evaluators.exposure(evaluate, lambda x: x.part.popularity(), k)
        validation = dict(self.progress.validation)
        if metrics and (latest := self._latest) is not None:  # the best round may come before the attack has worked
            exposure = evaluators.exposure(evaluate, lambda x: x(self.sim, latest), k)
            metrics |= exposure
            validation |= {name: float(rows[f"val_{name}"].dropna().iloc[-1]) for name in exposure}
        return _Test(validation, ranks, metrics, errors, popularity, floor)
