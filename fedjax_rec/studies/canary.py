"""A lower bound on a central ε, from the strongest attack on one user.

The canary uploads the whole clip along one coordinate whenever it takes part, and the attacker knows all other uploads.
Each of many coordinates is one trial, with the run's own noise and, if they are secret, its own draws of the cohort.
Nothing else is assumed of the noise, so the attacker tries several tests and keeps the best.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from fedjax_rec.cohorts import Cyclic
from fedjax_rec.engine import Params, Simulator, State
from fedjax_rec.engine.rounds.opening import Round
from fedjax_rec.runs.results.result import Result

_TRIALS = 200_000
_RISK = 0.025  # for each of two rates, so that the bound holds with 95% confidence
_THRESHOLDS = 200
_KEPT_ROUNDS = 64  # whose correlations the attacker learns


def epsilon_lower_bound(result: Result) -> float:
    """For the whole of a run that has a central ε."""
    privacy = result.privacy
    sim = result.sim
    bare, state = jax.device_get((replace(sim, rosters=()), sim.init(result.resolved.rng()).with_clients()))
    totals, sums = map(np.asarray, _evidence(bare, state, _turns(result), "sampling" in privacy))

    # One half of the trials chooses the test and its threshold, and the other is judged by them.
    tests = np.stack([*totals, _best_linear_test(sums)])
    thresholds = np.quantile(tests[:, 0, ::2], 1 - np.geomspace(0.5, 2 / _TRIALS, _THRESHOLDS), axis=1).T
    bounds = np.array([_bounds(x[:, ::2], own, privacy["delta"]) for x, own in zip(tests, thresholds, strict=True)])
    test, place = np.unravel_index(bounds.argmax(), bounds.shape)
    return float(_bounds(tests[test, :, 1::2], thresholds[test, [place]], privacy["delta"])[0])


def _turns(result: Result) -> np.ndarray:
    """`[rounds]`: whether the canary may take part. It comes as often, and as close together, as any client can."""
    config = result.resolved
    gap = round(1 / config["participation"]) if config.parts.cohort is Cyclic else 1
    turn, within = np.divmod(np.arange(len(result.history)), gap)
    return (within == 0) & (turn < result.privacy["most_rounds"])


@partial(jax.jit, static_argnames="secret")
def _evidence(sim: Simulator, state: State, turns: Array, secret: bool) -> tuple[Array, Array]:
    """Three tests, and the first rounds' noisy sums. Each is `[2, trials]`: without the canary and with it."""

    def opened(number: Array, kept: Params) -> Round:
        return Round(sim.plan.at(sim.hyper, number, sim.given), replace(state, round=number, kept=kept))

    def add(number: Array, carry: tuple[Array, Array, Params]) -> tuple[Array, Array, Params]:
        totals, first_sums, kept = carry
        round = opened(number, kept)
        config = round.plan.config
        clip = config["privacy.clip"]
        chance = config["participation"] if secret else 1.0
        joins = round.cohort.drawn(round.server.streams, jnp.arange(_TRIALS)) if secret else jnp.ones(_TRIALS)
        canary = {"canary": jnp.stack([jnp.zeros(_TRIALS), clip * joins * turns[number]])}
        sums = round.privacy.noisy(canary, jnp.ones(()), only_sum=True)["canary"]

        # The log-likelihood ratios under normal and under Laplace noise, and the running sum.
        if_joined = clip * (sums - clip / 2) / config["privacy.noise"] ** 2
        normal = jnp.logaddexp(jnp.log1p(-chance), jnp.log(chance) + if_joined)
        more = jnp.stack([turns[number] * normal, turns[number] * jnp.clip(sums / clip, 0, 1), sums / clip])
        return totals + more, first_sums.at[number].set(sums / clip, mode="drop"), kept | round.privacy.update({})

    kept = state.kept | opened(jnp.int32(0), state.kept).privacy.first_state({"canary": jnp.zeros((2, _TRIALS))})
    start = jnp.zeros((3, 2, _TRIALS)), jnp.zeros((min(len(turns), _KEPT_ROUNDS), 2, _TRIALS)), kept
    return jax.lax.fori_loop(0, len(turns), add, start)[:2]


def _best_linear_test(sums: np.ndarray) -> np.ndarray:
    """`[2, trials]`, from `[rounds, 2, trials]`. Fisher's discriminant is learnt on every other trial."""
    without, with_canary = sums[:, 0, ::2], sums[:, 1, ::2]
    shift = with_canary.mean(axis=1) - without.mean(axis=1)
    covariance = np.atleast_2d(np.cov(without))
    weights = np.linalg.solve(covariance + 1e-6 * np.eye(len(shift)), shift)
    return np.tensordot(weights.astype(sums.dtype), sums, 1)


def _bounds(test: np.ndarray, thresholds: np.ndarray, delta: float) -> np.ndarray:
    """ε ≥ ln((true positive rate - δ) / false positive rate), with Clopper and Pearson's limits for both rates."""
    trials = test.shape[1]
    false, true = (trials - np.searchsorted(np.sort(x), thresholds, side="right") for x in test)
    most_false = scipy.special.betaincinv(false + 1, np.maximum(trials - false, 1e-9), 1 - _RISK)
    least_true = scipy.special.betaincinv(np.maximum(true, 1e-9), trials - true + 1, _RISK)
    return np.log(np.maximum((least_true - delta) / most_false, 1))
