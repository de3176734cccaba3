import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, trained, user_scores
from scipy import stats

import fedjax_rec as fr
from fedjax_rec.data.candidates import candidates
from fedjax_rec.engine.scores.scorer import count_ahead
from fedjax_rec.evaluation.evaluation_set import EvaluationSet
from fedjax_rec.evaluation.evaluator import Evaluator
from fedjax_rec.evaluation.metrics import Ranks
from fedjax_rec.evaluation.ranking import measured


@pytest.fixture(scope="module")
def data():
    return fr.load("synthetic", {"data.clients": 301, "data.items": 200})


def ahead(scores, held_out, known, rivals):
    lists = (jnp.array(x) for x in (scores, held_out, known, rivals))
    return [x.tolist() for x in count_ahead(*lists, len(held_out))]


def test_ranks_by_hand():
    scores = [9.0, 5.0, 5.0, 7.0, 1.0, 8.0]
    # Item 1 is held out and item 0 known. Item 2 ties with it and wins; 6 is padding.
    assert ahead(scores, [1], [0, 6], [2, 4, 6]) == [[1], [3]]
    assert ahead(scores, [1, 3], [0, 6], [2, 5, 6]) == [[2, 1], [2, 1]]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", [0, 2])
def test_a_non_finite_score_is_never_a_hit(tiny, bad, where):
    class Scores(fr.methods.Popularity):
        def score(self, params):
            return params["scores"]

    sim = fr.build(Scores, tiny)
    state = trained(sim, 0)
    state = state.replace(shared={"scores": state.shared["scores"].at[where].set(bad)})
    ranks = Evaluator(sim, EvaluationSet.of(tiny, "test"))(sim, state)
    assert np.isinf(ranks.sampled).all() and np.isinf(ranks.full).all()


def test_metrics_by_hand():
    ranks = Ranks(np.arange(4), np.zeros(4), np.array([1, 3, 10, 11]), np.array([1, 7, 11, np.inf]))
    expected = {
        "hr@10": 3 / 4,
        "ndcg@10": (1 + 1 / 2 + 1 / np.log2(11)) / 4,
        "full_hr@10": 1 / 2,
        "full_ndcg@10": 1 / 3,
    }
    assert ranks.means(10) == pytest.approx(expected)
    assert measured(None, ranks, None, 10, ())[1]["hr@10"] == pytest.approx(0.25)


def ranks_by_brute_force(exam, scores):
    for user, rivals in zip(exam.users, exam.candidates, strict=True):
        score, [item] = scores(user), exam.held_out[user]
        known = [*exam.data.train[user], *exam.also_known[user]]
        yield (
            (score[rivals[rivals < len(score)]] >= score[item]).sum() + 1,
            (np.delete(score, known) >= score[item]).sum(),
        )


@pytest.mark.parametrize("part", ["validation", "test"])
def test_chunked_ranks_and_popularity_equal_brute_force(data, part):
    sim = fr.build("fedmf", data, SMALL | {"engine.classes": 2, "eval.table": "local"}, participation=0.5)
    state, exam, counts = (
        trained(sim, 2),
        EvaluationSet.of(data, part),
        np.bincount(data.train.items, minlength=data.items),
    )
    for ranks, scores in (
        (Evaluator(sim, exam)(sim, state), lambda user: user_scores(sim, state, user)),
        (exam.popularity(), lambda _: counts),
    ):
        assert list(zip(ranks.sampled, ranks.full, strict=True)) == list(ranks_by_brute_force(exam, scores))


@pytest.mark.parametrize("value", [0.0, 1.0, np.nan])
def test_a_constant_or_nan_model_scores_no_hits(data, value):
    sim = fr.build("fedmf", data, SMALL | {"eval.table": "server"})
    state = trained(sim, 0)
    state = state.replace(shared={"Q": state.shared["Q"] * 0 + value})
    assert set(fr.evaluate(sim, state, data, "test").values()) == {0}


def test_candidates_are_distinct_untouched_and_uniform(data):
    table, places = candidates(data, "test", np.arange(data.users)), []
    for user, row in enumerate(table):
        free = np.setdiff1d(np.arange(data.items), data.touched[user])
        row = row[row < data.items]
        assert len(set(row)) == len(row) == min(99, len(free)) and set(row) <= set(free)
        places.extend((np.searchsorted(free, row) + np.random.default_rng(user).random(len(row))) / len(free))
    assert stats.kstest(places, "uniform").pvalue > 0.01
    assert np.array_equal(candidates(data, "test", np.array([7, 300])), table[[7, 300]])
    assert not np.array_equal(candidates(data, "validation", np.arange(data.users)), table)


def test_a_nearly_full_user_gets_only_true_candidates(tiny):
    user = tiny.touched.sizes.argmax()
    [row] = candidates(tiny, "test", np.array([user]))
    assert sorted([*row[row < tiny.items], *tiny.touched[user]]) == list(range(30))
