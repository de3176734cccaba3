"""ε under secret Poisson sampling, and the cohorts and samplers that have none."""

import subprocess
import sys

import pytest
from helpers import SMALL

import fedjax_rec as fr
from fedjax_rec.config import privacy_of, resolve

CENTRAL = {"method": "fedmf", "privacy.mechanism": "central-gaussian", "privacy.clip": 0.5, "participation": 0.1}
POISSON = CENTRAL | {"cohort.rule": "poisson", "rounds": 30}


def privacy(keys, rounds=30):
    config = resolve([keys])
    return privacy_of(config, config.bind(None), rounds)


def test_it_is_that_of_dp_fedavg_and_says_what_it_assumes():
    found = privacy(POISSON | {"privacy.noise": 1})
    assert found["epsilon_total"] == pytest.approx(1.46, abs=0.005) and found["sampling"] == 0.1
    assert "secret sampling and a fixed denominator" in found["statement"]


def test_a_budget_is_spent_whole():
    assert privacy(POISSON | {"privacy.epsilon_total": 1})["epsilon_total"] == pytest.approx(1, rel=1e-8)


@pytest.mark.parametrize(
    "keys",
    [
        {"participation": 1.0},
        {"server.rule": "buffered"},
        {"server.rule": "median-of-means"},
        {"privacy.mechanism": "gaussian"},
    ],
)
def test_nothing_is_amplified_where_the_server_knows_who_took_part(keys):
    keys = POISSON | {"privacy.noise": 1} | keys
    assert privacy(keys)["epsilon_total"] == privacy(keys | {"cohort.rule": "uniform"})["epsilon_total"]


class Silent(fr.Cohort):
    def choose(self, clients):
        return clients.number


class Nosy(fr.cohorts.Loss):
    keeps_guarantee = True


class Own(fr.cohorts.Poisson):
    pass


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"cohort.rule": "loss"}, "each client's loss outside the noise"),
        ({"cohort.rule": "cluster"}, "each client's p outside the noise"),
        ({"cohort.rule": Nosy}, "each client's loss outside the noise"),
        ({"client.sampler": "popularity"}, "each client's items outside the noise"),
        ({"cohort.rule": Silent}, "Silent does not set keeps_guarantee"),
        ({"cohort.rule": Own}, "Own does not set keeps_guarantee"),
    ],
)
def test_what_reads_clients_outside_the_noise_has_no_epsilon(keys, cause):
    found = privacy(POISSON | {"privacy.noise": 1} | keys)
    assert found["epsilon_total"] is None and cause in found["statement"]


@pytest.mark.slow
def test_a_rule_with_priorities_has_its_budget_for_every_round(tiny):
    class Vouched(Silent):
        keeps_guarantee = True

    result = fr.run(data=tiny, config=CENTRAL | SMALL | {"cohort.rule": Vouched, "privacy.epsilon_total": 2}, rounds=8)
    assert (result.privacy["epsilon_total"], result.privacy["most_rounds"]) == (2, 8)


@pytest.mark.slow
def test_the_attacks_lower_bound_is_below_it_and_far_above_without_sampling(tiny):
    keys = POISSON | SMALL | {"privacy.noise": 1, "audit.rounds": 1}
    poisson, uniform = fr.privacy.audit(data=tiny, config=keys, grid={"cohort.rule": ["poisson", "uniform"]}).table.iloc
    assert 0.5 < poisson["epsilon_lower"] < poisson["epsilon_total"] < 1.5
    assert 1.5 < uniform["epsilon_lower"] < uniform["epsilon_total"]


def test_the_accountant_is_imported_only_when_it_is_needed():
    program = f"""
import sys
import fedjax_rec.cli.main
from fedjax_rec.config import privacy_of, resolve
config = resolve([{CENTRAL | {"privacy.noise": 1}}])
privacy_of(config, config.bind(None), 3)
sys.exit("dp_accounting" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
