import gzip

import numpy as np
import pandas as pd
import pytest

import fedjax_rec as fr


def held_out(data, user):
    number = list(data.user_ids).index(user)
    return [data.item_ids[part[number]].tolist() for part in (data.train, data.validation, data.test)]


def test_repeats_merge_at_their_earliest_time_and_small_users_are_counted():
    rows = [("a", item, time) for time, item in enumerate("vwxyzv")] + [("b", "v", 0), ("b", "only", 1)]
    data = fr.load(pd.DataFrame(rows, columns=["user", "item", "time"]))
    assert held_out(data, "a") == [["v", "w", "x"], ["y"], ["z"]]
    assert (data.users, data.items, data.interactions) == (1, 5, 5)
    assert "merged 1 rows" in data.notes[-2] and "dropped 1 users" in data.notes[-1]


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
    "dates": lambda f: csv(f.assign(time=pd.to_datetime(f["time"], unit="D"))),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_file_gives_the_clean_fingerprint(tmp_path, frame, tiny, form):
    (tmp_path / "ratings").write_bytes(FORMS[form](frame).encode())
    assert fr.load(tmp_path / "ratings").fingerprint == tiny.fingerprint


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
        (b"\x89PNG\r\n\xff", "not utf-8 text"),
        (b"a\0b,c\n", "NUL"),
        (b"one\ntwo\n", "does not look like a table"),
        (b"user,item\na,b\n\na,c,d\na,e\n", "line 4: 3 fields"),
        (b"a,b\na,c\n,d\n", "line 3: the user is missing"),
        (b"user,item,time\na,b,1\na,c,2\na,d,soon\n", "line 4: the time is 'soon'"),
        (b"user,item,time\na,b,01/02/2024\n", "line 2: the time is '01/02/2024'"),
        (b"who,what\n1,2\n1,3\n", "Set data.user_column"),
        (b"user,item,movie\n1,2,3\n", "Set data.item_column"),
        (b'user,item\na,"b\na,c\n', "never closed"),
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
        "not set": "ml-100k",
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
