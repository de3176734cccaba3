"""`eval.context`: what a client holds at the test."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_close
from twin_sequences import SCORES

import fedjax_rec as fr

KEYS = {"model.dim": 4, "sequence.window": 6, "sequence.negatives": 5, "rounds": 4, "eval.every": 4}


@pytest.mark.parametrize(("context", "unseen"), [("train", 2), ("validation", 1)])
def test_the_test_reads_the_history_up_to_its_context(frame, tiny, context, unseen):
    result = fr.run("fpmc", tiny, KEYS | {"eval.context": context})
    params = jax.tree.map(lambda x: np.asarray(x, float), result.state.shared)
    ranks = []
    for _, rows in frame.groupby("user"):
        items = np.searchsorted(tiny.item_ids, rows["item"])
        scores = SCORES["fpmc"](params, items[:-unseen][-6:], KEYS)
        ranks.append(1 + (np.delete(scores, items) >= scores[items[-1]]).sum())
    assert result.ranks["full_rank"].tolist() == ranks
    assert fr.evaluate(result.sim, result.state, tiny, "test") == pytest.approx(result.test)


def test_neither_the_context_nor_the_held_out_items_times_reach_training(frame, tiny):
    last_two = frame.groupby("user").cumcount(ascending=False) < 2
    swapped = frame.assign(time=frame["time"].mask(last_two, 1000 - frame["time"]))
    runs = [
        fr.run("fpmc", tiny, KEYS),
        fr.run("fpmc", tiny, KEYS | {"eval.context": "train"}),
        fr.run("fpmc", swapped, KEYS),
    ]
    assert runs[2].data.test.items.tolist() == tiny.validation.items.tolist()
    for other in runs[1:]:
        assert_close(other.state.shared, runs[0].state.shared, 0)
    assert runs[0].validation == runs[1].validation and runs[0].baselines == runs[1].baselines


def test_the_test_item_is_no_input(tiny):
    result = fr.run("fpmc", tiny, KEYS | {"eval.metrics": "coverage", "eval.k": 2})
    rows = [(u, i) for u in range(tiny.users) for i in tiny.touched[u]]
    context = fr.data.with_validation(tiny)
    held = {(u, i) for u in range(tiny.users) for i in context.train[u]}
    assert set(rows) - held == set(enumerate(tiny.test.items))
    assert 0 < result.test["coverage@2"] <= 1


@pytest.mark.slow
def test_a_method_with_a_vector_learns_it_anew_as_for_a_list(frame, tiny):
    keys = SMALL | {"rounds": 3, "als.shrink": 1, "als.popularity": 0}
    result = fr.run("fcf", tiny, keys | {"eval.context": "validation"})
    plain = fr.run("fcf", tiny, keys)
    assert_close(result.state.shared, plain.state.shared, 0)
    assert result.ranks["full_rank"].tolist() != plain.ranks["full_rank"].tolist()
    for user in (0, 5):
        *known, last = frame[frame["user"] == tiny.user_ids[user]]["item"]
        listed = result.recommend(items=known, k=30)["item"].tolist()
        assert result.ranks["full_rank"][user] == 1 + listed.index(last)


def test_the_pure_evaluation_refuses_a_context_that_it_cannot_give(tiny):
    sim = fr.build("fpmc", tiny, KEYS)
    with pytest.raises(fr.InputError, match=r"Use fr\.evaluate"):
        sim.evaluate(jax.eval_shape(sim.init, jax.random.key(0)), tiny, "test")


def test_a_report_ranks_and_tests_within_one_context(tiny):
    settings = {"a": {}, "b": {"server.lr": 0.1}, "c": {"eval.context": "train"}}
    report = fr.report(fr.sweep("fpmc", tiny, KEYS, settings=settings), metrics="full_ndcg@10")
    cells = report.cells.iloc[:, 0]
    assert [label for label, cell in cells.items() if not cell.place] == ["c (context: train)"]
    assert pd.isna(cells["c (context: train)"].p) and "again with eval.context=validation" in report.text()
