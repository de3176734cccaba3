"""`eval.context=validation`: at the test, each client also holds its validation items. The server never sees them."""

import math
from dataclasses import replace

import jax
import numpy as np

from fedjax_rec.data import Dataset, with_validation
from fedjax_rec.engine import Plan, Simulator, State
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.evaluation.metrics import Ranks

from .refitting import ALONE, clients_alone, refitted


class Context:
    """The clients of a run, with longer histories."""

    def __init__(self, plan: Plan, data: Dataset) -> None:
        self.data = with_validation(data)
        self.sim = clients_alone(plan, self.data, data)
        self._last: tuple[Simulator, State, tuple[Simulator, State]] | None = None

    def following(self, sim: Simulator, state: State) -> tuple[Simulator, State]:
        """Those clients, fitted to the server of a run's `state`. The last answer is remembered."""
        if not (self._last and self._last[0] is sim and self._last[1] is state):
            numbers = {name: sim.hyper[name] for name in self.sim.hyper if name not in ALONE}
            ours = replace(self.sim, hyper=self.sim.placed(numbers))
            rng = jax.random.wrap_key_data(jax.device_get(state.seed), impl="threefry2x32")
            self._last = sim, state, (ours, refitted(ours, state.shared, state.kept, rng))
        return self._last[2]


class EvaluatorInContext(Evaluator):
    """It takes a run's own simulator and state, and ranks for the clients of the `context`."""

    def __init__(self, context: Context, part: EvaluationSet, scorings: float = math.inf) -> None:
        # A ranking of the catalogue leaves out the history by itself, and one of a pool does not.
        also_known = part.also_known - context.data.train if part.pool is None else part.also_known
        super().__init__(context.sim, replace(part, also_known=also_known), scorings)
        self.part = replace(self.part, also_known=part.also_known)
        self.context = context

    def beside(self, part: EvaluationSet) -> Evaluator:
        return EvaluatorInContext(self.context, part, self.scorings)

    def __call__(self, sim: Simulator, state: State) -> Ranks:
        return super().__call__(*self.context.following(sim, state))

    def top(self, sim: Simulator, state: State, k: int) -> tuple[np.ndarray, np.ndarray]:
        return super().top(*self.context.following(sim, state), k)


def evaluator_of_test(sim: Simulator, part: EvaluationSet, scorings: float = math.inf) -> Evaluator:
    """For the test, in the simulator's `eval.context`."""
    if sim.plan.config["eval.context"] == "train":
        return Evaluator(sim, part, scorings)
    return EvaluatorInContext(Context(sim.plan, part.data), part, scorings)
