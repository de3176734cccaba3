import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fedjax_rec as fr
from fedjax_rec.data.ordering import sorted_with_places


def held_out(data, user):
    number = list(data.user_ids).index(user)
    return [data.item_ids[part[number]].tolist() for part in (data.train, data.validation, data.test)]


def test_repeats_merge_at_their_earliest_time_and_small_users_are_counted():
    rows = [("a", item, time) for time, item in enumerate("vwxyzv")] + [("b", "v", 0), ("b", "only", 1)]
    data = fr.load(pd.DataFrame(rows, columns=["user", "item", "time"]))
    assert held_out(data, "a") == [["v", "w", "x"], ["y"], ["z"]]
    assert (data.users, data.items, data.interactions) == (1, 5, 5)
    assert "merged 1 rows" in data.notes[-3] and "dropped 1 users" in data.notes[-2]


@pytest.mark.parametrize("times", ["distinct", "tied", "none"])
def test_row_order_never_matters_and_the_parts_are_a_partition(frame, times):
    frame = {
        "distinct": frame,
        "tied": frame.assign(time=frame["time"] // 4),
        "none": frame[["user", "item"]],
    }[times]
    data = fr.load(frame)
    assert fr.load(frame.sample(frac=1, random_state=0)).fingerprint == data.fingerprint
    for user, rows in frame.groupby("user"):
        assert sorted(item for part in held_out(data, user) for item in part) == sorted(rows["item"])
    moved = not np.array_equal(fr.load(frame, {"data.seed": 1}).test.items, data.test.items)
    assert moved == (times != "distinct")


def csv(frame, **options):
    return frame.to_csv(**{"index": False} | options)


def rated(frame):
    return frame.assign(rating=3.5)[["user", "item", "rating", "time"]]


def dated(frame, form, **options):
    dates = pd.to_datetime(frame["time"] * 5 + 10_950, unit="D")  # over the turn of the century
    return csv(frame.assign(time=dates.dt.strftime(form)), **options)


FORMS = {
    "tabs": lambda f: csv(rated(f), sep="\t", header=False),
    "colons": lambda f: csv(rated(f), header=False).replace(",", "::"),
    "spaces": lambda f: csv(rated(f), header=False).replace(",", "  "),
    "bars": lambda f: csv(f, sep="|"),
    "BOM and CRLF": lambda f: "\ufeff" + csv(f, lineterminator="\r\n"),
    "semicolons and decimal commas": lambda f: csv(rated(f), sep=";", decimal=",", header=False),
    "other names in another order": lambda f: csv(
        f[["time", "item", "user"]], header=["Timestamp", "movieId", "User ID"]
    ),
    "quotes": lambda f: csv(f, quoting=1),
    "spaces round values": lambda f: csv(f).replace(",", " , "),
    "empty rows": lambda f: "\n" + csv(f).replace("\nu03", "\n\n,,\nu03", 1) + "\n\n",
    "a title": lambda f: "Ratings, exported today\n\n" + csv(f),
    "an index": lambda f: csv(f, index=True),
    "three columns with Unix times": lambda f: csv(f.assign(time=f["time"] + 10**9), header=False),
    "an index and no header": lambda f: csv(
        rated(f).sample(frac=1, random_state=0), index=True, header=False, sep="\t"
    ),
    "an index and numbered columns": lambda f: csv(rated(f), index=True, header=range(4)),
    "a title and no header": lambda f: "Ratings export,,,\n\n" + csv(rated(f), header=False),
    "Excel's separator line": lambda f: "sep=;\n" + csv(f, sep=";"),
    "a separator after each row": lambda f: csv(f, lineterminator="\n").replace("\n", ",\n").replace("time,", "time"),
    "two files joined": lambda f: csv(f[:50]) + csv(f[50:]),
    "the header among the rows": lambda f: csv(f[:50], header=False) + csv(f[50:]),
    "a review with line breaks": lambda f: csv(f.assign(review='Good,\n"very" good')),
    "an empty last column": lambda f: csv(f.assign(note="")),
    "RecBole": lambda f: csv(f, sep="\t", header=["user_id:token", "item_id:token", "timestamp:float"]),
    "milliseconds": lambda f: csv(f.assign(time=(f["time"] + 10**9) * 1000)),
    "seconds and milliseconds": lambda f: csv(f.assign(time=(f["time"] + 10**9) * (1 + 999 * (f.index % 2)))),
    "times with decimal commas": lambda f: csv(f.assign(time=f["time"] / 8 + 10**9), sep=";", decimal=","),
    "times with thousands separators": lambda f: csv(f.assign(time=(f["time"] * 500 + 10**9).map("{:,}".format))),
    "day first": lambda f: dated(f, "%d/%m/%Y %H:%M"),
    "month first": lambda f: dated(f, "%m/%d/%Y %I:%M %p"),
    "dotted dates and no header": lambda f: dated(f, "%d.%m.%Y", header=False),
    "names of months": lambda f: dated(f, "%b %d, %Y"),
    "time zones": lambda f: dated(f, "%Y-%m-%dT%H:%M:%S+02:00"),
    "year, month and day": lambda f: csv(
        f.assign(day=f["time"] % 20 + 1, month=f["time"] // 20 + 1, year=9).drop(columns="time")
    ),
    "JSON Lines": lambda f: (
        rated(f)
        .set_axis(["reviewerID", "asin", "overall", "unixReviewTime"], axis=1)
        .to_json(orient="records", lines=True)
    ),
    "dates": lambda f: csv(f.assign(time=pd.to_datetime(f["time"], unit="D"))),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_file_gives_the_clean_fingerprint(tmp_path, frame, tiny, form):
    (tmp_path / "ratings").write_bytes(FORMS[form](frame).encode())
    assert fr.load(tmp_path / "ratings").fingerprint == tiny.fingerprint


@pytest.mark.parametrize("form", ["a review with line breaks", "empty rows", "colons", "dates", "JSON Lines"])
def test_where_the_blocks_end_does_not_matter(tmp_path, frame, tiny, form, monkeypatch):
    monkeypatch.setattr("fedjax_rec.data.readers.text.BLOCK", 500)
    test_a_saved_file_gives_the_clean_fingerprint(tmp_path, frame, tiny, form)


def test_parquet_zips_folders_and_indexed_frames(tmp_path, frame, tiny):
    rated(frame).assign(time=pd.to_datetime(frame["time"], unit="s")).set_index("user").to_parquet(
        tmp_path / "r.parquet"
    )
    with zipfile.ZipFile(tmp_path / "r.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("set/README", "__MACOSX/set/._ratings.csv", "set/movies.csv", "set/ratings.csv", "set/mine.csv"):
            archive.writestr(name, csv(frame) if "ratings" in name else csv(frame[:40]))
    zipfile.ZipFile(tmp_path / "r.zip").extractall(tmp_path)
    for source in (tmp_path / "r.parquet", tmp_path / "r.zip", tmp_path / "set", frame.set_index(["item", "user"])):
        assert fr.load(source).fingerprint == tiny.fingerprint
    assert fr.load(tmp_path / "r.zip", {"data.file": "mine.csv"}).fingerprint == fr.load(frame[:40]).fingerprint
    (tmp_path / "set" / "ratings.csv").unlink()
    with pytest.raises(fr.InputError, match=r"mine\.csv, movies\.csv\. Name one with data\.file"):
        fr.load(tmp_path / "set")


def test_a_sparse_matrix_has_its_numbers_as_ids_and_its_values_as_ratings():
    dense = np.random.default_rng(0).integers(0, 6, (8, 30))
    users, items = np.nonzero(dense >= 3)
    expected = fr.load(pd.DataFrame({"user": users, "item": items})).fingerprint
    assert fr.load(sparse.csr_matrix(dense >= 3)).fingerprint == expected
    assert fr.load(sparse.coo_array(dense), {"data.min_rating": 3}).fingerprint == expected


def test_a_minimum_rating_is_read_with_decimal_commas_and_counted(tmp_path, frame):
    ratings = rated(frame).assign(rating=np.where(frame.index % 3, 3.5, 3.0))
    (tmp_path / "r.csv").write_text(csv(ratings, sep=";", decimal=",", header=False))
    data = fr.load(tmp_path / "r.csv", {"data.min_rating": 3.5})
    assert data.fingerprint == fr.load(frame[frame.index % 3 > 0]).fingerprint
    assert "rating: column 3" in data.notes and "dropped 52 rows with a rating below 3.5" in data.notes
    with pytest.raises(fr.InputError, match=r"Set data\.rating_column"):
        fr.load(frame, {"data.min_rating": 3})


def test_both_minimums_hold_at_the_end(frame):
    data = fr.load(frame, {"data.min_item_interactions": 5})
    assert data.touched.sizes.min() >= 5 and np.bincount(data.touched.items).min() >= 5
    assert f"{len(frame) - data.interactions} interactions" in data.notes[-1] and 0 < data.users < 13


def test_dates_that_read_two_ways_need_the_key(tmp_path):
    days = ["01/06", "02/05", "03/04", "04/03", "05/02"]
    (tmp_path / "r.csv").write_text("user,item,date\n" + "".join(f"a,{day},{day}/2024\n" for day in days))
    with pytest.raises(fr.InputError, match=r"line 2: the time is '01/06/2024'.*data\.date_order to dmy or mdy"):
        fr.load(tmp_path / "r.csv")
    last = [held_out(fr.load(tmp_path / "r.csv", {"data.date_order": order}), "a")[2] for order in ("dmy", "mdy")]
    assert last == [["01/06"], ["05/02"]]


def test_gzip_and_keys_for_columns_and_encoding(tmp_path, frame, tiny):
    path = tmp_path / "ratings.csv.gz"
    path.write_bytes(gzip.compress(csv(frame, header=["qui", "quoi", "été"]).encode("utf-16")))
    keys = {
        "data.encoding": "utf-16",
        "data.user_column": "qui",
        "data.item_column": 2,
        "data.time_column": "été",
    }
    assert fr.load(path, keys).fingerprint == tiny.fingerprint


def test_ids_are_text(tmp_path):
    ids = ["007", "7", "NA", "1e5", "=1+1", "null"]
    (tmp_path / "r.csv").write_text("".join(f"{user},{item}\n" for user in ids for item in ids))
    data = fr.load(tmp_path / "r.csv")
    assert list(data.user_ids) == list(data.item_ids) == sorted(ids)


def test_ids_that_a_spreadsheet_may_have_rewritten_are_reported():
    data = fr.load(pd.DataFrame({"user": "1,024", "item": ["1.0", "2.0", "3", "4", "5"]}))
    assert sum(note.startswith(("1 user ids such as '1,024'", "2 item ids such as '1.0'")) for note in data.notes) == 2


def test_a_frame_of_numbers_has_the_ids_of_its_file(tmp_path):
    frame = pd.DataFrame({"user": np.repeat([10, 9], 5), "item": np.arange(10)})
    frame.to_csv(tmp_path / "r.csv", index=False)
    assert len({fr.load(source).fingerprint for source in (frame, frame.astype(float), tmp_path / "r.csv")}) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"user,item\n", "no rows"),
        (b"\x89PNG\r\n\xff", "is not utf-8 text"),
        (b"\x80\x04\x95\0", "is not utf-8 text"),
        (b"a,b\na,\xe9\n", "not utf-8 text. If it is text in another encoding"),
        (b"a\0b,c\n", "is not utf-8 text"),
        (b"one\ntwo\n", "does not look like a table"),
        (b"user,item\na,b\n\na,c,d\na,e\n", "line 4: 3 fields"),
        (b"user,item\n,c\n,d\n", "no rows of data, with both a user and an item"),
        (b"user,item,time\na,b,1\na,c,2\na,d,soon\n", "line 4: the time is 'soon'"),
        (b"user,item,time\na,b,2024-01-02\na,c,31/31/2024\n", "line 3: the time is '31/31/2024'"),
        (b"user,item,time\na,b,2024-01-02\na,c,\n", "line 3: the time is ''"),
        (b'user,item,time\na,b,"1,500"\na,c,2\n', "line 2: the time is '1,500', whose comma"),
        (b"1,2,3\n1,4,5\n1,5\n1,6,5\n", "line 3: 2 fields"),
        (b"1,2\n1,4,5\n1,5,1\n1,6,5\n", "line 2: 3 fields"),
        (b'user,item,note,time\na,b,"x\ny",1\na,c,z,\na,d,z,2\n', "row 3: the time is"),
        (b"".join(b"1,%d,%d\n" % (i % 5 + 1, i) for i in range(60)), "looks like ratings. Set data.item_column"),
        (b'{"user": 1, "item": 2}\n{"user": 1,\n', "line 2: not a JSON object"),
        (b'// mine\n{"user": 1, "item": 2}\n', "line 1: not a JSON object"),
        (b'{"user": 1, "item": 2}\n{"user": 1, "item": [2]}\n', "line 2: the item is .* neither text nor a number"),
        (b"who,what\n1,2\n1,3\n", "Set data.user_column"),
        (b"user,item,movie\n1,2,3\n", "Set data.item_column"),
        (b'user,item\na,"b\na,c\n', "row 2 or before: a quotation mark is never closed"),
        (b"user,item\na,b\n", "No user has 5"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, content, message):
    (tmp_path / "r.csv").write_bytes(content)
    with pytest.raises(fr.InputError, match=message):
        fr.load(tmp_path / "r.csv")


def test_unreadable_sources(tmp_path, monkeypatch):
    monkeypatch.delenv("FEDJAX_REC_DATA", raising=False)
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b"a,b\n" * 99)[:-9])
    sources = {
        "No file": tmp_path / "none",
        "Cannot read": tmp_path / "cut.gz",
        "not set": "gowalla",
        "not a int": 3,
    }
    for message, source in sources.items():
        with pytest.raises(fr.InputError, match=message):
            fr.load(source)


def test_synthetic_is_seeded_skewed_and_heavy_tailed():
    data = fr.load("synthetic")
    sizes, counts = data.touched.sizes, np.sort(np.bincount(data.touched.items))
    assert (data.users, data.items) == (2000, 1000)
    assert 18 < sizes.mean() < 22 and sizes.min() >= 5 and sizes.max() > 8 * np.median(sizes)
    assert counts[-100:].sum() > 0.3 * counts.sum()
    assert fr.load().fingerprint == data.fingerprint != fr.load("synthetic", {"data.seed": 1}).fingerprint


@pytest.mark.parametrize(
    ("name", "users", "items", "interactions"),
    [
        ("ml-100k", 943, 1682, 100_000),
        ("ml-latest-small", 610, 9724, 100_836),
        ("ml-1m-order-only", 6040, 3706, 1_000_209),
        ("filmtrust", 1227, 2059, 34_886),
        ("amazon-video", 8072, 11_830, 63_836),
    ],
)
def test_public_files(real_data, name, users, items, interactions):
    data = fr.load(name)
    assert (data.users, data.items, data.interactions) == (users, items, interactions)


def test_recboles_file_is_ml_100k(real_data):
    assert fr.load(real_data / "recbole-ml-100k").fingerprint == fr.load("ml-100k").fingerprint


@pytest.mark.parametrize("largest", [50, 2**56, 2**62])
def test_pairs_are_sorted_whether_or_not_their_places_fit_beside_them(largest):
    keys = np.random.default_rng(0).integers(largest, size=100)
    ordered, places = sorted_with_places(keys)
    assert ordered.tolist() == sorted(keys) == keys[places].tolist() and sorted(places) == list(range(100))
