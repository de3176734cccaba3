"""Lists that follow a user's whole history, and files whose ids join back."""

import io
import json
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import SMALL, assert_close, command, mostly_slow

import fedjax_rec as fr
from fedjax_rec.reports.list_files import write_lists
from fedjax_rec.storage.migrations import with_whole_order


def two_tastes():
    """Users like the a items or the b items. The user "convert" has one old item of each, and two new ones of b."""
    rng = np.random.default_rng(0)
    rows = [
        (f"u{user}", f"{'ab'[user % 2]}{item}", t)
        for user in range(80)
        for t, item in enumerate(rng.permutation(12)[:8])
    ]
    rows += [("convert", item, t) for t, item in enumerate(["a0", "b0", "b1"])]
    return fr.load(pd.DataFrame(rows, columns=["user", "item", "time"]), {"data.min_interactions": 3})


KEYS = {
    "fcf": {"model.dim": 2, "client.half_life": 2},
    "fedmf": SMALL | {"server.lr": 10, "rounds": 30},
    "calibrated-sam": SMALL | {"rounds": 40, "eval.every": 40},
    "pfedrec": SMALL | {"server.lr": 50, "rounds": 30, "table.lr_scale": 0.02},
    "ease": {"ease.l2": 20},
}


@pytest.mark.parametrize("method", mostly_slow(KEYS, "fedmf", "ease"))
def test_a_list_follows_the_newest_items_and_is_the_same_alone_or_among_all(method):
    result = fr.run(method, two_tastes(), KEYS[method])
    alone = result.recommend("convert", k=5)
    assert alone["item"].str.startswith("b").all() and not {"b0", "b1"} & set(alone["item"])
    among_all = result.recommend(k=5).query("user == 'convert'")
    assert_close(among_all["score"].to_numpy(), alone["score"].to_numpy(), 1e-3)


@pytest.mark.parametrize("users", [13, 40])  # fewer and more than the items, which EASE solves in two ways
def test_ease_scores_the_whole_history_with_the_weights_that_it_was_trained_to(users):
    data = fr.load("synthetic", {"data.clients": users, "data.items": 30})
    X, whole = (lists.matrix(data.items).toarray().astype(float) for lists in (data.train, data.touched))
    P = np.linalg.inv(X.T @ X + 3 * np.eye(data.items))
    expected = pd.Series(whole[0] @ (np.eye(data.items) - P / P.diagonal()), data.item_ids)
    best = fr.run("ease", data, {"ease.l2": 3}).recommend(data.user_ids[0], k=4)
    assert_close(best["score"].to_numpy(), expected[best["item"]].to_numpy(), 1e-4)


def test_the_whole_history_keeps_its_order(frame, tiny):
    whole = tiny.unsplit()
    expected = frame.sort_values(["user", "item"])["time"].tolist()
    assert whole.order.tolist() == expected == fr.load(frame, {"data.split": "none"}).order.tolist()
    assert with_whole_order(replace(tiny, whole_order=None)).unsplit().order.tolist() == expected


def test_no_split_trains_on_everything_and_gives_the_last_round(frame, tmp_path):
    frame = pd.concat([frame, pd.DataFrame([("once", "i00", 0)], columns=frame.columns)])
    result = fr.run("fedmf", frame, SMALL | {"data.split": "none"}, rounds=7, out=tmp_path)
    assert len(result.data.train.items) == len(frame) and (result.status, result.best_round) == ("ok", 7)
    assert result.test == result.validation == {} and "no metrics" in repr(result)
    pd.testing.assert_frame_equal(fr.load_run(tmp_path).recommend("once"), result.recommend("once"))
    assert fr.run(out=tmp_path, resume=True, rounds=9).best_round == 9
    assert fr.run("fedmf", frame, SMALL | {"data.split": "none", "server.lr": 1e30}, rounds=7).status == "diverged"
    for study in (fr.sweep, fr.tune):
        with pytest.raises(fr.InputError, match="holds nothing out"):
            study("fedmf", result.data)
    with pytest.raises(fr.InputError, match="holds nothing out"):
        fr.report(tmp_path)
    with pytest.raises(fr.InputError, match="needs validation items"):
        fr.run("fcf", result.data, {"als.shrink": "auto"})


HARMLESS = ["-4107919", "+1.5e3", "-aB_9-x", "007", "'tis", "1.0", "a,b", 'q"', "#N/A", "é"]
RISKY = ["=1+1", "'=1+1", "''=1+1", "-1+1", "@x", "+cmd"]


@pytest.mark.parametrize("ending", ["csv", "xlsx", "parquet", "jsonl"])
def test_ids_join_back_from_every_kind_of_file(tmp_path, ending):
    ids = HARMLESS + RISKY
    rows = [(user, ids[(i + step) % len(ids)]) for i, user in enumerate(ids) for step in range(5)]
    result = fr.run("popularity", pd.DataFrame(rows, columns=["user", "item"]), out=tmp_path / "run")
    file = tmp_path / f"lists.{ending}"
    done = command("recommend", tmp_path / "run", "--all", "--out", file)
    if ending == "csv":
        found = pd.read_csv(file, dtype=str, keep_default_na=False)
        assert set(found["user"]) == {*HARMLESS, *(f"'{text}" for text in RISKY)}
        assert "12 of the ids" in done.stdout and ".xlsx" in done.stdout
        return
    if ending == "xlsx":
        header, *cells = openpyxl.load_workbook(file).active.iter_rows()
        assert {row[0].data_type for row in cells} == {"s"}
        found = pd.DataFrame([[x.value for x in row] for row in cells], columns=[x.value for x in header])
    elif ending == "jsonl":
        found = pd.DataFrame(map(json.loads, file.read_text().splitlines()))
    else:
        found = pd.read_parquet(file)
    pd.testing.assert_frame_equal(found, result.recommend(), check_dtype=False)


def test_a_control_character_survives_a_csv_and_is_refused_by_a_sheet():
    lists, file = pd.DataFrame({"item": ["a\rb", "c"], "score": [1.0, 2.0]}), io.BytesIO()
    write_lists(lists, "lists.csv", file)
    pd.testing.assert_frame_equal(pd.read_csv(io.BytesIO(file.getvalue())), lists)
    with pytest.raises(fr.InputError, match=r"cannot hold the id 'a\\rb'.*parquet"):
        write_lists(lists, "lists.xlsx", file)


def test_a_newcomers_repeated_item_counts_as_its_latest(tiny):
    result = fr.run("fcf", tiny, {"model.dim": 4, "client.half_life": 1}, rounds=2)
    again, last, first = (
        result.recommend(items=[f"i0{x}" for x in items])["score"].tolist() for items in ("1231", "231", "123")
    )
    assert again == last != first
