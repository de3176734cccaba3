import json
import re

import dp_accounting
import pytest
from helpers import SMALL, trained

import fedjax_rec as fr
from fedjax_rec.config.resolver import resolve
from fedjax_rec.noise.accounting import account
from fedjax_rec.noise.mechanisms import MECHANISMS


def ours(mechanism, clip, noise, rounds, delta=1e-5):
    config = {"privacy.mechanism": mechanism, "privacy.clip": clip}
    return account(config | ({} if mechanism == "laplace" else {"privacy.delta": delta}), noise, rounds)


def theirs(event, rounds, delta):
    return dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3).compose(event, rounds).get_epsilon(delta)


@pytest.mark.parametrize(("noise", "rounds", "delta"), [(30, 1, 1e-5), (9, 50, 1e-5), (60, 400, 1e-8)])
@pytest.mark.parametrize(("mechanism", "sensitivity"), [("gaussian", 3), ("central-gaussian", 1.5)])
def test_gaussian_accounting_is_dp_accountings(mechanism, sensitivity, noise, rounds, delta):
    found, event = ours(mechanism, 1.5, noise, rounds, delta), dp_accounting.GaussianDpEvent(noise / sensitivity)
    assert found["epsilon_per_round"] == pytest.approx(theirs(event, 1, delta), rel=2e-3, abs=1e-3)
    assert found["epsilon_total"] == pytest.approx(theirs(event, rounds, delta), rel=2e-3, abs=1e-3)


def test_laplace_accounting_is_dp_accountings_as_delta_vanishes():
    found, event = ours("laplace", 1.5, 0.5, 10), dp_accounting.LaplaceDpEvent(0.5 / 3)
    assert (found["epsilon_per_round"], found["epsilon_total"], found["delta"]) == (6, 60, 0)
    assert [theirs(event, rounds, 1e-9) for rounds in (1, 10)] == pytest.approx([6, 60], rel=1e-3)


@pytest.mark.parametrize("budget", [1e-3, 1, 8, 1e4, 1e8])
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_a_budget_sets_the_noise_that_gives_it(mechanism, budget):
    for key, reported in (("privacy.epsilon", "epsilon_per_round"), ("privacy.epsilon_total", "epsilon_total")):
        config = resolve([{"privacy.mechanism": mechanism, key: budget, "rounds": 7}])
        assert account(config.values, config.bind(None).config["privacy.noise"], 7)[reported] == budget


def test_only_a_clip_with_noise_prints_an_epsilon():
    assert "no real guarantee" in ours("laplace", 1.5, 0.5, 10)["statement"]
    strong = ours("central-gaussian", 1, 10, 10)["statement"]
    assert "no real guarantee" not in strong and "added to the sums or removed" in strong and "δ = 1e-05" in strong
    for mechanism in MECHANISMS:
        for none in (ours(mechanism, 0, 0.5, 10), ours(mechanism, 1, 0, 10)):
            assert none["epsilon_per_round"] is None and none["epsilon_total"] is None and "ε" not in none["statement"]


def test_the_total_counts_the_rounds_of_the_most_chosen_client(tiny):
    keys = SMALL | {"rounds": 10, "participation": 0.2}
    result = fr.run("calibrated-sam", tiny, keys | {"privacy.epsilon": 2})
    most = int(trained(result.sim, 10).clients.rounds.max())
    assert 3 <= most < 10
    assert result.privacy["epsilon_total"] == 2 * most
    assert result.privacy["clipping"]["outside_guarantee"] and "outside any guarantee" in result.details()[0]
    json.dumps(result.summary(), allow_nan=False)

    # Each seed has its own cohorts, and so its own noise for one budget.
    table = fr.sweep("calibrated-sam", tiny, keys | {"privacy.epsilon_total": 6}, seeds=4)
    assert set(table["epsilon_total"]) == {6} and table["epsilon_per_round"].nunique() > 1
    assert table["epsilon_per_round"][0] == pytest.approx(6 / most)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"privacy.noise": 1, "privacy.epsilon_total": 1}, "not both"),
        ({"privacy.epsilon": 1, "privacy.epsilon_total": 1}, "not both"),
        ({"privacy.epsilon_total": -1}, "above 0"),
        ({"method": "fedmf", "privacy.epsilon_total": 8}, "privacy.epsilon_total needs a bound"),
        ({"privacy.delta": 1e-6}, "with privacy.mechanism=laplace"),
        ({"privacy.mechanism": "gaussian", "privacy.delta": 0}, "above 0"),
        ({"privacy.mechanism": "gaussian", "privacy.delta": 1}, "at most 0.5"),
        ({"privacy.mechanism": "gauss"}, "one of laplace, gaussian, central-gaussian"),
        ({"privacy.epsilon": 1e38}, "float32 cannot carry"),
        ({"client.negative_weight": 2, "client.loss": "bpr"}, "negative_weight does not apply"),
        ({"method": "local", "privacy.mechanism": "gaussian"}, "does not apply to local"),
    ],
)
def test_a_bad_setting_is_refused(keys, message):
    with pytest.raises(fr.InputError, match=re.escape(message)):
        fr.build(config=keys)


def test_a_budget_in_the_grid_and_a_noise_beside_it_are_refused():
    with pytest.raises(fr.InputError, match="not both"):
        fr.sweep(grid={"privacy.epsilon": [1, 2]}, **{"privacy.noise": 0})
