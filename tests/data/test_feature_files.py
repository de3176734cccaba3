"""Reading features and ratings."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy
from helpers import ITEMS, USERS, command

import fedjax_rec as fr
from fedjax_rec.data.readers.text import LIMITS
from fedjax_rec.data.sources.named import NAMED

VECTORS = np.random.default_rng(0).normal(size=(29, 5)).round(3)


def matrix(data, source, role="item", **keys):
    encoded = getattr(fr.load(data, {f"data.{role}_features": source} | keys), f"encoded_{role}s")
    return pd.DataFrame(np.hstack([encoded.sparse.toarray(), encoded.numbers]), columns=encoded.names)


def test_lists_numbers_and_categories_have_the_right_values(tiny):
    found = matrix(tiny, ITEMS)
    tags = ITEMS["tags"].str.get_dummies("|").reindex(range(30), fill_value=0)
    year = ((ITEMS["year"] - ITEMS["year"].mean()) / ITEMS["year"].std(ddof=0)).reindex(range(30)).fillna(0)
    np.testing.assert_allclose(found, np.column_stack([tags, year]), atol=1e-5)
    assert list(matrix(tiny, USERS, "user")) == ["group=a", "group=b", "group=c", "age"]
    data = fr.load(tiny, {"data.item_features": ITEMS})
    assert "item features: 1 of the 30 items have none" in data.notes and data.fingerprint == tiny.fingerprint


WRITERS = {
    "items.csv": lambda frame, path: frame.to_csv(path, index=False),
    "shuffled, with an index.csv": lambda frame, path: frame[::-1].to_csv(path),
    "semicolons.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", encoding="utf-8-sig"),
    "id last.tsv.gz": lambda frame, path: frame[["tags", "year", "item"]].to_csv(path, index=False, sep="\t"),
    "other name.csv": lambda frame, path: frame.rename(columns={"item": "article"}).to_csv(path, index=False),
    "titled.csv": lambda frame, path: path.write_text("Our films\n\n" + frame.to_csv(index=False) + ",,\n"),
    "no header.csv": lambda frame, path: frame.to_csv(path, index=False, header=False),
    "python lists.csv": lambda frame, path: frame.assign(tags=frame["tags"].str.split("|")).to_csv(path, index=False),
    "commas.csv": lambda frame, path: frame.assign(tags=frame["tags"].str.replace("|", ", ")).to_csv(path, index=False),
    "items.parquet": lambda frame, path: frame.assign(tags=frame["tags"].str.split("|")).to_parquet(path),
    "indexed.parquet": lambda frame, path: frame.set_index("item").to_parquet(path),
    "items.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "items.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "array.json": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "by id.json": lambda frame, path: frame.set_index("item").to_json(path, orient="index"),
    "recbole.item": lambda frame, path: frame.assign(tags=frame["tags"].str.replace("|", " ")).to_csv(
        path, index=False, sep="\t", header=["item_id:token", "tags:token_seq", "year:float"]
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_reads_alike_however_it_is_saved(tiny, tmp_path, name):
    WRITERS[name](ITEMS, tmp_path / name)
    np.testing.assert_allclose(matrix(tiny, tmp_path / name), matrix(tiny, ITEMS), atol=1e-6)


@pytest.mark.parametrize("style", ["${:,.2f}", "£ {:.1f}", "{:.2f} €", "{:.2f}\u00a0€", "{:.0f}%"])
def test_amounts_are_numbers_and_price_bands_are_categories(tiny, tmp_path, style):
    plain = ITEMS.assign(year=ITEMS["year"].mask(ITEMS.index == 3), band=["$", "$$", "$5-$9"] * 9 + ["$", "$5"])
    plain.assign(year=plain["year"].map(style.format, na_action="ignore")).to_csv(tmp_path / "items.csv", index=False)
    found = matrix(tiny, tmp_path / "items.csv")
    pd.testing.assert_frame_equal(found, matrix(tiny, plain))
    assert {"year", "band=$$", "band=$5"} <= set(found)


def test_ids_with_lists_are_lists_unless_those_are_vectors(tiny, tmp_path):
    attributes = {item: [i % 3, 10 + i % 5] for i, item in enumerate(ITEMS["item"])}
    (file := tmp_path / "lists.json").write_text(json.dumps(attributes))
    assert matrix(tiny, file).equals(matrix(tiny, attributes)) and matrix(tiny, file).sum().sum() == 58

    expected = np.vstack([(VECTORS - VECTORS.mean(axis=0)) / np.sqrt(VECTORS.var(axis=0).mean()), np.zeros(5)])
    file.write_text(json.dumps(dict(zip(ITEMS["item"], VECTORS.tolist(), strict=True))))
    frame = ITEMS[["item"]].assign(embedding=list(VECTORS))
    frame.to_csv(tmp_path / "printed.csv", index=False)
    frame.assign(embedding=[" ".join(f"{x:.3f}" for x in row) for row in VECTORS]).to_csv(tmp_path / "spaced.csv")
    for source in (file, frame, tmp_path / "printed.csv", tmp_path / "spaced.csv"):
        np.testing.assert_allclose(matrix(tiny, source), expected, atol=1e-5)


def test_a_matrixs_row_is_the_item_with_that_number(tiny, tmp_path):
    data = fr.load("synthetic", {"data.clients": 50, "data.items": 29})
    order = data.item_ids.astype(int)
    np.save(tmp_path / "dense.npy", VECTORS)
    for source in (VECTORS, tmp_path / "dense.npy"):
        assert np.corrcoef(matrix(data, source).iloc[:, 0], VECTORS[order, 0])[0, 1] == pytest.approx(1)
    scipy.sparse.save_npz(tmp_path / "sparse.npz", scipy.sparse.csr_array(VECTORS > 0.5))
    known = matrix(data, tmp_path / "sparse.npz")
    assert np.array_equal(known, VECTORS[order] > 0.5)
    with pytest.raises(fr.InputError, match=r"row r is the item with the id r.*'i00'"):
        matrix(tiny, VECTORS)


def test_scales_and_categories_come_from_the_training_items(frame):
    data = fr.load(frame, {"data.split": "new-items", "data.min_interactions": 3})
    new = ITEMS["item"].isin(data.item_ids[data.new_items])
    found = matrix(data, ITEMS.assign(year=ITEMS["year"].mask(new, 1e9), tags=ITEMS["tags"].mask(new, "fresh|t1")))
    assert "tags=fresh" not in found and found["year"].max() == 10
    assert found[~data.new_items].equals(matrix(data, ITEMS)[~data.new_items])


def test_kinds_are_guessed_or_declared_and_the_command_shows_them(frame, tmp_path):
    frame.to_csv(tmp_path / "log.csv", index=False)
    more = {"title": "Film, the " + ITEMS["item"], "brand_id": np.arange(29) % 4, "sale": np.arange(29) % 2}
    ITEMS.assign(**more).to_csv(tmp_path / "items.csv", index=False)
    words = "data", tmp_path / "log.csv", "--set", f"data.item_features={tmp_path / 'items.csv'}"
    shown = command(*words).stdout
    for text in ("'tags' as lists of 7", "'year' as numbers", "'brand_id' as 4 cat", "'sale' as yes or no", ": title"):
        assert text in shown
    shown = command(*words, "--set", "data.item_feature_columns=year:category,sale").stdout
    assert "'year' as 12 categories" in shown and "'tags'" not in shown


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (ITEMS.assign(item=range(29)), "No id in .* it has '0', where the data has 'i00'"),
        (pd.concat([ITEMS, ITEMS[3:4].assign(year=1)]), "has the item 'i03' more than once"),
        (ITEMS.assign(year=[*ITEMS["year"][:-1], "soon"]), "row 29: 'year' is 'soon', in a column of numbers"),
        (ITEMS.assign(year=["$3"] * 28 + ["€4"]), "row 29: 'year' is '€4', in a column of numbers"),
        (ITEMS[["item"]], "no column of features"),
        (ITEMS[:0], "no rows"),
        ({"i00": [0.5, 1.5], "i01": [0.5, 1.5], "i02": [0.5]}, "row 3.*other vectors have 2 numbers"),
        ({"i00": [0.5, np.inf]}, "not a finite number"),
        ({"i00": [["a"]]}, "more than text and numbers"),
        ({"i00": list(range(10_001))}, "more than 10,000 listed features for one id"),
        ("absent.csv", "No file .*absent.csv, which data.item_features names"),
        (3, "not a int"),
    ],
)
def test_bad_features_are_refused_by_name(tiny, source, message):
    with pytest.raises(fr.InputError, match=message):
        matrix(tiny, source)


def test_bad_files_are_refused(tiny, tmp_path, monkeypatch):
    (file := tmp_path / "twice.json").write_text('{"i00": [1], "i01": [2], "i00": [3]}')
    with pytest.raises(fr.InputError, match="'i00' twice"):
        matrix(tiny, file)
    np.save(tmp_path / "pickled.npy", np.array([{}], object))
    with pytest.raises(fr.InputError, match="Cannot read"):
        matrix(tiny, tmp_path / "pickled.npy")
    monkeypatch.setitem(LIMITS, "feature values", 50)
    for name in ("items.csv", "items.parquet", "items.jsonl"):
        WRITERS[name](ITEMS, tmp_path / name)
        with pytest.raises(fr.InputError, match="more than 50 feature values"):
            matrix(tiny, tmp_path / name)


def test_ml_1m_finds_its_own_features_in_a_folder_or_its_zip(tmp_path, monkeypatch):
    files = {
        "ratings.dat": "".join(f"{u}::{i}::4::{978300000 + i}\n" for u in range(1, 5) for i in range(u, u + 5)),
        "movies.dat": "".join(f"{i}::Café, Le ({1990 + i})::Drama{'|War' * (i % 2)}\n" for i in range(1, 11)),
        "users.dat": "".join(f"{u}::{'FM'[u % 2]}::{18 * u}::{u % 3}::0{u}\n" for u in range(1, 5)),
    }
    (tmp_path / "ml-1m").mkdir()
    with zipfile.ZipFile(tmp_path / "ml-1m.zip", "w") as archive:
        for name, text in files.items():
            (tmp_path / "ml-1m" / name).write_text(text, "latin-1")
            archive.writestr(f"ml-1m/{name}", text.encode("latin-1"))
    monkeypatch.setenv("FEDJAX_REC_DATA", str(tmp_path))
    data = fr.load("ml-1m")
    assert data.encoded_items.names == ("genres=Drama", "genres=War", "year")
    assert data.encoded_users.names == ("gender=F", "gender=M", "occupation=0", "occupation=1", "occupation=2", "age")
    assert data.items == 8 and data.item_features.further == ("10", "9")
    assert fr.load("ml-1m", {"data.item_features": "none"}).item_features is None

    monkeypatch.delenv("FEDJAX_REC_DATA")
    monkeypatch.setitem(NAMED, "ml-1m", replace(NAMED["ml-1m"], url="unused"))
    monkeypatch.setattr("fedjax_rec.data.sources.named._download", lambda *_: tmp_path / "ml-1m.zip")
    assert fr.load("ml-1m").item_features.digest == data.item_features.digest


def test_ml_100k_finds_its_own(real_data):
    data = fr.load("ml-100k")
    assert len(data.encoded_items.names) == 19 + 1 and len(data.encoded_users.names) == 2 + 21 + 1
    assert data.fingerprint == fr.load(real_data / "ml-100k" / "u.data").fingerprint


def test_ratings_follow_their_pairs_through_any_file(frame, tiny, tmp_path):
    frame = frame.assign(rating=(frame["time"] % 9) / 2)  # 0 is a rating too
    frame.sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", index=False, sep=";", decimal=",")
    data = fr.load(tmp_path / "log.csv", {"data.feedback": "ratings"})
    assert data.fingerprint == tiny.fingerprint
    assert data.ratings.tolist() == frame.sort_values(["user", "item"])["rating"].tolist()
    for layout in ("ncf", "recbole"):
        fr.export(data, tmp_path / layout, layout)
        assert np.array_equal(fr.load(tmp_path / layout, {"data.feedback": "ratings"}).ratings, data.ratings)


def test_a_repeated_pair_keeps_its_earliest_rating_so_that_none_comes_from_the_future(frame):
    frame = frame.assign(rating=frame["time"] % 5 + 1)
    once, twice = (
        fr.load(x, {"data.feedback": "ratings"}) for x in (frame, pd.concat([frame.assign(rating=9, time=99), frame]))
    )
    assert np.array_equal(once.ratings, twice.ratings)


@pytest.mark.parametrize(
    ("ratings", "message"),
    [(["good"], "row 1: the rating is 'good', which is not a number"), ([None], "row 1"), ([3], "Every training")],
)
def test_bad_ratings_are_refused_by_name(frame, ratings, message):
    with pytest.raises(fr.InputError, match=message):
        fr.load(frame.assign(rating=ratings + [3] * (len(frame) - 1)), {"data.feedback": "ratings"})


def test_data_with_no_ratings_names_their_key(frame):
    with pytest.raises(fr.InputError, match=r"data\.rating_column"):
        fr.load(frame, {"data.feedback": "ratings"})
