"""What must hold for any data. The examples are seeded."""

import csv
import gzip
import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import scipy
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import fedjax_rec as fr

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40, phases=[Phase.generate])
KEYS = {"data.min_interactions": 3}
awkward = st.sampled_from(
    ["007", "7", "NA", "=1+1", "a b", 'say "a"', "a,b", "a\tb", "a\nb", "(0,1)", "a\rb", "#", "é", "user"]
)
ids = st.lists(awkward | st.text("ab1.;|", min_size=1, max_size=3), min_size=5, max_size=9, unique=True)


@st.composite
def logs(draw):
    users, items = draw(ids), draw(ids)
    row = st.tuples(st.sampled_from(users[:4]), st.sampled_from(items), st.integers(0, 4))
    rows = [(users[0], item, 2) for item in items[:3]] + draw(st.lists(row, max_size=40))
    return pd.DataFrame(rows, columns=["user_id", "item_id", "time"])


def pairs(data, part):
    return list(zip(data.user_ids[part.owners()], data.item_ids[part.items], strict=True))


@seeded
@given(logs())
def test_the_parts_are_disjoint_complete_and_in_time_order(frame):
    data, first = fr.load(frame, KEYS), frame.groupby(["user_id", "item_id"])["time"].min()
    kept = first[first.groupby("user_id").transform("size") >= 3]
    train, validation, test = (pairs(data, part) for part in (data.train, data.validation, data.test))
    assert sorted(train + validation + test) == sorted(kept.index)
    assert len(validation) == len(test) == data.users
    latest = [kept[part].groupby("user_id").max().to_numpy() for part in (train, validation, test)]
    assert (np.diff(latest, axis=0) >= 0).all()


@seeded
@given(logs(), st.integers(0, 99))
def test_row_order_never_matters_in_a_frame_or_a_file(frame, seed):
    shuffled = frame.sample(frac=1, random_state=seed)
    with tempfile.TemporaryDirectory() as folder:
        shuffled.to_csv(path := Path(folder, "r.csv"), index=False, quoting=csv.QUOTE_NONNUMERIC)
        assert len({fr.load(source, KEYS).fingerprint for source in (frame, shuffled, path)}) == 1


@seeded
@given(logs(), st.sampled_from(["ncf", "recbole"]))
def test_export_then_read_gives_the_same_fingerprint(frame, layout):
    data = fr.load(frame, KEYS)
    with tempfile.TemporaryDirectory() as folder:
        fr.export(data, Path(folder, "my.test-split"), layout)
        assert fr.load(Path(folder, "my.test-split"), KEYS).fingerprint == data.fingerprint


