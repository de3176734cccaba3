import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_close, trained
from scipy import stats

import fedjax_rec as fr
from fedjax_rec.privacy.accounting import account


@pytest.mark.parametrize("clients", [1, 3, 9, 10, 100])
def test_pooled_noise_has_the_distribution_of_per_client_noise(clients):
    pooled = fr.privacy.pooled_laplace_noise(jax.random.key(0), (50_000,), 0.5, clients)
    summed = np.asarray(fr.privacy.laplace_noise(jax.random.key(1), (clients, 50_000), 0.5)).sum(axis=0)
    assert stats.ks_2samp(pooled, summed).pvalue > 0.001
    assert np.var(pooled) == pytest.approx(2 * 0.25 * clients, rel=0.04)
    assert stats.kurtosis(pooled) == pytest.approx(3 / clients, rel=0.15, abs=0.07)


def test_a_round_puts_fresh_noise_of_the_right_size_on_every_coordinate(tiny):
    keys = {"model.dim": 64, "client.lr": 0, "client.epochs": 1, "server.lr": 1, "privacy.noise": 0.5}
    sim = fr.build("fedmf", tiny, SMALL | keys | {"server.weight_decay": 0})
    first, second = np.diff([trained(sim, rounds).shared["Q"].ravel() for rounds in range(3)], axis=0)
    assert (first != 0).all()
    assert first.std() == pytest.approx(0.5 * np.sqrt(2 / 13), rel=0.06)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.08


@pytest.mark.parametrize(("bound", "scale"), [(3, 0.5), (6, 1), (10, 1), (0, 1)])
def test_clip_is_one_l1_bound_over_all_parts(bound, scale):
    upload = {"a": jnp.array([1.0, -2.0]), "b": jnp.array([[3.0]])}
    clipped, norm = fr.privacy.clip_l1(upload, bound)
    assert norm == 6
    assert_close(clipped, jax.tree.map(lambda x: x * scale, upload))


def test_epsilon_needs_both_a_clip_and_noise():
    weak = account({"privacy.clip": 1.5, "privacy.noise": 0.5}, 10)
    assert (weak["epsilon_per_round"], weak["epsilon_total"]) == (6, 60)
    assert "no real guarantee" in weak["statement"]
    assert "no real guarantee" not in account({"privacy.clip": 1.5, "privacy.epsilon": 0.1}, 10)["statement"]
    for config in ({"privacy.clip": 0, "privacy.noise": 0.5}, {"privacy.clip": 1, "privacy.noise": 0}):
        none = account(config, 10)
        assert none["epsilon_per_round"] is None and none["epsilon_total"] is None and "ε" not in none["statement"]


def test_the_total_counts_the_rounds_of_the_most_chosen_client(tiny):
    result = fr.run("calibrated-sam", tiny, SMALL | {"privacy.epsilon": 2}, rounds=10, participation=0.2)
    most = int(trained(result.sim, 10).clients[0].rounds.max())
    assert 3 <= most < 10
    assert result.privacy["epsilon_total"] == 2 * most
