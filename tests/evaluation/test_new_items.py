"""`data.split=new-items`, `eval.items=new`, and results by group."""

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, command, mostly_slow
from scipy import stats

import fedjax_rec as fr
from fedjax_rec.evaluation.evaluation_set import EvaluationSet

KEYS = {"data.clients": 120, "data.items": 200, "data.split": "new-items", "data.candidates": 8}
KEYS |= {"data.item_features": "synthetic", "data.user_features": "synthetic"}


@pytest.fixture(scope="module")
def data():
    return fr.load("synthetic", KEYS)


def test_the_split_holds_out_whole_items(data):
    train, validation, test = (set(part.items) for part in (data.train, data.validation, data.test))
    assert not (train & validation or train & test or validation & test)
    assert 15 < len(validation) <= 20 and 15 < len(test) <= 20 and data.train.sizes.min() >= 5


@pytest.mark.parametrize("method", mostly_slow(["fedfm", "content", "fedncf"], "content"))
def test_only_the_parts_own_new_items_are_ranked(data, method):
    def listed(ranking):
        return np.isin(ranking.top, data.test.items).mean()

    result = fr.run(method, data, (SMALL if method != "content" else {}) | {"eval.metrics": [listed]}, rounds=2)
    scores = np.asarray(result.sim.scores(result.state, np.arange(data.users)))
    part = EvaluationSet.of(data, "test", ranked="new")
    ranks = result.test_ranks
    for user, candidates in zip(part.users, part.candidates, strict=True):
        own = data.test[user]
        others = np.setdiff1d(data.test.items, own)
        ahead = np.sort([(scores[user, others] >= scores[user, item] - 1e-6).sum() for item in own])
        assert ranks.full[ranks.users == user].tolist() == (ahead + 1 + np.arange(len(own))).tolist()
        assert len(set(candidates) & set(others)) == 8
    assert result.test["listed@10"] == 1 and result.validation["listed@10"] == 0
    for found in (result.sim.evaluate(result.state, data, "test"), fr.evaluate(result.sim, result.state, data, "test")):
        assert found == pytest.approx({name: result.test[name] for name in found}, abs=1e-5)


def test_without_new_items_it_is_refused(tiny):
    with pytest.raises(fr.InputError, match=r"Set data\.split=new-items"):
        fr.run("fedmf", tiny, {"eval.items": "new"})


def test_a_report_does_not_set_new_items_beside_the_catalogue(data):
    table = fr.sweep("content", data, grid={"eval.items": ["new", "all"]})
    assert table.summary()["best"].all()
    with pytest.raises(fr.InputError, match="on new items"):
        fr.report(table)


def test_a_group_has_its_users_mean_and_welchs_test(tmp_path):
    users = pd.DataFrame({"user": range(110), "plan": ["=free", "paid"] * 55, "age": np.arange(110) % 50})
    result = fr.run("popularity", config=KEYS | {"data.split": "last", "data.user_features": users}, out=tmp_path)
    hits = (result.ranks["full_rank"] <= 10).astype(float)
    plans = result.ranks["user"].astype(int).map(users["plan"]).fillna("(unknown)")
    table = result.by_group("plan", "full_hr@10").set_index("group")
    assert table["full_hr@10"].to_dict() == pytest.approx(hits.groupby(plans).mean().to_dict())
    tests = {x: stats.ttest_ind(hits[plans == x], hits[plans != x], equal_var=False).pvalue for x in table.index}
    assert table["p"].min() == pytest.approx(min(3 * min(tests.values()), 1))
    assert result.by_group("age", bounds=[19])["group"].tolist() == ["0 to 19", "20 to 49", "(unknown)"]
    pd.testing.assert_frame_equal(fr.load_run(tmp_path).by_group("age"), result.by_group("age"))
    assert "plan==free" in command("report", tmp_path, "--by", "plan").stdout
    with pytest.raises(fr.InputError, match="Did you mean 'plan'"):
        result.by_group("plans")


def test_groups_need_the_users_features(tiny):
    with pytest.raises(fr.InputError, match=r"data\.user_features"):
        fr.run("popularity", tiny).by_group("age")