@settings(seeded, max_examples=25)
@given(
    logs(),
    st.sampled_from([("user", "item"), ("UserID", "anime_id"), ("playlist_id", "track_id")]),
    st.sampled_from(["timestamp", "event_timestamp", "listened_at"]),
    st.permutations(range(5)),
    st.booleans(),
    st.sets(st.sampled_from(["device", "price", "signup_date", "verified"])),
)
def test_the_same_rows_have_one_fingerprint_in_every_format(frame, names, time, order, as_dates, extra):
    frame = frame[~frame["user_id"].str.contains("\r") & ~frame["item_id"].str.contains("\r")]  # XML drops them
    assume(len(frame) and frame.groupby("user_id")["item_id"].nunique().max() >= 3)
    expected, times = fr.load(frame, KEYS).fingerprint, frame["time"] * 86_400 + 1_600_000_000
    kept = frame.assign(time=pd.to_datetime(times, unit="s") if as_dates else times, label=1, rating=2.5)
    table = pd.concat([kept, kept.assign(label=0, item_id="other")]).set_axis([*names, time, "label", "rating"], axis=1)
    harmless = {
        "device": np.resize(["phone", "tv"], len(table)),
        "price": np.arange(len(table)) / 7,
        "signup_date": "2001-02-03",
        "verified": np.resize([True, False], len(table)),
    }
    table = table.iloc[:, list(order)].assign(**{name: harmless[name] for name in sorted(extra)})
    with tempfile.TemporaryDirectory() as folder:
        paths = [
            Path(folder, f"r.{suffix}") for suffix in ("csv", "tsv.gz", "jsonl", "parquet", "xlsx", "json", "csv.xz")
        ]
        table.to_csv(paths[0], index=False)
        table.to_csv(paths[1], sep="\t")
        table.to_json(paths[2], orient="records", lines=True, date_format="iso")
        table.to_parquet(paths[3])
        table.to_json(paths[5], orient="records", indent=2, date_format="iso")
        table.to_csv(paths[6], sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n")
        table.replace("=1+1", " =1+1").to_excel(paths[4], index=False, startrow=2, startcol=1)  # or it is a formula
        assert [fr.load(source, KEYS).fingerprint for source in (table, *paths)] == [expected] * 8


@settings(seeded, max_examples=10)
@given(st.integers(0, 999))
def test_the_same_matrix_has_one_fingerprint_in_every_format(seed):
    rng = np.random.default_rng(seed)
    dense = rng.integers(0, 6, (9, 14)) * (rng.random((9, 14)) < 0.7)
    matrix, (users, items) = scipy.sparse.csr_array(dense), np.nonzero(dense)
    expected = fr.load(pd.DataFrame({"user": users, "item": items}), KEYS).fingerprint
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("r.npz", "r.mtx", "sparse.mat", "dense.mat", "rows.mat")]
        scipy.sparse.save_npz(paths[0], matrix)
        scipy.io.mmwrite(paths[1], matrix)
        for path, array in zip(paths[2:], (matrix, dense, np.c_[users, items, dense[users, items]] * 1.0), strict=True):
            scipy.io.savemat(path, {"ratings": array, "count": 3})
        assert [fr.load(source, KEYS).fingerprint for source in (matrix, *paths)] == [expected] * 6
        np.savetxt(plain := Path(folder, "r.txt"), dense, "%d")
        pd.DataFrame(dense).replace(0, None).to_csv(labelled := Path(folder, "r.csv"))
        assert {fr.load(x, KEYS | {"data.layout": "matrix"}).fingerprint for x in (plain, labelled)} == {expected}


def packed(name, content):
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(zipfile.ZipInfo("r.csv"), content)
        return buffer.getvalue()
    if name.endswith(".parquet"):
        return pd.DataFrame({"user": 1, "item": list(content), "time": 2}).to_parquet()
    return gzip.compress(content, mtime=0) if name.endswith(".gz") else content


WORDS = [
    b"user",
    b"item",
    b"time",
    b"1",
    b"2",
    b"-3.5",
    b"1e999",
    b"a",
    b"01/02/24",
    b"May 5, 2020",
    b"null",
    b"\xc3\xa9",
]
MARKS = [
    b",",
    b",",
    b";",
    b"\t",
    b" ",
    b"::",
    b"\n",
    b"\n",
    b"\r",
    b'"',
    b"{",
    b"}",
    b"[",
    b":",
    b"\x0b",
    b"\xef\xbb\xbf",
]
SOUND = [
    b"user,item,time\n" + b"".join(b"a,%d,2024-01-0%d\n" % (i, i) for i in range(1, 6)),
    b"".join(b"1 %d 3 %d\n" % (i, 10**9 + i) for i in range(5)),
    b"".join(b'{"user": 1, "item": %d, "time": 5}\n' % i for i in range(5)),
    b"1 2 3 4 5\n2 3 4 5 6 7\n",
]
pieces = st.lists(st.sampled_from(WORDS + MARKS), max_size=30).map(b"".join)


@settings(seeded, max_examples=400)
@given(
    st.sampled_from(["r.csv", "r.csv", "r.csv", "r.gz", "r.zip", "r.parquet"]),
    st.sampled_from([b"", *SOUND]),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3), pieces | st.binary(max_size=8)), max_size=3),
)
def test_any_bytes_give_data_or_a_clear_error(name, content, edits):
    content = packed(name, content)
    for place, removed, inserted in edits:
        at = int(place * len(content))
        content = content[:at] + inserted + content[at + removed :]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content)
        try:
            data = fr.load(Path(folder, name), KEYS)
        except fr.InputError as error:
            assert name in str(error) or "data." in str(error)
        else:
            assert data.touched.sizes.min() >= 3 and all(data.user_ids) and all(data.item_ids)
