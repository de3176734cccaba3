"""ε under secret Poisson sampling, and the cohorts and samplers that have none."""

import subprocess
import sys

import dp_accounting
import pytest
from helpers import SMALL

import fedjax_rec as fr
from fedjax_rec.config import privacy_of, resolve
from fedjax_rec.noise.amplification import RenyiSampledGaussian, SampledGaussian
from fedjax_rec.noise.mechanisms import CentralGaussian

CENTRAL = {"method": "fedmf", "privacy.mechanism": "central-gaussian", "privacy.clip": 0.5, "participation": 0.1}
POISSON = CENTRAL | {"cohort.rule": "poisson", "rounds": 30}


def privacy(keys, rounds=30):
    config = resolve([keys])
    return privacy_of(config, config.bind(None), rounds)


def test_it_is_that_of_dp_fedavg_and_says_what_it_assumes():
    found = privacy(POISSON | {"privacy.noise": 1})
    assert found["epsilon_total"] == pytest.approx(1.30, abs=0.005) and found["sampling"] == 0.1
    assert "secret sampling and a fixed denominator" in found["statement"]


def oracle(accountant, chance, noise, rounds, delta):
    event = dp_accounting.PoissonSampledDpEvent(chance, dp_accounting.GaussianDpEvent(noise))
    return accountant.compose(event, rounds).get_epsilon(delta)


@pytest.mark.parametrize(
    "case",
    [(0.1, 2, 30, 1e-5), (0.01, 1, 300, 1e-7), (0.5, 0.8, 4, 1e-5), (0.9, 20, 10, 1e-3), (0.02, 0.6, 2000, 1e-6)],
)
def test_both_accountants_agree_with_dp_accounting(case):
    chance, noise, rounds, delta = case
    true = oracle(dp_accounting.pld.PLDAccountant(value_discretization_interval=2e-4), *case)
    assert true * 0.9995 <= SampledGaussian(chance).epsilon(1 / noise, rounds, delta) <= true * 1.01
    loose = min(oracle(dp_accounting.rdp.RdpAccountant(), *case), CentralGaussian({}).epsilon(1 / noise, rounds, delta))
    assert RenyiSampledGaussian(chance).epsilon(1 / noise, rounds, delta) == pytest.approx(loose, rel=1e-9)


@pytest.mark.parametrize(
    "case", [(0.1, 2, 30, 1e-25), (0.001, 0.3, 5, 1e-5), (0.1, 0.01, 30, 1e-5), (0.1, 1e6, 3, 1e-5)]
)
def test_where_rounding_denies_the_tight_bound_the_loose_one_stands(case):
    chance, noise, rounds, delta = case
    found = SampledGaussian(chance).epsilon(1 / noise, rounds, delta)
    assert 0 <= found <= oracle(dp_accounting.rdp.RdpAccountant(), *case) * (1 + 1e-9)


@pytest.mark.parametrize("budget", [0.05, 1.23456789, 300])
def test_a_budget_is_never_passed(budget):
    assert 0.999 * budget <= privacy(POISSON | {"privacy.epsilon_total": budget})["epsilon_total"] <= budget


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
sys.exit("prv_accountant" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
