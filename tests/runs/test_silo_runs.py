"""What is done with a run, on silos."""

import numpy as np
import pytest
from helpers import SMALL, assert_close, parameters

import fedjax_rec as fr

KEYS = SMALL | {"method": "calibrated-sam", "data.silos": 3, "data.silo_alpha": 1, "client.batch_size": 16, "rounds": 2}


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("silos") / "run"
    return fr.run(data=tiny, config=KEYS | {"eval.every": 1}, out=out), out


def test_the_silos_metrics_add_up_to_the_test_and_the_worst_is_named(run):
    result, _ = run
    table = result.by_silo()
    assert list(table["users"]) == list(np.bincount(result.data.silo_of))
    assert np.average(table["ndcg@10"], weights=table["users"]) == pytest.approx(result.test["ndcg@10"])
    assert f"The worst is silo {table['silo'][table['full_ndcg@10'].idxmin()]!r}" in " ".join(result.notes())


def test_a_stored_run_has_its_partition_and_goes_on(run, tiny):
    result, out = run
    loaded = fr.load_run(out)
    assert np.array_equal(loaded.data.silo_of, result.data.silo_of)
    assert_close(parameters(loaded.sim, loaded.state), parameters(result.sim, result.state), 0)
    whole = fr.run(data=tiny, config=KEYS | {"eval.every": 1, "rounds": 4})
    assert_close(fr.run(out=out, resume=True, rounds=4).history["loss"].to_numpy(), whole.history["loss"].to_numpy())


@pytest.mark.slow
def test_lists_follow_the_whole_history_and_the_silos_buffer(run):
    result, _ = run
    everyone = result.recommender.for_everyone(2)
    user = result.data.user_ids[np.argmin(result.data.train.sizes)]
    alone = fr.load_run(run[1]).recommend(user, 30) if fr.load_run(run[1]).best_round == result.best_round else None
    own = everyone[everyone["user"] == user]
    assert alone is None or list(alone["item"][:2]) == list(own["item"])
    sim, state = result.recommender.everyone
    silo = result.sim.private(result.state)
    number = list(result.data.user_ids).index(user)
    at = result.data.silo_of[number]
    A = np.zeros((result.data.items, 2))
    history = result.data.as_clients.train[at]
    A[history] = silo["A"][at, : len(history)]
    expected = (result.state.shared["Q"] + A @ silo["B"][at]) @ sim.private(state)["p"][number] + result.state.shared[
        "prior"
    ]
    assert_close(own["score"].to_numpy(), expected[np.searchsorted(result.data.item_ids, own["item"])], 1e-4)
    assert len(result.recommend(items=["i01", "i02"], k=3)) == 3


@pytest.mark.slow
def test_forgetting_and_a_warm_start_keep_the_silos(run):
    result, _ = run
    data = result.data
    smallest = data.user_ids[data.silo_of == np.bincount(data.silo_of).argmin()]
    for strategy in ("exact", "warm"):
        after = fr.forget(result, smallest, strategy)
        assert after.status == "ok" and set(after.history["cohort"]) == {2} and len(after.by_silo()) == 2
    still = fr.run(data=data, config=KEYS | {"client.lr": 0, "buffer.lr": 0, "rounds": 1}, init=result)
    assert_close(still.sim.private(still.state), result.sim.private(result.state))
    alone = fr.run("fedmf", data, SMALL | {"data.silos": 1, "client.lr": 0, "rounds": 1}, init=result)
    assert_close(alone.sim.private(alone.state)["p"], result.sim.private(result.state)["p"])


@pytest.mark.slow
def test_skew_and_gamma_are_measured_for_each_silo(tiny):
    report = fr.skew(data=tiny, config=KEYS | {"rounds": 3})
    assert list(report.clients["user"]) == ["0", "1", "2"] * 3 and (report.clients["skew"] > 0).all()
    assert list(report.table["gamma_count"]) == [0, 3, 3] and report.contraction["eta"] > 0


@pytest.mark.slow
def test_the_dial_can_be_swept_beside_a_centralised_reference_and_a_run_can_be_tuned(tiny):
    settings = {"fedmf": SMALL | {"method": "fedmf"}, "popularity": {"method": "popularity"}}
    table = fr.sweep(
        data=tiny, config={"data.silos": 3, "rounds": 2}, settings=settings, grid={"data.silo_alpha": [0.1, 9]}
    )
    scores = table.groupby("name")["ndcg@10"].nunique()
    assert (scores["fedmf"], scores["popularity"]) == (2, 1)
    tuning = fr.tune("fedmf", tiny, SMALL | {"data.silos": 3, "rounds": 2}, trials=2, seeds=1)
    assert set(tuning.results["status"]) == {"ok"}


def test_a_subclass_of_fedmf_runs_as_written(tiny, caplog):
    class Biased(fr.methods.FedMF):
        def parameters(self):
            return super().parameters() | {"b": fr.Parameter(shared=True, rows="all")}

        def score(self, params):
            return super().score(params) + params["b"]

    result = fr.run(Biased, tiny, SMALL | {"data.silos": 3}, rounds=1)
    assert (
        result.config["client.optimizer"] == "adam" and np.abs(result.state.shared["b"]).min() > 0 and not caplog.text
    )
