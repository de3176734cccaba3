"""A lower bound on a central ε, from the strongest attack on one user.

The canary uploads the whole clip along one coordinate whenever it takes part, and the attacker knows all other uploads.
Each of many coordinates is one trial, with the run's own noise and, if they are secret, its own draws of the cohort.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from fedjax_rec.engine import Simulator, State
from fedjax_rec.engine.rounds.opening import Round
from fedjax_rec.runs.results.result import Result

_TRIALS = 200_000
_RISK = 0.025  # for each of two rates, so that the bound holds with 95% confidence
_THRESHOLDS = 200


def epsilon_lower_bound(result: Result) -> float:
    """For the whole of a run that has a central ε."""
    privacy = result.privacy
    sim = result.sim
    bare, state = jax.device_get((replace(sim, rosters=()), sim.init(result.resolved.rng()).with_clients()))
    without, with_canary = np.asarray(_evidence(bare, state, privacy["most_rounds"], "sampling" in privacy))
    # One half of the trials chooses the threshold, and the other is judged at it.
    thresholds = np.quantile(without[::2], 1 - np.geomspace(0.5, 2 / _TRIALS, _THRESHOLDS))
    best = thresholds[np.argmax(_bounds(without[::2], with_canary[::2], thresholds, privacy["delta"]))]
    return float(_bounds(without[1::2], with_canary[1::2], np.array([best]), privacy["delta"])[0])


@partial(jax.jit, static_argnames="secret")
def _evidence(sim: Simulator, state: State, rounds: int, secret: bool) -> Array:
    """`[2, trials]`: the log-likelihood ratio for the canary's being there, in runs without it and with it."""

    def add(number: Array, evidence: Array) -> Array:
        round = Round(sim.plan.at(sim.hyper, number, sim.given), replace(state, round=number))
        config = round.plan.config
        clip = config["privacy.clip"]
        chance = config["participation"] if secret else 1.0
        joins = round.cohort.drawn(round.server.streams.cohort, jnp.arange(_TRIALS)) if secret else jnp.ones(_TRIALS)
        sums = round.server.noisy({"canary": jnp.stack([jnp.zeros(_TRIALS), clip * joins])}, 1)["canary"]
        if_joined = clip * (sums - clip / 2) / config["privacy.noise"] ** 2
        return evidence + jnp.logaddexp(jnp.log1p(-chance), jnp.log(chance) + if_joined)

    return jax.lax.fori_loop(0, rounds, add, jnp.zeros((2, _TRIALS)))


def _bounds(without: np.ndarray, with_canary: np.ndarray, thresholds: np.ndarray, delta: float) -> np.ndarray:
    """ε ≥ ln((true positive rate - δ) / false positive rate), with Clopper and Pearson's limits for both rates."""
    trials = len(without)
    false, true = (trials - np.searchsorted(np.sort(x), thresholds, side="right") for x in (without, with_canary))
    most_false = scipy.special.betaincinv(false + 1, np.maximum(trials - false, 1e-9), 1 - _RISK)
    least_true = scipy.special.betaincinv(np.maximum(true, 1e-9), trials - true + 1, _RISK)
    return np.log(np.maximum((least_true - delta) / most_false, 1))
