"""One run's history and its best round, and the evaluators that judge it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax
import numpy as np
import pandas as pd
from jax.experimental.multihost_utils import process_allgather

from fedjax_rec.attacks.attack import attack_target
from fedjax_rec.config import Config
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Simulator, State, only, return_freed_memory
from fedjax_rec.engine.arrays import not_finite
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.evaluation.metrics import CutOffs, Ranks, direction, with_biases
from fedjax_rec.evaluation.ranking import measured
from fedjax_rec.key import as_list
from fedjax_rec.storage import with_totals

from ..planning.refitting import evaluator_of_test
from ..results.by_client import watched_users
from ..results.divergence import Divergence
from ..results.traffic import traffic
from .divergence import copied
from .journal import Journal, Progress
from .listeners import report
from .programs import Seen

_finite = jax.jit(lambda tree: not_finite(tree) == 0)


@dataclass(frozen=True)
class Scores:
    """What some held-out items say of a state. It is empty if a score is not finite."""

    ranks: Ranks | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # standard errors


class Evaluators:
    """The validation and the test of a data set, laid out for one simulator and shared by all its runs."""

    def __init__(self, sim: Simulator, data: Dataset, configs: Sequence[Config]) -> None:
        self.data = data
        self._sim = sim
        self._sample = configs[0]["eval.users"]
        self._ranked = configs[0]["eval.items"]
        users = sim.rosters[0].users.enrolled
        evaluations = sum(config["rounds"] // config["eval.every"] + 1 for config in configs)
        self._scorings = evaluations * min(self._sample or users, users)
        self._exposures: dict[Evaluator, Evaluator] = {}
        attack = configs[0].parts.attack
        self.target = attack_target(data, configs[0].values) if attack and attack.width else None
        self.reads_latest = self.target is not None  # whether the test reads the last round beside the best
        self.validate: Evaluator | None = None
        if data.has_held_out:
            part = EvaluationSet.of(data, "validation", self._sample, self._ranked)
            self.validate = Evaluator(sim, part, self._scorings)

    def scores(self, evaluate: Evaluator | None, config: Config, sim: Simulator, state: State | None) -> Scores:
        if evaluate is None or state is None or not (ranks := evaluate(sim, state)).finite:
            return Scores()
        k = config["eval.k"]
        means, errors = measured(self.data, ranks, lambda k: evaluate.top(sim, state, k)[0], k, config.extra_metrics)
        exposure = self.exposure(evaluate, lambda x: x(sim, state), k)
        return Scores(ranks, means | exposure, errors | dict.fromkeys(exposure, math.nan))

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


class Tracker:
    """One run's history and its best round so far. A run that is `alone` also keeps its probes' values by client."""

    def __init__(
        self, sim: Simulator, config: Config, evaluators: Evaluators, alone: bool = False, name: str = ""
    ) -> None:
        data = evaluators.data
        plan = config.bind(data)
        self.sim = replace(sim.without_probes(), hyper=sim.placed(only(sim.hyper, plan.config)))
        self.config = config
        self.evaluators = evaluators
        self.alone = alone
        self._name = name or config["method"]
        self._reported = 0  # rows
        self.watched = watched_users(plan.clients_of(data), config["observe.users"]) if alone and sim.probes else None
        self.bytes = traffic(config, data)
        self.progress = Progress()
        self.resumed: State | None = None  # the state to go on from, until training takes it
        self.latest: State | None = None  # the last state that was validated, if the test reads that too
        self.most_uploads = 0  # of any client
        self.compile_s = 0.0
        self.divergence: Divergence | None = None
        self.last_finite: State | None = None
        self._journal: Journal | None = None
        self._patience_from = max(population.first_round() for population in plan.populations)

    def resume(self, sim: Simulator, journal: Journal) -> None:
        """Go on from the journal's checkpoint, if it has one. A stopped run goes on unless it is out of patience."""
        self._journal = journal
        self.resumed, self.progress = journal.restore(sim)
        if not self.resumed:
            return
        progress = self.progress
        self._patience_from = max(self._patience_from, journal.patience_from)
        totals = with_totals(pd.DataFrame(progress.rows), progress.round_times, self.bytes["upload_per_client"])
        for row, more in zip(progress.rows, totals[["bytes_uploaded", "seconds"]].to_dict("records"), strict=True):
            row |= more
        self._reported = len(progress.rows)
        progress.stopped = progress.rounds % self.config["eval.every"] == 0 and self._out_of_patience()

    def record(self, seen: Seen, count: int, seconds: float) -> None:
        progress = self.progress
        metrics = seen.metrics
        progress.rounds += count
        progress.round_times += [seconds] * count
        for i in range(count):
            if progress.over:
                return
            before = progress.rows[-1] if progress.rows else {"bytes_uploaded": 0, "seconds": 0}
            row = {"round": len(progress.rows) + 1} | {name: metrics[name][i].item() for name in sorted(metrics)}
            row["bytes_uploaded"] = before["bytes_uploaded"] + (self.bytes["upload_per_client"] or 0) * row["arrived"]
            row["seconds"] = before["seconds"] + seconds
            progress.rows.append(row)
            progress.diverged = bool(seen.spoilt[i]) or not np.isfinite(row["loss"])
            if self.watched is not None and seen.by_user and row["round"] % self.config["observe.every"] == 0:
                progress.by_client.add(row["round"], self.watched, {name: x[i] for name, x in seen.by_user.items()})

    def validate(self, state: State, will_be_donated: bool) -> None:
        if not self.progress.over:
            self.consider(state, self.progress.rounds, will_be_donated)
            self.progress.stopped = self._out_of_patience()

    def report(self, ended: bool = False) -> None:
        """Tell the listeners of the new rows. A run's last row waits for its validation."""
        progress = self.progress
        waits = not ended and (progress.over or progress.rounds == self.config["rounds"])
        rows = progress.rows[self._reported : len(progress.rows) - waits]
        self._reported += len(rows)
        report(rows, name=self._name, seed=self.config["seed"])

    def _out_of_patience(self) -> bool:
        progress = self.progress
        config = self.config
        if progress.diverged or not config["eval.patience"]:
            return False
        scores = direction(config.selection) * pd.DataFrame(progress.rows)[f"val_{config.selection}"]
        waited = progress.rounds - max(int(scores.idxmax()) + 1, self._patience_from)
        return waited >= config["eval.patience"] * config["eval.every"]

    def consider(self, state: State, round: int, will_be_donated: bool) -> None:
        """Validate a state, and keep it if it is to be the result."""
        progress = self.progress
        config = self.config
        validate = self.evaluators.validate
        scores = self.evaluators.scores(validate, config, self.sim, state).metrics
        if not (scores if validate else _finite((state.shared, state.clients.private))):
            progress.diverged = True
            return
        progress.rows[round - 1] |= {f"val_{name}": score for name, score in scores.items()}
        if self.evaluators.reads_latest:
            self.latest = copied(state) if will_be_donated else state
        if config.gives_last_round:
            better = round > (progress.best_round or 0)
        else:
            better = progress.best is None or config.merit(scores) > config.merit(progress.validation)
        if better:
            progress.best = None  # freed before its successor is made
            progress.best = copied(state) if will_be_donated else state
            progress.best_round = round
            progress.validation = scores

    def end(self, last: State, compile_s: float) -> None:
        """Validate the last round if it has not been. No checkpoint records this, because a longer run skips it."""
        progress = self.progress
        done = progress.rounds
        pending = done % self.config["eval.every"] or (self.config.gives_last_round and progress.best_round != done)
        if pending and len(progress.rows) == done and not progress.diverged:
            self.consider(last, done, will_be_donated=False)
        if self._journal and progress.diverged and (earlier := self._journal.earlier_result(self.sim)):
            self.consider(*earlier, will_be_donated=False)
        if self.evaluators.reads_latest:
            self.latest = self.latest or last
        self.report(ended=True)
        self.compile_s = compile_s
        self.most_uploads = int(process_allgather(last.clients.rounds, tiled=True).max())
