"""The further metrics and splits, by hand and against ranx."""

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_close, command, trained

import fedjax_rec as fr
from fedjax_rec.evaluation.metrics import Ranks
from fedjax_rec.evaluation.ranking import EXTRA_METRICS, measured


def test_the_further_metrics_by_hand():
    rows = [(u, i, t) for u, own in enumerate(["abcde", "abcde", "abdec"]) for t, i in enumerate(own)]
    data = fr.load(pd.DataFrame(rows, columns=["user", "item", "time"]))  # a is the head, as the first of the commonest
    ranks = Ranks(np.array([0, 0, 1, 2]), np.array([0, 4, 4, 0]), np.array([1.0, 4, 2, 3]), np.array([2.0, 3, 1, 5]))
    lists = np.array([[0, 1], [0, 1], [0, 2]])
    found = measured(data, ranks, lambda k: lists, 2, list(EXTRA_METRICS.values()))[0]
    expected = {"mrr@2": (1 / 2 + 1 / 2 + 0) / 3, "full_mrr@2": (1 / 2 + 1 + 0) / 3, "coverage@2": 3 / 5}
    # The counts 0, 0, 1, 2, 3 have a mean absolute difference of 32/25, and a mean of 6/5.
    expected |= {"gini@2": 32 / 25 / (2 * 6 / 5), "head_recall@2": 1 / 2, "tail_recall@2": 1 / 2}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.fixture(scope="module")
def by_ratio():
    def worst(found):
        return found.full_rank.max()

    keys = {"data.clients": 40, "data.items": 60, "data.split": "ratio", "data.test_share": 0.3, "data.candidates": 20}
    return fr.run(
        "fedmf", config=SMALL | keys | {"eval.k": "5,3", "eval.metrics": ["all", worst], "server.lr": 5}, rounds=5
    )


def test_several_cut_offs_and_a_metric_of_your_own(by_ratio):
    assert by_ratio.config["eval.k"] == [5, 3] and by_ratio.ranks["rank"].max() <= 21
    assert by_ratio.test["worst@5"] == by_ratio.ranks["full_rank"].max() and "val_gini@3" in by_ratio.history
    pure = by_ratio.sim.evaluate(by_ratio.state, by_ratio.data, "test", [5, 3])
    assert {name: by_ratio.test[name] for name in pure} == pytest.approx({name: float(x) for name, x in pure.items()})
    groups = by_ratio.by_activity(bounds=[8])
    assert groups["longest"][0] <= 8 < groups["shortest"][1]
    assert np.average(groups["hr@5"], weights=groups["users"]) == pytest.approx(by_ratio.test["hr@5"])


