"""A user's own mechanism, and correlated noise."""

import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_close, trained
from scipy import linalg

import fedjax_rec as fr
from fedjax_rec.config import privacy_of, resolve
from fedjax_rec.noise import correlated

STILL = SMALL | {"method": "fedmf", "client.lr": 0, "server.lr": 1, "server.weight_decay": 0, "privacy.clip": 1}
FTRL = STILL | {"privacy.mechanism": "correlated-gaussian", "participation": 0.25, "privacy.noise": 2, "rounds": 8}


class CentralLaplace(fr.privacy.Mechanism):
    local, norm, pure = False, "L1", True

    def perturb(self, key, values, scale, state):
        return values + scale * jax.random.laplace(key, values.shape), state

    def epsilon(self, ratio, rounds, delta):
        return ratio * rounds


class Boastful(CentralLaplace):
    def epsilon(self, ratio, rounds, delta):
        return ratio * rounds / 4


class Reused(CentralLaplace):
    """Each round takes back the noise of the last, so the running sum has one draw."""

    def init(self, numbers):
        return jnp.zeros(numbers)

    def perturb(self, key, values, scale, state):
        noise = scale * jax.random.laplace(key, values.shape)
        return values + noise - state, noise


class Counting(fr.privacy.Laplace):
    """In place of noise, a client adds how many uploads it has made."""

    def init(self, numbers):
        return jnp.zeros(())

    def perturb(self, key, values, scale, state):
        return values + state + 1, state + 1


def toeplitz(decay, weight, rounds):
    return linalg.toeplitz(np.r_[1, weight * decay ** np.arange(rounds - 1)], np.zeros(rounds))


def test_the_sensitivity_is_the_largest_that_a_dense_matrix_allows():
    assert correlated.sensitivity(0.8, 0.5, 30, 10, 3) == pytest.approx(2.3801, abs=5e-5)
    C = toeplitz(0.9, 0.7, 11)
    apart = [x for x in itertools.combinations(range(11), 3) if np.diff(x).min() >= 3]
    largest = max(np.linalg.norm(C[:, x].sum(axis=1)) for x in apart)
    assert correlated.sensitivity(0.9, 0.7, 11, 3, 3) == pytest.approx(largest)
    assert correlated.running_error(0.9, 0.7, 11) == pytest.approx(linalg.norm(np.tri(11) @ linalg.inv(C)) / 11**0.5)


def test_the_chosen_filter_is_the_best_and_beats_independent_noise():
    def error(decay, weight):
        return correlated.sensitivity(decay, weight, 100, 10, 10) * correlated.running_error(decay, weight, 100)

    best = error(*correlated.best_filter(100, 10, 10, None, None))
    assert best <= 1.0001 * error(*np.random.default_rng(0).uniform(size=(2, 5000))).min() and best < 0.55 * error(0, 0)
    assert correlated.best_filter(100, 10, 10, 0.5, None)[0] == 0.5


def test_the_noise_of_a_run_is_the_inverse_matrix_times_that_of_central_gaussian(tiny):
    def noise(keys):
        sim = fr.build(data=tiny, config=keys | {"cohort.rule": "cyclic", "server.average": "population"})
        return np.diff([trained(sim, rounds).shared["Q"].ravel() for rounds in range(9)], axis=0)

    independent = noise(FTRL | {"privacy.mechanism": "central-gaussian"})
    assert independent.std() == pytest.approx(2 / 13, rel=0.1)
    found = noise(FTRL | {"privacy.decay": 0.8, "privacy.weight": 0.5})
    assert_close(found, linalg.solve(toeplitz(0.8, 0.5, 8), independent))


def test_the_whole_run_is_one_gaussian_mechanism():
    def stated(keys, turns):
        config = resolve([keys])
        return privacy_of(config, config.bind(None), turns)

    found = stated(FTRL | {"rounds": 30, "participation": 0.1, "privacy.decay": 0.8, "privacy.weight": 0.5}, 3)
    once = stated(STILL | {"privacy.mechanism": "central-gaussian", "privacy.noise": 2 / 2.3801}, 1)
    assert found["epsilon_total"] == pytest.approx(once["epsilon_total"], rel=1e-4) and "sampling" not in found


def test_cyclic_groups_are_fixed_cover_everyone_and_follow_the_seed(tiny):
    sim = fr.build(data=tiny, config=STILL | {"cohort.rule": "cyclic", "participation": 0.25})
    last = [
        sim.placements[0].to_host(trained(sim, n, seed=seed).clients.last_round) for n, seed in ((4, 0), (8, 0), (4, 1))
    ]
    assert list(np.bincount(last[0])) == [4, 3, 3, 3] and np.array_equal(last[0] + 4, last[1])
    assert not np.array_equal(last[0], last[2])


