"""Feature and rating files as people publish them. Each is read rightly, or refused with advice that works."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import command

import fedjax_rec as fr

IDS = np.arange(1, 25)
LOG = pd.DataFrame([(f"u{u}", 1 + (2 * u + i) % 24) for u in range(12) for i in range(6)], columns=["user", "book_no"])
WORDS = np.array(["war", "first aid", "maps", "l'été", "law"])
TAGS = [sorted({WORDS[i % 5], WORDS[i * i % 5], WORDS[i % 3]}) for i in IDS]
BOOKS = pd.DataFrame({"book_no": IDS, "shelf": WORDS[IDS * 7 % 5], "pages": 100.0 + IDS * IDS % 37})
RIGHT = {"shelf": [[x] for x in BOOKS["shelf"]], "pages": BOOKS["pages"].tolist()}
TAGGED = RIGHT | {"tags": TAGS}
CODES = [sorted({str(2 + i % 5), str(2 + i % 3)}) for i in IDS]
GAPS = [None if i % 8 == 0 else x for i, x in zip(IDS, RIGHT["pages"], strict=True)]
RATINGS = {"data.feedback": "ratings", "data.split": "none"}


def values_of(data):
    """Each column's value for the items 1 to 24: its labels, or its number."""
    rows = pd.Index(data.item_ids).get_indexer(IDS.astype(str))
    found = {}
    for column in data.item_features.columns:
        if column.labels:
            found[column.name] = [[column.labels[i] for i in column.values[[row]].indices] for row in rows]
        else:
            found[column.name] = [None if np.isnan(x) else x for x in column.values[rows, 0]]
    return found


def advice(refusal):
    return [{key: value} for key, value in re.findall(r"(data\.\w+)=(\S+) ", str(refusal.value))]


def csv(frame, **options):
    return "books.csv", frame.to_csv(**{"index": False} | options)


def source(tmp_path, given):
    if not isinstance(given, tuple):
        return given
    name, content = given
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def renamed(columns, *names):
    return dict(zip(names, columns.values(), strict=True))


def with_tags(write):
    return BOOKS.assign(tags=list(map(write, TAGS)))


def with_gaps(mark):
    return BOOKS.assign(pages=[mark if x is None else x for x in GAPS])


RECORDS = [[{"id": len(x), "name": x} for x in tags] for tags in json.loads(json.dumps(TAGS))]
PLAIN = [list(map(str, tags)) for tags in TAGS]
READ = {
    "a row counter first": (csv(BOOKS, index=True), RIGHT),
    "a counter from 1, as R writes it": (csv(BOOKS[::-1].set_axis(IDS), index=True), RIGHT),
    "a sorted frame": (BOOKS.sort_values("shelf"), RIGHT),
    "a frame after reset_index": (BOOKS.sort_values("shelf").reset_index(), RIGHT),
    "ids in the index": (BOOKS.set_index("book_no").rename_axis(None).sort_values("shelf"), RIGHT),
    "ids in the index, beside a brand's": (
        BOOKS.set_index("book_no").rename_axis(None).assign(brand_id=IDS % 3),
        RIGHT | {"brand_id": [["1"], ["2"], ["0"]] * 8},
    ),
    "ids in the index and a column": (BOOKS.set_index("book_no", drop=False), RIGHT),
    "another name, last": (csv(BOOKS[["pages", "shelf", "book_no"]].rename(columns={"book_no": "code"})), RIGHT),
    "a usual name beside a counter": (csv(BOOKS.rename(columns={"book_no": "item_id"}), index=True), RIGHT),
    "the log's name beside another id": (
        csv(BOOKS.assign(id=IDS[::-1])[["id", *BOOKS]]),
        RIGHT,
    ),
    "a cell that is a usual name": (
        csv(BOOKS.assign(kind=["Series", "Movie", "Customer"] * 8)),
        RIGHT | {"kind": [["Series"], ["Movie"], ["Customer"]] * 8},
    ),
    "no header, and a first id that the log lacks": (
        ("books.csv", "99,war,100\n" + csv(BOOKS, header=False)[1]),
        renamed(RIGHT, "column 2", "column 3"),
    ),
    "ids with a point": (csv(BOOKS.assign(book_no=1.0 * IDS)), RIGHT),
    "letters and spaces in other forms": (
        ("books.csv", csv(BOOKS)[1].replace("é", "e\u0301", 3).replace(" ", "\xa0", 1)),
        RIGHT,
    ),
    "a total": (("books.csv", csv(BOOKS)[1] + "Total,,n.a.\n"), RIGHT),
    "a header that comes again": (("books.csv", csv(BOOKS[:9])[1] + csv(BOOKS[9:])[1]), RIGHT),
    "records in a cell": (csv(BOOKS.assign(tags=list(map(str, RECORDS)))), RIGHT),
    "one record in a cell": (csv(BOOKS.assign(tags=[json.dumps(x[0]) for x in RECORDS])), RIGHT),
    "records in JSON": (("books.jsonl", BOOKS.assign(tags=RECORDS).to_json(orient="records", lines=True)), RIGHT),
    "records in Parquet": (("books.parquet", BOOKS.assign(tags=[x[0] for x in RECORDS]).to_parquet()), RIGHT),
    "lists as JSON writes them": (csv(BOOKS.assign(tags=list(map(json.dumps, PLAIN)))), TAGGED),
    "lists as Python 2 wrote them": (
        csv(with_tags(lambda x: f"[{', '.join('u' + ascii(str(t)) for t in x)}]")),
        TAGGED,
    ),
    "lists with no quotes": (csv(with_tags(lambda x: f"[{', '.join(x)}]")), TAGGED),
    "lists as Postgres writes them": (csv(with_tags(lambda x: "{" + ",".join(x) + "}")), TAGGED),
    "punctuation in a list": (csv(with_tags(lambda x: "|".join([*x, "-", ""]))), TAGGED),
    "RecBole's words, one with a comma": (
        ("books.item", "item_id:token\tw:token_seq\n" + "".join(f"{i}\ta b{',' * int(i == 1)} c\n" for i in IDS)),
        {"w": [["a", "b,", "c"]] + [["a", "b", "c"]] * 23},
    ),
    "digits that Parquet stores as text": (
        ("books.parquet", BOOKS.assign(zip=(9000 + IDS % 2).astype(str)).to_parquet()),
        RIGHT | {"zip": [["9001"], ["9000"]] * 12},
    ),
    "a backslash and N": (csv(with_gaps("\\N")), RIGHT | {"pages": GAPS}),
    "a row for each tag": (csv(BOOKS.assign(tags=TAGS).explode("tags")), TAGGED),
    "rows that repeat": (csv(pd.concat([with_tags("|".join), with_tags("|".join)[:4]])), TAGGED),
    "decimal commas": (csv(BOOKS.assign(pages=IDS / 4), sep="\t", decimal=","), RIGHT | {"pages": list(IDS / 4)}),
}