@pytest.mark.slow
def test_the_ranking_metrics_equal_ranx(by_ratio, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # its compiler lags behind the newest NumPy
    ranx, data = pytest.importorskip("ranx"), by_ratio.data
    scores, known = np.asarray(by_ratio.sim.scores(by_ratio.state, np.arange(data.users))), data.train | data.validation
    run = {str(u): {str(i): float(x) for i, x in enumerate(row) if i not in known[u]} for u, row in enumerate(scores)}
    truth = {str(u): dict.fromkeys(map(str, data.test[u]), 1) for u in range(data.users)}
    names = {"recall@5": "full_hr@5", "ndcg@3": "full_ndcg@3", "mrr@5": "full_mrr@5", "ndcg@20": "full_ndcg@20"}
    theirs = ranx.evaluate(ranx.Qrels(truth), ranx.Run(run), list(names))
    assert {name: by_ratio.test[ours] for name, ours in names.items()} == pytest.approx(theirs)


def log(held_out):
    """Eight moments for training, one for validation and one for the test. The user z comes late."""
    rows = [(user, (user + t) % 12 if t < 8 else held_out(user, t), t) for user in range(4) for t in range(10)]
    return pd.DataFrame([*rows, *(("z", item, 9) for item in range(5))], columns=["user", "item", "time"])


@pytest.mark.parametrize(
    "keys", [{"data.split": "time", "data.test_share": 0.2, "data.validation_share": 0.08}, {"data.split": "ratio"}]
)
def test_a_split_holds_out_the_latest_items_and_training_never_sees_them(keys):
    first, second = (fr.load(log(lambda user, t, s=s: 20 + (s * user + t) % 4), keys) for s in (1, -1))
    assert first.train.sizes[:4].tolist() == [8] * 4 and first.test.sizes[:4].tolist() == [1] * 4
    assert not np.array_equal(first.test.items, second.test.items)
    assert_close(*(trained(fr.build("fedmf", data, SMALL), 2).shared for data in (first, second)), 0)
    assert "4 cold items" in " ".join(first.notes)
    assert ("dropped 1 users" in " ".join(first.notes)) == (keys["data.split"] == "time")


def test_a_time_split_needs_times():
    with pytest.raises(fr.InputError, match="needs times"):
        fr.load("synthetic", {"data.split": "time"})


@pytest.mark.slow
def test_patience_stops_a_run_and_a_callback_sees_every_round(tiny, tmp_path):
    rows, keys = [], SMALL | {"client.lr": 0, "server.lr": 0, "eval.every": 2, "eval.patience": 2}
    result = fr.run("fedmf", tiny, keys, rounds=50, callback=rows.append, out=tmp_path)
    assert [row["round"] for row in rows] == list(range(1, 7)) and "val_hr@10" in rows[1] and result.best_round == 2
    assert result.history["bytes_uploaded"].tolist() == [result.bytes["upload_per_round"] * n for n in range(1, 7)]
    assert result.history["seconds"].is_monotonic_increasing and len(fr.run(out=tmp_path, resume=True).history) == 6


@pytest.mark.parametrize("method", ["fcf", "fedmf", "ease"])
@pytest.mark.slow
def test_lists_for_everyone_and_for_someone_new(tmp_path, method):
    rng = np.random.default_rng(0)
    rows = [(f"u{user}", f"{'ab'[user % 2]}{item}") for user in range(80) for item in rng.permutation(12)[:8]]
    keys = {"fcf": {"model.dim": 2}, "fedmf": SMALL | {"server.lr": 10, "rounds": 30}, "ease": {"ease.l2": 20}}[method]
    result = fr.run(method, pd.DataFrame(rows, columns=["user", "item"]), keys, out=tmp_path / "run")
    assert command("recommend", tmp_path / "run", "--all", "-k", 3, "--out", tmp_path / "all.csv").returncode == 0
    lists = pd.read_csv(tmp_path / "all.csv")
    assert list(lists) == ["user", "rank", "item", "score"] and len(lists) == 240
    assert lists[lists["user"] == "u7"]["item"].tolist() == result.recommend("u7", 3)["item"].tolist()
    assert len(result.recommend(k=99)) == 80 * 16
    new = result.recommend(items=["b1", "b2", "b3"], k=4)["item"]
    assert new.str.startswith("b").all() and not new.isin(["b1", "b2", "b3"]).any()
    assert "No item 'c'" in command("recommend", tmp_path / "run", "--items", "b1, c").stderr
    assert "already exists" in command("recommend", tmp_path / "run", "--all", "--out", tmp_path / "all.csv").stderr


DAYS = pd.DataFrame(
    [("old", f"i{day}", day) for day in range(1, 10)]
    + [("idle", f"i{day}", day) for day in range(1, 7)]
    + [("late", f"i{day}", day) for day in range(5, 10)],
    columns=["user", "item", "time"],
)


@pytest.mark.parametrize("dated", [False, True])
def test_a_time_split_takes_its_moments_counts_only_the_past_and_says_who_is_tested(dated):
    moments = ["2024-01-07T00:00:00", "2024-01-09T00:00:00"] if dated else ["7", "9"]
    frame = DAYS.assign(time=[f"2024-01-{day:02}" for day in DAYS["time"]]) if dated else DAYS
    keys = {"data.split": "time", "data.validation_from": moments[0], "data.test_from": moments[1]}
    result = fr.run("popularity", frame, keys)
    assert result.data.user_ids.tolist() == ["idle", "old"]  # "late" has five items, but only two in the past
    assert "test of 1 users" in result.title() and fr.sweep("popularity", frame, keys)["evaluated_users"][0] == 1
    assert f"from {moments[0]} and the test from {moments[1]}; 3 of the 6 held-out" in repr(result)
    with pytest.raises(fr.InputError, match=r"data\.test_from must be a"):
        fr.load(frame, keys | {"data.test_from": "soon"})
    with pytest.raises(fr.InputError, match="leave a part empty"):
        fr.load(frame, keys | {"data.test_from": moments[0]})
