import numpy as np
import pytest
from helpers import SMALL, user_scores

import fedjax_rec as fr


def as_lists(frame, order=list):
    return "".join(f"{user} {' '.join(order(rows['item']))}\n" for user, rows in frame.groupby("user"))


def test_a_line_a_user_is_in_time_order_unless_sorted(tmp_path, frame, tiny):
    (tmp_path / "timed").write_text("\ufeff" + as_lists(frame).replace("\n", " \r\n\n"))
    (tmp_path / "titled").write_text(
        "Histories of all our users today\n" + "".join(f"{u} 9 {u + 20} 3 4 5\n" for u in range(9))
    )
    assert fr.load(tmp_path / "titled").users == 9
    (tmp_path / "sorted").write_text(as_lists(frame, sorted))
    assert fr.load(tmp_path / "timed").fingerprint == tiny.fingerprint
    assert fr.load(tmp_path / "sorted").fingerprint == fr.load(frame[["user", "item"]]).fingerprint


def test_constant_width_is_a_table_only_if_the_first_column_repeats(tmp_path):
    (tmp_path / "lists").write_text("1 9 8 7 6 5\n2 5 9 6 8 7\n")
    (tmp_path / "table").write_text("".join(f"{user} {item} 3\n" for item in range(5) for user in range(20_000)))
    assert [fr.load(tmp_path / name).interactions for name in ("lists", "table")] == [10, 100_000]


def test_an_existing_split_is_kept_and_its_overlap_reported(tmp_path):
    (tmp_path / "train.txt").write_text("a 3 1 2 4 5\nb 5 4 3 2 1\n")
    (tmp_path / "test.txt").write_text("a 7 6 5\nb\n")
    data = fr.load(tmp_path)
    assert data.fingerprint == fr.load(tmp_path / "train.txt").fingerprint
    parts = [
        [data.item_ids[part[user]].tolist() for part in (data.train, data.validation, data.test)] for user in (0, 1)
    ]
    assert parts == [[["1", "2", "3"], ["4"], ["5", "6", "7"]], [["2", "3", "4", "5"], ["1"], []]]
    assert any("1 of the 10 training pairs are in the test part too" in note for note in data.notes)


@pytest.mark.slow
def test_ncfs_candidates_are_kept_and_their_faults_reported(tmp_path):
    (tmp_path / "x.train.rating").write_text("".join(f"{u}\t{i}\t1\t{i}\n" for u in (0, 1) for i in range(u, u + 4)))
    (tmp_path / "x.test.rating").write_text("0\t7\t1\t9\n1\t8\t1\t9\n")
    (tmp_path / "x.test.negative").write_text("(0,7)\t8\t8\t7\t9\n(1,8)\t0\t1\t2\t7\n")
    data = fr.load(tmp_path)
    assert {fr.load(tmp_path / name).fingerprint for name in ("x", "x.test.negative")} == {data.fingerprint}
    assert [data.item_ids[data.candidates["test"][user]].tolist() for user in (0, 1)] == [["8", "9"], list("0127")]
    assert all(
        text in data.notes[-1] for text in ("1 lists repeat", "1 include the held-out", "2 candidates are other")
    )
    result = fr.run("popularity", data)
    assert result.ranks["rank"].tolist() == [3, 5] and result.test == result.baselines["popularity"]

    (tmp_path / "x.test.negative").write_text("(0,7)\t8\n(1,8)\t0\n")
    assert fr.load(tmp_path).fingerprint != data.fingerprint
    for text, message in (("(0,7)\t8\n", "no line for user '1'"), ("(0,6)\t8\n", "line 1: .0,6. is not held out")):
        (tmp_path / "x.test.negative").write_text(text)
        with pytest.raises(fr.InputError, match=message):
            fr.load(tmp_path)


def test_the_public_ncf_files(real_data):
    data = fr.load(real_data / "ncf-ml-100k")
    assert (data.users, data.items, data.interactions) == (943, 1682, 100_000)
    assert "902 lists repeat" in data.notes[-1] and "include the held-out item" in data.notes[-1]


def test_a_folder_without_a_split_is_refused(tmp_path):
    with pytest.raises(fr.InputError, match="is a folder"):
        fr.load(tmp_path)


def test_recall_and_ndcg_at_20_as_lightgcn_defines_them(tmp_path):
    rng = np.random.default_rng(0)
    lines = [(rng.permutation(90).astype(str), held) for held in (1, 2, 5, 9, 19, 20, 21, 30)]
    (tmp_path / "train.txt").write_text("".join(f"u{n} {' '.join(items[:30])}\n" for items, n in lines))
    (tmp_path / "test.txt").write_text("".join(f"u{n} {' '.join(items[-n:])}\n" for items, n in lines))
    result = fr.run(data=tmp_path, config=SMALL, rounds=2)
    data, discount, recalls, ndcgs = result.data, 1 / np.log2(np.arange(2, 22)), [], []
    for user in range(data.users):
        scores = user_scores(result.sim, result.state, user).copy()
        scores[[*data.train[user], *data.validation[user]]] = -np.inf
        hits = np.isin(np.argsort(-scores)[:20], data.test[user])
        recalls.append(hits.sum() / len(data.test[user]))
        ndcgs.append(hits @ discount / discount[: len(data.test[user])].sum())
    assert (result.test["full_recall@20"], result.test["full_ndcg@20"]) == pytest.approx(
        (np.mean(recalls), np.mean(ndcgs))
    )


@pytest.mark.slow
def test_gowalla_and_amazon_sports(real_data):
    gowalla, sports = fr.load("gowalla"), fr.load("amazon-sports")
    assert (gowalla.users, gowalla.items, len(gowalla.test.items)) == (29_858, 40_981, 217_242)
    assert len(gowalla.train.items) + len(gowalla.validation.items) == 810_128
    assert (sports.users, sports.items, sports.interactions) == (35_598, 18_357, 296_337)
    assert "no order in time" in gowalla.notes[1] and "in time order" in sports.notes[0]
