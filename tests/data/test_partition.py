"""Which silo each user is in."""

import numpy as np
import pytest
from helpers import command, settings

import fedjax_rec as fr
from fedjax_rec.data import silo_table

SOME = {"data.clients": 600, "data.items": 200}


@pytest.fixture(scope="module")
def data():
    return fr.load("synthetic", SOME)


def test_the_dial_makes_silos_less_alike(data):
    tables = [
        silo_table(fr.load(data, {"data.silos": 6} | keys))
        for keys in ({}, *({"data.silo_alpha": x} for x in (100, 1, 0.05)))
    ]
    excess = [np.average(x["distance"] - x["at_random"], weights=x["users"]) for x in tables]
    assert list(tables[0]["users"]) == [100] * 6 and max(map(abs, excess[:2])) < 0.02 < excess[2] < excess[3]


@pytest.mark.parametrize("alpha", [1e-6, 0.01, 1e9])
@pytest.mark.parametrize("silos", [1, 7, 200, 599])
def test_no_silo_is_empty(data, silos, alpha):
    sizes = np.bincount(fr.load(data, {"data.silos": silos, "data.silo_alpha": alpha}).silo_of)
    assert len(sizes) == silos and sizes.min() > 0


def test_a_partition_follows_the_seed_and_not_the_order_of_the_rows(frame):
    keys = {"data.silos": 4, "data.silo_alpha": 1}
    first = fr.load(frame, keys)
    assert np.array_equal(first.silo_of, fr.load(frame.sample(frac=1, random_state=0), keys).silo_of)
    assert np.array_equal(first.silo_of, fr.load(fr.load(frame, {"data.silos": 2}), keys).silo_of)
    assert not np.array_equal(first.silo_of, fr.load(frame, keys | {"data.seed": 1}).silo_of)


def test_a_column_names_the_silos_as_text(frame, tmp_path):
    named = frame.assign(shop=frame["user"].map(lambda user: ["007", "=x", "7"][int(user[1:]) % 3]))
    named.to_csv(tmp_path / "log.csv", index=False)
    for source in (named, tmp_path / "log.csv"):
        data = fr.load(source, {"data.silo_column": "shop"})
        assert list(data.silo_ids[data.silo_of]) == (["007", "=x", "7"] * 5)[:13]
    named.loc[named.index[-1], "shop"] = "other"
    with pytest.raises(fr.InputError, match="The user 'u12' is in two silos, '007' and 'other'"):
        fr.load(named, {"data.silo_column": "shop"})
    with pytest.raises(fr.InputError, match="every row needs a silo"):
        fr.load(named.assign(shop=named["shop"].mask(named.index == 3)), {"data.silo_column": "shop"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.silos": 14}, "above the data's 13 users"),
        ({"data.silo_alpha": 1}, "needs their number in data.silos"),
        ({"data.silos": 2, "data.silo_alpha": 0}, "at least"),
        ({"data.silos": 2, "data.silo_column": "time"}, "not both"),
        ({"data.silo_column": "shop"}, "is not the name"),
    ],
)
def test_a_bad_partition_is_refused(frame, keys, message):
    with pytest.raises(fr.InputError, match=message):
        fr.load(frame, keys)


def test_the_command_shows_each_silo():
    done = command("data", "synthetic", *settings(SOME | {"data.silos": 3}))
    assert (
        done.returncode == 0 and done.stdout.count(" 200 ") >= 3 and "dealt at random" in " ".join(done.stdout.split())
    )
