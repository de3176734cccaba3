"""A column that could change the result is used if its meaning is plain, and else refused by its key."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import scipy
from helpers import command

import fedjax_rec as fr


def saved(frame, folder, name="r.csv", **options):
    frame.to_csv(folder / name, index=False, **options)
    return folder / name


def pairs(data, part):
    return set(zip(data.user_ids[part.owners()], data.item_ids[part.items], strict=True))


@pytest.mark.parametrize(
    ("name", "parts", "keys"),
    [
        ("x_label", [0, 1, 2], {}),
        ("whatever", ["Train", "dev", "test"], {}),
        ("fold", [0, 1, 2], {"data.split_column": "fold"}),
    ],
)
def test_a_split_in_a_column_is_kept(frame, tiny, tmp_path, name, parts, keys):
    part = (
        frame["time"].map({0: 2, 1: 2, 2: 1}).fillna(0).astype(int)
    )  # the earliest items, which we would never hold out
    path = saved(frame.assign(**{name: np.array(parts)[part]}), tmp_path)
    data = fr.load(path, keys)
    for number, lists in enumerate((data.train, data.validation, data.test)):
        assert pairs(data, lists) == set(frame[part == number][["user", "item"]].itertuples(index=False))
    assert fr.load(path, {"data.split_column": "none"}).fingerprint == tiny.fingerprint


@pytest.mark.parametrize(("name", "keys"), [("clk", {}), ("is_click", {}), ("bought", {"data.label_column": "bought"})])
def test_the_zeros_of_a_label_are_no_interactions(frame, tiny, name, keys):
    rows = pd.concat([frame.assign(**{name: 1}), frame.assign(**{name: 0, "item": "other"})])
    assert fr.load(rows, keys).fingerprint == tiny.fingerprint
    assert fr.load(rows, {"data.label_column": "none"}).items == 31


def test_a_label_whose_zeros_come_after_the_first_rows_is_noticed(frame):
    rows = pd.concat([frame.assign(rating=1)] * 3 + [frame.assign(rating=0, item="other")])
    with pytest.raises(fr.InputError, match=r"column 4 .* holds 0 and 1.*Set data\.label_column"):
        fr.load(rows)


@pytest.mark.parametrize(
    "columns",
    [
        lambda moment: {"date": moment.dt.strftime("%Y%m%d"), "time_ms": moment.astype("datetime64[ms]").astype(int)},
        lambda moment: {"date": moment.dt.strftime("%Y-%m-%d"), "time": moment.dt.strftime("%H:%M:%S")},
        lambda moment: {"time": moment.dt.strftime("%d %b %Y %I:%M %p").str.lower()},
        lambda moment: {"time": moment.dt.strftime("%m/%d/%Y %I:%M %p").str.lower()},
        lambda moment: {x: getattr(moment.dt, x) for x in ("year", "month", "day", "hour", "minute")},
        lambda moment: {"time": moment, "release_date": moment[::-1].to_numpy()},
    ],
    ids=["a day and a time", "a day and a clock", "pm by a month's name", "pm", "five parts", "a release"],
)
def test_the_finest_time_decides(frame, tiny, tmp_path, columns):
    moment = pd.Timestamp("2022-04-19 12:30") + pd.to_timedelta(47 * frame["time"], "min")
    assert (
        fr.load(saved(frame.drop(columns="time").assign(**columns(moment)), tmp_path)).fingerprint == tiny.fingerprint
    )


def test_an_hour_east_of_greenwich_is_an_hour_earlier():
    times = ["2024-01-01 09:00", "2024-01-01 09:10", "2024-01-01 09:20", "2024-01-01 10:00", "2024-01-01 10:30 GMT+1"]
    data = fr.load(pd.DataFrame({"user": "a", "item": list("vwxyz"), "time": times}))
    assert pairs(data, data.test) == {("a", "y")}


def test_one_message_names_all_the_keys_that_a_file_needs(frame, tiny):
    rows = pd.DataFrame(
        {
            "user_id": frame["user"],
            "product_name": "thing " + frame["item"],
            "category_id": frame["item"].str[-1],
            "when": pd.to_datetime(frame["time"], unit="D"),
            "liked": frame.index % 2,
            "fold": frame.index % 3,
        }
    )
    with pytest.raises(fr.InputError) as refusal:
        fr.load(rows)
    assert re.findall(r"Set data\.(\w+)_column", str(refusal.value)) == ["item", "split", "time", "label"]
    keys = {"item": "product_name", "time": "when", "label": "none", "split": "none"}
    data = fr.load(rows, {f"data.{role}_column": name for role, name in keys.items()})
    assert data.test.items.tolist() == tiny.test.items.tolist()


def test_a_track_beside_its_artist_is_another_item(frame):
    with pytest.raises(fr.InputError, match=r"Set data\.item_column"):
        fr.load(frame.rename(columns={"item": "track_name"}).assign(artist=frame["item"].str[:2]))


def test_a_matrix_with_a_number_for_its_gaps_and_a_column_of_counts(tmp_path):
    rng = np.random.default_rng(0)
    rated = rng.random((20, 16)) < 0.6
    ratings = np.where(rated, rng.integers(-99, 100, rated.shape) / 10, 99)
    ratings[0, rated[0].argmax()] = 0  # a rating like any other, as the count shows
    np.savetxt(path := tmp_path / "r.csv", np.c_[rated.sum(axis=1), ratings], "%g", ",")
    for keys, message in (({}, "data.layout=matrix"), ({"data.layout": "matrix"}, "data.missing=99")):
        with pytest.raises(fr.InputError, match=message):
            fr.load(path, keys)
    data = fr.load(path, {"data.layout": "matrix", "data.missing": 99})
    assert (data.users, data.items, data.interactions) == (20, 16, rated.sum())


def test_repeated_entries_of_a_sparse_matrix_are_summed():
    matrix = scipy.sparse.coo_array(([2] * 11, ([0] * 11, [*range(6), *range(5)])))
    assert {fr.load(x, {"data.min_rating": 3}).items for x in (matrix, matrix.tocsr())} == {5} and matrix.nnz == 11


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_of_records(frame, tiny, tmp_path, indent):
    (tmp_path / "r.json").write_text(json.dumps(frame.to_dict("records"), indent=indent))
    assert fr.load(tmp_path / "r.json").fingerprint == tiny.fingerprint


def test_a_run_prints_all_that_changes_what_its_scores_mean(frame, tmp_path):
    saved(frame, tmp_path, "train.csv")
    cold = pd.DataFrame({"user": frame["user"].unique(), "item": "new", "time": 99})
    saved(cold, tmp_path, "test.csv")
    run = "run", "--method", "popularity", "--data", tmp_path
    assert "all of the test is on 1 cold item, which nobody trains on" in command(*run).stdout
    saved(pd.concat([cold, frame[:2], frame[:1].assign(user=""), frame[:1].assign(item="")]), tmp_path, "test.csv")
    printed = " ".join(command(*run).stdout.split())
    assert f"2 of the {len(frame)} training pairs are in the test part too" in printed
    assert all(text in printed for text in ("cold item", "rows with no user", "rows with no item"))


def test_a_share_that_is_too_small_is_blamed(frame):
    with pytest.raises(fr.InputError, match=r"data\.validation_share=0\.002 is less than one of the 155"):
        fr.load(frame.assign(time=frame.index), {"data.split": "time", "data.validation_share": 0.002})