@pytest.mark.parametrize("name", READ)
def test_an_ordinary_shape_is_read(tmp_path, name):
    given, right = READ[name]
    data = fr.load(LOG, {"data.item_features": source(tmp_path, given)})
    assert values_of(data) == right
    assert data.item_features.further == (("99",) if name.startswith("no header") else ())
    assert any("left out what holds records: tags" in note for note in data.notes) == ("record" in name)


# Each has what the first, the second and any further advice in its refusal must give.
REFUSED = {
    "two columns of ids": (
        csv(BOOKS.rename(columns={"book_no": "code"}).assign(rank=IDS[::-1])),
        RIGHT | {"rank": list(IDS[::-1])},
        {"code": list(IDS[::-1])} | {name: x[::-1] for name, x in RIGHT.items()},
    ),
    "a range among numbers": (
        csv(with_gaps("6-8").rename(columns={"pages": "page count"})),
        {"shelf": RIGHT["shelf"], "page count": [[str(x or "6-8")] for x in GAPS]},
        {"shelf": RIGHT["shelf"], "page count": GAPS},
        {"shelf": RIGHT["shelf"]},
    ),
    "two codes and a comma": (
        csv(BOOKS.assign(tags=list(map(",".join, CODES))), sep="\t"),
        RIGHT | {"tags": CODES},
        RIGHT | {"tags": [float(".".join(x)) for x in CODES]},
        RIGHT,
    ),
    "thousands or decimals": (
        csv(BOOKS.assign(sold=[f"{1000 * i + 123:,}" for i in IDS])),
        RIGHT | {"sold": list(1000 * IDS + 123)},
        RIGHT,
    ),
    "a row for each tag, with weights": (
        csv(BOOKS.assign(tags=TAGS).explode("tags").assign(weight=lambda x: x["tags"].str.len() + 50)),
        TAGGED,
        TAGGED | {"weight": [sorted({str(len(x) + 50) for x in tags}) for tags in TAGS]},
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_each_advice_of_a_refusal_changes_one_column_and_keeps_the_others(tmp_path, name):
    given, *rights = REFUSED[name]
    keys = {"data.item_features": source(tmp_path, given)}
    with pytest.raises(fr.InputError) as refusal:
        fr.load(LOG, keys)
    assert [values_of(fr.load(LOG, keys | setting)) for setting in advice(refusal)] == rights


def test_advice_keeps_what_was_given_before(tmp_path):
    file = source(tmp_path, csv(with_gaps("x").assign(cost=with_gaps("y")["pages"], more=IDS % 2)))
    for keys, names in (({}, "shelf pages cost more"), ({"data.item_feature_columns": "pages,cost"}, "pages cost")):
        keys = keys | {"data.item_features": file}
        for _ in range(2):
            with pytest.raises(fr.InputError) as refusal:
                fr.load(LOG, keys)
            keys |= advice(refusal)[0]
        assert list(values_of(fr.load(LOG, keys))) == names.split()


@pytest.mark.parametrize(
    "frame",
    [
        BOOKS.assign(book_no=IDS + 500).sort_values("shelf"),
        BOOKS.drop(columns="book_no").sort_values("shelf"),
        BOOKS.assign(book_no=IDS + 500, rank=IDS),
    ],
    ids=["beside other ids", "alone", "a rank"],
)
def test_the_rows_numbers_are_never_taken_for_ids_that_count_from_1(frame):
    with pytest.raises(fr.InputError, match="Cannot tell which column"):
        fr.load(LOG, {"data.item_features": frame})


def test_a_file_with_nothing_but_records_gives_no_features_and_says_so():
    data = fr.load(LOG, {"data.item_features": dict(zip(IDS, RECORDS, strict=True))})
    assert data.item_features is None and "check: item features: left out what holds records" in str(data.notes)


def test_a_padding_row_is_no_item():
    vectors = np.arange(50.0).reshape(25, 2)
    assert "row 0 may be padding" in str(fr.load(LOG, {"data.item_features": vectors}).notes)
    vectors[0] = 0
    data = fr.load(LOG, {"data.item_features": vectors})
    assert data.item_features.further == () and values_of(data) == {"matrix": list(2.0 * IDS)}


def test_a_stored_data_set_remembers_the_logs_names(tmp_path):
    fr.run("popularity", LOG, out=tmp_path)
    features = {"data.item_features": BOOKS.assign(id=IDS[::-1])}
    assert values_of(fr.load(fr.load_run(tmp_path).data, features)) == RIGHT


STARS = np.resize([1, 3, 4, 4, 5, 2, 3, 4, 5, 5, 3, 4], 72)


@pytest.mark.parametrize(
    ("code", "scale"),
    [(0, STARS + 5), (-1, STARS), (0, STARS), (99, STARS), (0.0, STARS / 2 + 2)],
    ids=["a gap", "minus one", "a valley", "99", "halves"],
)
def test_a_pile_at_a_code_is_refused_until_a_key_says_whether_it_counts(code, scale):
    unrated = np.arange(72) % 5 >= 3
    log = LOG.assign(rating=np.where(unrated, code, scale))
    with pytest.raises(fr.InputError, match=f"The rating {code:g} of user .* as are 27 more") as refusal:
        fr.load(log, RATINGS)
    without, with_them = advice(refusal)
    for keys in (without, {"data.missing": f"{code:g}"}):
        assert sorted(fr.load(log, RATINGS | keys).ratings) == sorted(scale[~unrated])
    assert sorted(fr.load(log, RATINGS | with_them).ratings) == sorted(log["rating"])


@pytest.mark.parametrize("mark", ["\\N", "?", "NA", "", "-"])
def test_a_mark_for_no_rating_is_refused_with_its_key(tmp_path, mark):
    file = source(tmp_path, csv(LOG.assign(rating=[mark if i % 9 == 0 else x for i, x in enumerate(STARS)])))
    with pytest.raises(fr.InputError, match="line 2: the rating is") as refusal:
        fr.load(file, RATINGS)
    [setting] = advice(refusal)
    assert sorted(fr.load(file, RATINGS | setting).ratings) == sorted(np.delete(STARS, slice(0, None, 9)))


@pytest.mark.parametrize("more", [{}, {"votes": np.arange(72) % 30}], ids=["four columns", "five"])
def test_with_no_header_a_rating_that_has_rivals_is_refused(tmp_path, more):
    file = source(tmp_path, csv(LOG.assign(kind=1 + np.arange(72) % 19, rating=STARS, **more), header=False, sep="\t"))
    with pytest.raises(fr.InputError, match="As to the rating") as refusal:
        fr.load(file, RATINGS)
    assert advice(refusal)[0] == {"data.rating_column": "4"} and {"data.rating_column": "3"} in advice(refusal)
    assert sorted(fr.load(file, RATINGS | advice(refusal)[0]).ratings) == sorted(STARS)


@pytest.mark.parametrize("name", ["date_{}", "Rated{}", "{}_of_visit"])
def test_a_date_in_parts_is_read_under_any_common_name(name):
    dates = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(72) * 37 % 800, "D"))

    def parts(name, dates):
        return {name.format(part): getattr(dates.dt, part).to_numpy() for part in ("day", "month", "year")}

    right = fr.load(LOG.assign(time=dates)).fingerprint
    log = LOG.rename(columns={"book_no": "item"}).assign(**parts(name, dates), **parts("release_{}", dates[::-1]))
    assert fr.load(log).fingerprint == right != fr.load(LOG).fingerprint
    two = log.assign(**parts("paid_{}", dates[::-1]))
    with pytest.raises(fr.InputError, match="each begin a date") as refusal:
        fr.load(two)
    assert fr.load(two, advice(refusal)[0]).fingerprint == right


def test_a_run_shows_what_it_read(tmp_path):
    LOG.assign(stars=STARS).to_csv(tmp_path / "log.csv", index=False)
    keys = "data.feedback=ratings", f"data.item_features={source(tmp_path, csv(BOOKS[:18]))}", "model.dim=2"
    options = [word for key in keys for word in ("--set", key)]
    shown = command("run", "--method", "ials", "--rounds", 1, "--data", tmp_path / "log.csv", *options).stdout
    assert "Read ratings: 'stars', from 1 to 5." in shown
    assert "Read item features: 'shelf', 'pages', by the ids in 'book_no', which match 75% of the 24 items." in shown
