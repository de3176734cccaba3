"""Layouts that people publish, and that a careless reader takes wrongly. The files in cases/ are made up."""

import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy
from helpers import command

import fedjax_rec as fr

CASES = Path(__file__).parent / "cases"


def counts(data):
    return data.users, data.items, data.interactions


def notes(data):
    return "\n".join(data.notes)


@pytest.mark.parametrize(
    ("name", "keys", "expected", "note"),
    [
        ("split-with-dev", {}, (8, 12, 48), "train.csv, dev.csv, test.csv"),
        ("time-in-column-2.tsv", {}, (8, 12, 48), "item: column 5\ntime: column 2"),
        ("zero-one-labels.inter", {}, (8, 12, 48), "dropped 48 rows labelled 0"),
        ("zero-one-labels.inter", {"data.rating_column": "label", "data.min_rating": 1}, (8, 12, 48), "below 1"),
        ("zero-one-labels.inter", {"data.rating_column": 3, "data.min_rating": 0}, (8, 12, 96), "rating: column 3"),
        ("lines-start-with-a-count.dat", {}, (9, 12, 54), "starts with its number of items"),
        ("lines-start-with-a-count.dat", {"data.layout": "lists"}, (9, 12, 54), "starts with its number of items"),
        ("dense-matrix.ascii", {"data.layout": "matrix"}, (30, 11, 195), "a column an item"),
        ("size-line.mtx", {}, (8, 12, 48), "a column an item"),
        ("matrix.npz", {}, (8, 12, 48), "a column an item"),
        ("na-user.csv", {}, (9, 22, 58), "data.missing=NA drops them"),
        ("na-user.csv", {"data.missing": "NA"}, (8, 12, 48), "dropped 10 rows with no user"),
        ("guest-rows.csv", {}, (8, 12, 48), "dropped 4 rows with no user"),
        ("index-that-restarts.csv", {}, (8, 12, 48), "numbers the rows"),
        ("other-item-name.csv", {}, (8, 12, 48), "'anime_id'"),
    ],
)
def test_a_case_is_read_rightly(name, keys, expected, note):
    data = fr.load(CASES / name, keys)
    assert counts(data) == expected and note in notes(data)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dense-matrix.ascii", "data.layout=matrix"),
        ("tabs-with-spaces-in-fields.tsv", "a table with lists in its fields"),
    ],
)
def test_a_case_is_refused(name, message):
    with pytest.raises(fr.InputError, match=message):
        fr.load(CASES / name)


def test_a_time_is_found_in_every_format(tmp_path):
    pd.read_csv(CASES / "time-name.csv").to_parquet(tmp_path / "r.parquet")
    loaded = [fr.load(path) for path in (CASES / "time-name.csv", CASES / "time-name.jsonl", tmp_path / "r.parquet")]
    assert len({data.fingerprint for data in loaded}) == 1 and all(data.order is not None for data in loaded)


@pytest.mark.parametrize(
    "line",
    [
        lambda user, items: f"{user} {len(items)} {' '.join(items)}",
        lambda user, items: f"{len(items) + 1} 99:0 {' '.join(f'{item}:{user + 1}' for item in items)}",
        lambda user, items: "\n".join(f"{user}\t2020010{user + 1}\t{item}" for item in items),
    ],
    ids=["an id and a count", "item:value", "dates of eight digits"],
)
def test_what_stands_beside_the_items_is_no_item(tmp_path, line):
    histories = [[str(100 + (user + k) % 12) for k in range(5 + user % 3)] for user in range(8)]
    (tmp_path / "r").write_text("\n".join(map(line, range(8), histories)))
    assert counts(fr.load(tmp_path / "r")) == (8, 12, 47)


def test_rows_in_time_order():
    data = fr.load(CASES / "rows-in-time-order.txt", {"data.time_column": "rows"})
    assert data.item_ids[data.test.items].tolist() == ["6", "7", "8", "9", "10", "11", "12", "1"]


@pytest.mark.parametrize("words", [["data"], ["run", "--method", "popularity", "--data"]])
def test_sample_ids_show_swapped_roles(words):
    shown = command(*words, CASES / "item-first.csv").stdout
    assert re.search(r"users.*B0ZZ", shown) and re.search(r"items.*AZZTESTUSER", shown)


@pytest.mark.parametrize(
    "names",
    [
        ("training.csv", "tune.csv", "testing.csv"),
        ("x_trn.csv", "x_val.csv", "x_tst.csv"),
        ("userTrain.csv", "userDev.csv", "userTest.csv"),
        ("train1.csv", "valid1.csv", "test1.csv"),
        ("u1.base", "u1.vali", "u1.test"),
    ],
)
def test_a_splits_parts_go_by_many_names_and_a_file_left_out_is_named(tmp_path, names):
    for old, new in zip(("train.csv", "dev.csv", "test.csv"), names, strict=True):
        (tmp_path / new).write_bytes((CASES / "split-with-dev" / old).read_bytes())
    (tmp_path / "probe.csv").write_text("user,item\n")
    for source in (tmp_path, tmp_path / names[0]):
        data = fr.load(source)
        assert data.fingerprint == fr.load(CASES / "split-with-dev").fingerprint and "not read: probe.csv" in notes(
            data
        )
    (tmp_path / names[2]).unlink()
    assert f"check: files not read: {names[1]}" in notes(fr.load(tmp_path / names[0], {"data.min_interactions": 3}))