@pytest.mark.slow
def test_the_buffer_is_checkpointed_and_the_run_cannot_be_extended(tiny, tmp_path):
    keys = FTRL | {"client.lr": 1, "checkpoint.every": 1}
    whole = fr.run(data=tiny, config=keys)

    def interrupt(row):
        if row["round"] == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fr.run(data=tiny, config=keys, out=tmp_path, callback=interrupt)
    assert_close(fr.run(out=tmp_path, resume=True).history["loss"].to_numpy(), whole.history["loss"].to_numpy())
    assert_close(fr.load_run(tmp_path).state.kept, whole.state.kept)
    with pytest.raises(fr.InputError, match="planned for rounds=8, not 12"):
        fr.run(out=tmp_path, resume=True, rounds=12)


@pytest.mark.slow
def test_the_audit_stays_below_a_true_epsilon_and_catches_a_false_one(tiny):
    mechanisms = {x.__name__: {"privacy.mechanism": x} for x in (CentralLaplace, Boastful, Reused)}
    mechanisms["ftrl"] = {"privacy.mechanism": "correlated-gaussian", "participation": 0.25}
    keys = STILL | {"privacy.epsilon_total": 1, "rounds": 8, "audit.rounds": 1}
    report = fr.privacy.audit(data=tiny, config=keys, settings=mechanisms)
    lower = report.table.set_index("name")["epsilon_lower"]
    assert 0.3 < lower["CentralLaplace"] < 1 and 0.3 < lower["ftrl"] < 1
    assert lower["Boastful"] > 1.5 and lower["Reused"] > 1.5 and "WRONG ε" in report.as_text()[1][0]


def test_a_mechanism_of_ones_own_has_its_noise_and_its_epsilon(tiny, tmp_path):
    keys = STILL | {"privacy.mechanism": CentralLaplace, "privacy.epsilon_total": 6, "rounds": 3}
    result = fr.run(data=tiny, config=keys, out=tmp_path)
    assert (result.privacy["epsilon_total"], result.privacy["delta"]) == (6, 0)
    assert result.privacy["noise"] == pytest.approx(0.5) and "CentralLaplace" in result.privacy["statement"]
    step = trained(result.sim, 1).shared["Q"] - trained(result.sim, 0).shared["Q"]
    assert np.abs(13 * step).mean() == pytest.approx(0.5, rel=0.3)
    assert fr.load_run(tmp_path, config={"privacy.mechanism": CentralLaplace}).privacy == result.privacy
    with pytest.raises(fr.InputError, match="Pass it again"):
        fr.run(out=tmp_path, resume=True)


def test_a_local_mechanism_keeps_state_on_each_client_and_inherits_no_pooled_noise(tiny):
    sim = fr.build(data=tiny, config=STILL | {"privacy.mechanism": Counting, "privacy.noise": 1})
    assert_close(trained(sim, 3).shared["Q"], trained(sim, 0).shared["Q"] + 1 + 2 + 3)


@pytest.mark.parametrize("claim", [0, -1.0, math.nan, math.inf, None, "8", [1.0]])
@pytest.mark.parametrize("key", ["privacy.noise", "privacy.epsilon"])
def test_an_epsilon_that_is_no_positive_finite_number_is_named(key, claim):
    broken = type("Broken", (CentralLaplace,), {"epsilon": lambda *_: claim})
    with pytest.raises(fr.InputError, match=rf"Broken\.epsilon\(.*\) gave {re.escape(repr(claim))}, not a positive"):
        resolve([STILL | {"privacy.mechanism": broken, key: 1}])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"privacy.clip_quantile": 0.5}, "correlated-gaussian does not cover an adaptive clip"),
        ({"privacy.mechanism": CentralLaplace, "privacy.clip_quantile": 0.5}, "does not cover an adaptive clip"),
        ({"privacy.mechanism": CentralLaplace({})}, "a subclass of Mechanism, and no instance"),
        ({"privacy.mechanism": type("Bare", (fr.privacy.Mechanism,), {})}, "Bare must write epsilon"),
        ({"participation": 0.3}, "set participation to 0.25 or 0.3333"),
        ({"participation": 0.01}, "cannot make 100 groups of 13"),
        ({"server.rule": "median-of-means"}, "needs server.rule=mean"),
        ({"privacy.decay": 0}, "above 0"),
    ],
)
def test_a_bad_setting_is_refused(tiny, keys, message):
    with pytest.raises(fr.InputError, match=re.escape(message)):
        fr.build(data=tiny, config=FTRL | keys)
