"""Presets on data that they were not tuned on: small, or dominated by a few items."""

import numpy as np
import pandas as pd
import pytest
from helpers import NEXT_ITEM, every_method, needs

import fedjax_rec as fr
from fedjax_rec.config import resolve


@every_method()
@pytest.mark.parametrize(("users", "items"), [(30, 1000), (500, 20), (300, 200)])
def test_no_method_diverges_on_small_data(method, users, items):
    brief = {"rounds": 30} if method in NEXT_ITEM else {}  # Adam's rate does not depend on the size
    result = fr.run(method, config={"data.clients": users, "data.items": items} | needs(method) | brief)
    assert result.status == "ok" and result.history["loss"].iloc[-1] <= 1.001 * result.history["loss"].iloc[0]


def test_a_presets_rate_falls_on_small_data_and_a_given_rate_stands(tiny):
    def rates(keys):
        hyper = fr.build("fedmf", tiny, keys).hyper
        return [float(hyper[key]) for key in ("server.lr", "server.weight_decay")]

    assert rates({}) == pytest.approx([100 * 13 / 500, 1e-4 * 500 / 13], rel=0.01)
    assert rates({"server.lr": 100}) == pytest.approx([100, 1e-4])


@pytest.mark.slow
@pytest.mark.parametrize(("users", "items", "power"), [(1000, 200, 1.3), (400, 1500, 1.6), (2000, 60, 2.0)])
def test_the_default_keeps_up_with_popularity_where_a_few_items_dominate(users, items, power):
    rng, weights = np.random.default_rng(7), np.arange(1, items + 1) ** -power
    chances = weights / weights.sum()
    rows = [(user, item) for user in range(users) for item in rng.choice(items, rng.integers(5, 15), False, chances)]
    result = fr.run(data=pd.DataFrame(rows, columns=["user", "item"]))
    assert result.test["full_ndcg@10"] > 0.95 * result.baselines["popularity"]["full_ndcg@10"]


@pytest.mark.parametrize("preset", ["tuned", "paper"])
@pytest.mark.parametrize("method", [name for name in fr.methods.METHODS if name != "gfcf"])  # which only converges
def test_a_method_of_few_rounds_is_validated_in_each(method, preset):
    config = resolve([{"method": method, "preset": preset}])
    assert config["eval.every"] == 1 or not 1 < config["rounds"] <= 20
