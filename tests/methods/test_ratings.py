"""`data.feedback=ratings`: its three methods against NumPy twins, its metrics, and its baseline."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_close, command, mostly_slow, parameters, rated, small, trained
from twin import Optimizer

import fedjax_rec as fr

ONE_BATCH = SMALL | {"model.init_scale": 0.3}


@pytest.fixture(scope="module")
def data(tiny):
    return rated(tiny)


def start(method, data, keys):
    """A simulator, its first state, those parameters in NumPy, and the dense training ratings."""
    sim = fr.build(method, data, keys)
    state = sim.init(jax.random.key(1))
    R = np.zeros((data.users, data.items))
    R[data.train.owners(), data.train.items] = data.ratings_of(data.train)
    return sim, state, jax.tree.map(lambda x: np.array(x, float), parameters(sim, state)), R


def test_fedmf_matches_its_twin(data):
    sim, state, x, R = start("fedmf", data, ONE_BATCH)
    config, last = sim.plan.config, np.eye(4)[-1]
    server = Optimizer("adam", config["server.lr"], config["server.weight_decay"])
    for _ in range(3):
        total = 0
        for user, ratings in enumerate(R):
            Q, p, own = x["Q"], x["p"][user], ratings > 0
            for _ in range(config["client.epochs"]):
                slopes = 2 * own * (3 + Q @ p + Q[:, -1] + p[-1] - ratings) / own.sum()
                of_p = slopes @ (Q + last) + config["private.weight_decay"] * p
                Q, p = Q - config["client.lr"] * np.outer(slopes, p + last), p - config["client.lr"] * of_p
            x["p"][user], total = p, total + own.sum() * (Q - x["Q"])
        x["Q"] = server.step(x["Q"], -total / (R > 0).sum())
        state, _ = sim.round(state, {})
    assert_close(parameters(sim, state), x, 2e-4)


def test_ials_is_alternating_ridge_regression(data):
    sim, state, x, R = start("ials", data, ONE_BATCH | {"als.l2": 0.5, "als.l2_count": 0.1, "als.steps": 12})

    def solved(others, targets):
        rows = np.column_stack([others[:, :-1], np.ones(len(others))])
        penalty = np.diag([0.5 + 0.1 * len(rows)] * 4 + [5])
        return np.linalg.solve(rows.T @ rows + penalty, rows.T @ (targets - 3 - x["mean"] - others[:, -1]))

    for _ in range(3):
        x["p"] = np.array([solved(x["Q"][r > 0], r[r > 0]) for r in R])
        x["Q"] = np.array([solved(x["p"][r > 0], r[r > 0]) for r in R.T])
        x["mean"] = R[R > 0].mean() - 3
        state, _ = sim.round(state, {})
    assert_close(parameters(sim, state), x, 1e-3)


@pytest.mark.parametrize("decoys", mostly_slow([0, 1, 3]))
def test_fedrec_matches_its_twin(data, decoys):
    sim, state, x, R = start("fedrec", data, small("fedrec") | {"participation": 1.0, "client.decoys": decoys})
    for round in range(2):
        rate, sums, senders = 0.2 * 0.9**round, 0, 0
        for user, ratings in enumerate(R):
            Q, p, own = x["Q"], x["p"][user], ratings > 0
            client = sim.inspect(state, user).client
            sent = np.isin(np.arange(data.items), client.ids)
            assert sent.sum() == len(client.ids) == min((1 + decoys) * own.sum(), data.items) and sent[own].all()
            assert np.array_equal(client.ratings, ratings[client.ids])
            scratch = p
            for _ in range(2):
                scratch = scratch + rate * ((ratings - Q @ scratch)[own] @ Q[own] / own.sum() - 0.001 * scratch)
            errors = sent * (
                np.where(own, ratings, np.clip(Q @ scratch, 1, 5) if round else ratings[own].mean()) - Q @ p
            )
            sums, senders = sums + sent[:, None] * (np.outer(errors, p) - 0.001 * Q), senders + sent
            x["p"][user] = p + rate * (errors @ Q / sent.sum() - 0.001 * p)
        x["Q"] = x["Q"] + rate * sums / np.maximum(senders, 1)[:, None]
        state, _ = sim.round(state, {})
    assert_close(parameters(sim, state), x, 2e-4)


@pytest.mark.parametrize("method", mostly_slow(["fedmf", "ials", "fedrec"], "fedmf"))
def test_a_held_out_rating_never_reaches_training(data, method):
    changed = replace(data, ratings=np.where(np.isin(data.touched.pairs(), data.train.pairs()), data.ratings, 77))
    first, second = (trained(fr.build(method, x, SMALL), 3) for x in (data, changed))
    assert jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.mark.parametrize("method", mostly_slow(["fedmf", "ials", "fedrec"]))
def test_the_scale_of_the_ratings_scales_the_error_and_nothing_else(data, method):
    stars, points = (fr.run(method, x, SMALL, rounds=4) for x in (data, replace(data, ratings=25 * data.ratings - 75)))
    assert points.test["rmse"] == pytest.approx(25 * stars.test["rmse"], rel=1e-3)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    keys = {"data.clients": 150, "data.items": 40, "data.feedback": "ratings", "data.split": "ratio"}
    keys |= SMALL | {"data.user_features": "synthetic", "server.lr": 0.3, "eval.every": 1}
    out = tmp_path_factory.mktemp("rated")
    return fr.run("fedmf", config=keys, rounds=12, out=out), out


def test_rmse_and_mae_are_over_the_clipped_predictions_of_the_round_with_the_lowest(result):
    result, folder = result
    data, test = result.data, result.data.test
    scores = np.asarray(result.sim.scores(result.state, np.arange(data.users)))
    errors = scores[test.owners(), test.items].clip(1, 5) - data.ratings_of(test)
    expected = {"rmse": np.sqrt((errors**2).mean()), "mae": np.abs(errors).mean()}
    for found in (result.test, result.sim.evaluate(result.state, data, "test"), fr.load_run(folder).test):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert result.best_round == result.history["val_rmse"].idxmin() + 1 != result.history["val_rmse"].idxmax() + 1
    assert fr.load_run(folder).ranks.equals(result.ranks) and "biases' test" in repr(result)

    # The standard error is that of resampling users.
    by_user = pd.Series(errors**2).groupby(test.owners()).agg(["sum", "count"]).to_numpy()
    draws = by_user[np.random.default_rng(0).integers(data.users, size=(2000, data.users))].sum(axis=1)
    assert result.standard_error["rmse"] == pytest.approx(np.sqrt(draws[:, 0] / draws[:, 1]).std(), rel=0.1)


def test_the_baseline_is_a_ridge_regression_on_the_user_and_the_item(result):
    result, _ = result
    data = result.data

    def design(lists):
        return np.hstack([np.eye(data.users)[lists.owners()], np.eye(data.items)[lists.items]])

    X, ratings = design(data.train), data.ratings_of(data.train)
    biases = np.linalg.solve(X.T @ X + 5 * np.eye(X.shape[1]), X.T @ (ratings - ratings.mean()))
    errors = (ratings.mean() + design(data.test) @ biases).clip(1, 5) - data.ratings_of(data.test)
    assert result.baselines["biases"]["rmse"] == pytest.approx(np.sqrt((errors**2).mean()), rel=1e-3)


def test_a_groups_rmse_is_over_its_own_ratings(result):
    result, folder = result
    region = result.data.user_features.columns[0]
    regions = pd.Series(np.array(region.labels)[region.values.indices], result.data.user_ids)
    ranks = result.ranks
    expected = ((ranks["prediction"] - ranks["rating"]) ** 2).groupby(ranks["user"].map(regions)).mean() ** 0.5
    for table in (result.by_group("region"), fr.load_sweep(folder).by_group("region")):
        assert table.set_index("group")["rmse"].to_dict() == pytest.approx(expected.to_dict(), rel=1e-5)
    cells = fr.report(folder, metrics=["rmse"], by="region").cells
    assert cells.loc["fedmf", ("synthetic", "RMSE, region=east")].value == pytest.approx(expected["east"], rel=1e-5)
    assert list(cells.index) == ["fedmf", "biases"]


def test_someone_new_gives_ratings(result):
    result, folder = result
    high, low = (result.recommend(items=dict.fromkeys("1234", stars))["score"].mean() for stars in (5, 1))
    assert high > low + 1
    for items, message in ((["1"], "give each item's"), ({"1": 9}, "at most 5"), ({"1": "good"}, "finite number")):
        with pytest.raises(fr.InputError, match=message):
            result.recommend(items=items)
    done = command("recommend", folder, "--items", "1=5,2=5,3=5,4=5", "-k", "1")
    assert f"{result.recommend(items=dict.fromkeys('1234', 5))['score'][0]:.4f}" in done.stdout


def test_a_sweep_a_report_and_a_tuning_take_the_lowest_error(data, tmp_path):
    keys = SMALL | {"rounds": 3}
    table = fr.sweep("fedmf", data, keys, grid={"server.lr": [0.02, 3.0]}, out=tmp_path / "sweep")
    assert table["validation"][0] < table["validation"][1] and table.best() == {"server.lr": 0.02}
    assert "biases rmse" in table.report() and fr.report(table, best=True).runs["server.lr"].tolist() == [0.02]
    assert fr.tune("fedmf", data, keys, space={"server.lr": [3.0, 0.02]}, trials=2, seeds=1).best == table.best()


def test_a_folder_refuses_other_ratings(data, tmp_path):
    fr.run("fedmf", data, SMALL, rounds=1, out=tmp_path)
    with pytest.raises(fr.InputError, match=r"not the run in .* ratings"):
        fr.run("fedmf", replace(data, ratings=6 - data.ratings), SMALL, rounds=2, out=tmp_path, resume=True)


def test_a_users_subclass_of_fedmf_trains_on_ratings_too(data):
    class Mine(fr.methods.FedMF):
        def measure(self, params, client):
            return {"stars": client.ratings.sum()}

    mine, ours = (fr.run(method, data, SMALL, rounds=2) for method in (Mine, "fedmf"))
    assert mine.test == pytest.approx(ours.test)
    assert mine.history["stars"][0] == pytest.approx(data.ratings_of(data.train).sum() / data.users)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "fedrec"}, "Set data.feedback=ratings"),
        ({"method": "fcf", "data.feedback": "ratings"}, "fcf does not take data.feedback=ratings"),
        ({"method": "fedmf", "eval.select": "rmse"}, "needs data.feedback=ratings"),
        ({"method": "fedmf", "data.feedback": "ratings", "client.negatives": 2}, "does not apply"),
    ],
)
def test_keys_that_do_not_suit_the_feedback_are_refused(keys, message):
    with pytest.raises(fr.InputError, match=message):
        fr.run(config=keys)