def test_a_usual_file_wins_over_the_folds_beside_it(tmp_path, frame, tiny):
    for name in ("u.data", "u1.base", "u1.test"):
        frame[: None if name == "u.data" else 40].to_csv(tmp_path / name)
    assert fr.load(tmp_path).fingerprint == tiny.fingerprint


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["user", "seconds", "item"], "column 2 looks like Unix times"),
        (["user", "review", "item"], "column 2 has no value twice"),
        (["user", "latitude", "item"], "column 2 holds fractions"),
        (["user", "date", "item", "review"], "Set data.item_column"),
        (["user", "basket"], "lists in its fields"),
    ],
)
def test_a_column_that_does_not_look_like_its_role_is_refused(tmp_path, frame, columns, message):
    rows = frame.assign(
        seconds=frame["time"] + 1_500_000_000,
        date=pd.to_datetime(frame["time"], unit="D"),
        review=frame.index.map("r{}".format),
        latitude=frame["time"] / 7,
        basket="[1, 2]",
    )
    rows[columns].to_csv(tmp_path / "r.tsv", sep="\t", header=False, index=False)
    with pytest.raises(fr.InputError, match=re.escape(message)):
        fr.load(tmp_path / "r.tsv")
    if "item" in columns:
        assert counts(fr.load(tmp_path / "r.tsv", {"data.item_column": 3})) == (13, 30, len(frame))


def test_a_label_with_a_zero_among_other_numbers_is_refused(frame):
    odd = frame.index % 2
    with pytest.raises(fr.InputError, match=r"the label is '2', not 0 or 1\. Set data\.label_column"):
        fr.load(frame.assign(label=odd * 2))
    assert fr.load(frame.assign(label=odd + 1)).interactions == len(frame)
    assert fr.load(frame.assign(label=odd > 0)).fingerprint == fr.load(frame[odd > 0]).fingerprint


def test_a_header_above_text_ids_is_found_in_any_order(tmp_path, frame):
    frame[["item", "user"]].to_csv(tmp_path / "r.csv", header=["song", "user"], index=False)
    assert fr.load(tmp_path / "r.csv").fingerprint == fr.load(frame[["user", "item"]]).fingerprint


def test_ids_that_are_nearly_the_same_stay_apart_and_are_reported(tmp_path):
    ids = ["Ab", "ab", "é", "e\u0301", "a b", "a\xa0b", "x\ry", "x\ny", "x\r\ny", "z", "z\r"]
    for end in ("\n", "\r\n", "\r"):
        (tmp_path / "r.csv").write_bytes(end.join(["user,item", *(f'u,"{item}"' for item in ids)]).encode())
        data = fr.load(tmp_path / "r.csv")
        assert list(data.item_ids) == sorted(ids) and "6 item ids such as 'Ab' and 'ab' differ only" in notes(data)


def test_a_sheet_a_variable_and_a_member_are_chosen_by_data_file(tmp_path, frame, tiny):
    with pd.ExcelWriter(tmp_path / "r.xlsx") as book:
        frame[:3].to_excel(book, sheet_name="few")
        frame.to_excel(book, sheet_name="all")
    scipy.io.savemat(tmp_path / "r.mat", {"trust": np.eye(20), "all": np.ones((20, 20))})
    with zipfile.ZipFile(tmp_path / "r.zip", "w") as archive:
        archive.writestr("sub/x.csv", frame.to_csv())
        archive.writestr("other/x.csv", "")
    for name, chosen, size in (
        ("r.xlsx", "all", len(frame)),
        ("r.mat", "all", 400),
        ("r.zip", "sub\\x.csv", len(frame)),
    ):
        with pytest.raises(fr.InputError, match=r"Name one with data\.file"):
            fr.load(tmp_path / name)
        assert fr.load(tmp_path / name, {"data.file": chosen}).interactions == size


@pytest.mark.parametrize("name", ["r.npz", "r.mat", "r.xlsx"])
def test_a_damaged_binary_file_gets_one_error(tmp_path, name):
    for content in (b"", b"user,item\n", (CASES / "matrix.npz").read_bytes()[:-300]):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(fr.InputError, match="Cannot read"):
            fr.load(tmp_path / name)


def test_exports_suit_the_readers_of_ncf_and_recbole(tmp_path):
    rows = [(user, item, time) for user in ("NA", "b") for time, item in enumerate("abcyz")]
    data = fr.load(pd.DataFrame(rows, columns=["user", "item", "time"]))
    for layout in ("ncf", "recbole"):
        fr.export(data, tmp_path / layout, layout)
        assert fr.load(tmp_path / layout).fingerprint == data.fingerprint
    with pytest.raises(fr.InputError, match="RecBole reads its own copy"):
        fr.export(data, tmp_path / "ml-100k", "recbole")
    train = tmp_path / "ncf" / "ncf.train.rating"
    assert pd.read_csv(train, sep="\t", header=None)[1].max() == data.items - 1
    assert not pd.read_csv(tmp_path / "recbole" / "recbole.train.inter", sep="\t").isna().any(axis=None)
    train.write_text(train.read_text() + "0\t77\t0\t0\n")
    assert fr.load(tmp_path / "ncf").fingerprint == data.fingerprint


def test_the_tag_log_of_lastfm(real_data):
    assert fr.load("lastfm-2k-tags").users == 1222
