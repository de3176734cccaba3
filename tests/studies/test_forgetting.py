"""Forgetting users: the run that results, the folder, and what a kill leaves."""

import base64
import errno
import itertools
import json
import os
import shutil
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import (
    FEATURES,
    ITEMS,
    SMALL,
    USERS,
    assert_close,
    by_user,
    command,
    every_structure,
    history_of,
    small,
    suited,
)

import fedjax_rec as fr
from fedjax_rec.data import ItemLists
from fedjax_rec.data.forgetting import Erasure
from fedjax_rec.reports.list_files import write_lists
from fedjax_rec.runs import replacing
from fedjax_rec.storage import checkpoints
from fedjax_rec.studies.forgetting.other_files import check_other_files

KEYS = SMALL | {"rounds": 4, "eval.every": 2, "participation": 0.5}


def weights(result):
    return jax.device_get(result.state.shared)


def assert_same_run(one, other, tolerance=0):
    assert_close(weights(one), weights(other), tolerance)
    histories = (x.history.drop(columns="seconds") for x in (one, other))
    pd.testing.assert_frame_equal(*histories, rtol=tolerance, atol=tolerance)
    assert one.test == pytest.approx(other.test) and one.best_round == other.best_round
    assert one.data.fingerprint == other.data.fingerprint and one.config == other.config


def everything_in(folder):
    """Every file's bytes, and those of each array in an archive."""
    for path in filter(os.path.isfile, folder.rglob("*")):
        yield path.read_bytes()
        if path.suffix == ".npz":
            yield from (x.tobytes() for x in np.load(path).values())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("saved")
    fr.run(data=tiny, config=KEYS, out=out)
    return out


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


@pytest.fixture(scope="module")
def changed(frame):
    """The user with the longest history has a short one, of other items. Nobody else has the first."""
    user = frame["user"].value_counts().index[0]
    own = pd.DataFrame({"user": user, "item": ["i99", *(f"i{i:02}" for i in range(3, 30, 4))], "time": range(8)})
    return user, fr.load(pd.concat([frame[frame["user"] != user], own]))


@every_structure("calibrated-sam")
def test_two_runs_that_differ_in_one_user_are_equal_once_that_user_is_forgotten(tiny, changed, method):
    user, other = changed
    runs = [fr.run(data=suited(data, method), config=small(method), rounds=3) for data in (tiny, other)]
    assert not runs[0].ranks.equals(runs[1].ranks)
    first, second = (fr.forget(run, user) for run in runs)
    assert_same_run(first, second)
    lists = first.recommend(k=1)
    assert first.exact and first.status == "ok" and set(lists["user"]) <= set(tiny.user_ids) - {user}
    pd.testing.assert_frame_equal(
        lists[lists["user"] == "u12"][["item", "score"]].reset_index(drop=True), first.recommend("u12", k=1), atol=1e-4
    )


def test_it_is_the_run_in_which_they_never_took_part_but_for_its_own_noise(tiny, saved):
    users = ["u03", "u07"]
    forgotten = fr.forget(fr.load_run(saved), users)
    absent = KEYS | {"network.chances": ~np.isin(tiny.user_ids, users)}
    old_noise = fr.run(data=tiny, config=absent).history["loss"]
    quiet = {"privacy.noise": 0}
    without_noise = fr.forget(fr.run(data=tiny, config=KEYS | quiet), users), fr.run(data=tiny, config=absent | quiet)
    assert_close(*(x.history["loss"].tolist() for x in without_noise), 1e-6)
    assert forgotten.history["loss"].tolist() != pytest.approx(old_noise.tolist(), rel=1e-6)
    assert forgotten.data.item_ids.tolist() == tiny.item_ids.tolist() and not set(users) & set(forgotten.ranks["user"])
    assert [forgotten.data.test[user].tolist() for user in (2, 3, 4)] == [[*tiny.test[2]], [], [*tiny.test[4]]]


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", ["laplace", "privunit", "central-gaussian"])
def test_each_forgetting_draws_other_noise(tiny, mechanism):
    keys = KEYS | {"participation": 1.0, "privacy.mechanism": mechanism, "privacy.epsilon": 0.01, "rounds": 1}
    runs = [fr.run("fedmf", tiny, keys | {"privacy.clip": 1e-3})]
    for user in ("u01", "u02"):
        runs.append(fr.forget(runs[-1], user))
    start = runs[0].sim.init(jax.random.key(0)).shared["Q"]
    correlations = np.corrcoef([np.ravel(weights(run)["Q"] - start) for run in runs])
    assert np.abs(np.triu(correlations, 1)).max() < 0.4 and runs[-1].config["data.forgotten"] == 2


@pytest.mark.parametrize(
    "keys",
    [
        {},
        pytest.param(
            {"engine.classes": 3, "upload.feedback": True, "upload.top": 5, "privacy.noise": 0}, marks=pytest.mark.slow
        ),
        pytest.param({"method": "perfedrec"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_folder_and_its_result_forget_alike(tiny, tmp_path, keys):
    result = fr.run(data=tiny, config=KEYS | {"checkpoint.every": 1, "checkpoint.keep": 9} | keys, out=tmp_path)
    in_place = fr.forget(tmp_path, "u04")
    assert_same_run(in_place, fr.forget(result, "u04"), 1e-4)
    assert_same_run(fr.load_run(tmp_path), in_place, 1e-9)


def shows(folder, *ids):
    """Whether a file, or an array in an archive, has one of these ids in a spelling that any of our writers has."""
    texts = {text for x in ids for text in (x, json.dumps(x)[1:-1], ascii(x)[1:-1], x.replace('"', '""'))}
    traces = [text.encode(encoding) for text in texts for encoding in ("utf-8", "utf-16-le", "utf-32-le")]
    return any(trace in content for content in everything_in(folder) for trace in traces)


HER = 'jos"é'
HER_ITEMS = ["Hér first", "hér second", "HÉR SECOND", "hér last"]  # a note names two, and the last is held out


@pytest.fixture(scope="module")
def with_her(frame):
    own = pd.DataFrame({"user": HER, "item": ["i01", "i02", "i05", *HER_ITEMS], "time": range(7)})
    items = pd.concat([ITEMS, pd.DataFrame({"item": [*HER_ITEMS, "unseen"], "tags": [*["t1|hér tag"] * 4, "t2"]})])
    users = pd.concat([USERS, pd.DataFrame({"user": [HER], "group": "a hér group", "age": 30})])
    features = {"data.item_features": items, "data.user_features": users}
    return fr.load(pd.concat([frame, own]), features)


@pytest.mark.parametrize(
    ("method", "strategy"),
    [
        ("fedfm", "warm"),
        ("popularity", "exact"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (("fedfm", "exact"), ("calibrated-sam", "warm"), ("fedrap", "warm"), ("gpfedrec", "warm"))
        ),
    ],
)
def test_the_items_and_the_categories_that_only_they_had_go_too(with_her, tmp_path, method, strategy):
    hers = HER, *HER_ITEMS, "hér tag", "hér group"
    before = fr.run(data=with_her, config=small(method), rounds=1, out=tmp_path)
    assert all(shows(tmp_path, x) for x in hers)
    after = fr.forget(tmp_path, HER, strategy)
    assert not shows(tmp_path, *hers) and after.data.items == 30 and after.data.item_features.further == ("unseen",)
    assert set(fr.load_run(tmp_path).recommend(k=99)["item"]).isdisjoint(HER_ITEMS)
    assert after.data.item_ids[after.data.train[1]].tolist() == before.data.item_ids[before.data.train[1]].tolist()


@pytest.mark.slow
def test_warm_goes_on_from_the_rows_of_the_items_and_the_features_that_stay(with_her):
    before = fr.run(data=with_her, config=small("fedfm") | {"server.lr": 1e-20}, rounds=1)
    after = fr.forget(before, HER, "warm")
    for name, rows in {
        "Q": lambda data: data.item_ids,
        "F": lambda data: data.encoded_items.names,
        "U": lambda data: data.encoded_users.names,
    }.items():
        places = pd.Index(rows(before.data)).get_indexer(rows(after.data))
        assert len(places) < len(rows(before.data)) and places.max() >= len(places)
        assert_close(weights(after)[name], weights(before)[name][places])


def test_their_items_leave_the_candidates_that_came_with_the_data(with_her):
    everything = ItemLists.from_pairs(np.ones(with_her.items, int), np.arange(with_her.items), with_her.users)
    data = replace(with_her, candidates={"test": everything})
    assert Erasure.of([HER], data).from_run(data).candidates["test"][1].tolist() == list(range(30))


@pytest.mark.parametrize("user", ["josé", 'a"b', "=1+1", "a\\b", "two\nlines", "😀", "x😀y", "<&>", "7", "名前"])
@pytest.mark.parametrize("name", ["lists.csv", "lists.jsonl", "lists.xlsx", "lists.parquet", "lists.txt"])
def test_a_list_file_of_ours_is_never_passed_over(tmp_path, user, name):
    for columns in (["user", "rank", "item", "score"], ["item", "score"]):
        with (tmp_path / name).open("wb") as file:
            write_lists(pd.DataFrame({"user": [user], "rank": 1, "item": "i", "score": 0.5})[columns], name, file)
        with pytest.raises(fr.InputError, match=f"{name} is not the run's own"):
            check_other_files(tmp_path, [user])


@pytest.mark.parametrize(
    "text",
    [
        *("JOSÉ", "jose\u0301", "jos\\u00e9", "jos\\xe9", "jos\\xc3\\xa9", "jos%C3%A9", "jos&eacute;", "jos&#233;"),
        *('"one\\njos\\u00e9"', "user_josé", base64.b64encode("josé, ".encode() * 9).decode()),
    ],
)
def test_an_id_is_found_in_any_spelling(tmp_path, text):
    (tmp_path / "notes.txt").write_text("On joséphine and jose, with 100% of C:\\users", "utf-8")
    check_other_files(tmp_path, ["josé"])
    (tmp_path / "notes.txt").write_text(f"About {text}.", "utf-8")
    with pytest.raises(fr.InputError, match=r"notes\.txt is not the run's own"):
        check_other_files(tmp_path, ["josé"])


def test_an_id_is_found_in_a_files_name(tmp_path):
    (tmp_path / "about u05").mkdir()
    with pytest.raises(fr.InputError, match="its name may show them"):
        check_other_files(tmp_path, ["u05"])


def test_a_user_who_is_only_in_the_start_is_forgotten(frame, saved, tmp_path):
    fr.run(data=fr.load(frame[frame["user"] != "u00"]), config=KEYS, init=saved, out=tmp_path)
    assert shows(tmp_path, "u00")
    with pytest.raises(fr.InputError, match="started from another's parameters"):
        fr.forget(tmp_path, "u00")
    after = fr.forget(tmp_path, "u00", "warm")
    assert not shows(tmp_path, "u00") and after.summary()["forgotten"] == {"users": 1, "exact": False}


@pytest.mark.slow
def test_under_poisson_the_new_run_has_coins_of_its_own():
    data = fr.load("synthetic", {"data.clients": 100, "data.items": 30})
    keys = SMALL | {"privacy.mechanism": "central-gaussian", "cohort.rule": "poisson", "participation": 0.5}
    before = fr.run(data=data, config=keys, rounds=1)
    first, second = (by_user(x.sim, x.state.clients.rounds) for x in (before, fr.forget(before, "0")))
    assert 0.3 < np.mean(first == second) < 0.7


@pytest.mark.parametrize("strategy", ["exact", pytest.param("warm", marks=pytest.mark.slow)])
def test_no_file_of_the_folder_holds_them_and_it_still_opens_and_resumes(folder, strategy):
    before = fr.load_run(folder)
    vector = before.sim.private(before.state)["p"][5].tobytes()
    (folder / "notes.txt").write_text("On the effect of u055 and others")
    (folder / "ranks.npz.partial").write_text("u05")
    done = command("forget", folder, "--users", "u05", "--strategy", strategy)
    assert done.returncode == 0 and ("NOT EXACTLY" in done.stdout) == (strategy == "warm"), done.stderr

    (folder / "notes.txt").unlink()
    traces = vector, b'u05"', b"u05,", "u05".encode("utf-32-le")
    assert not any(trace in content for content in everything_in(folder) for trace in traces)
    assert not list(folder.glob(".*")) and not list(folder.glob("*.partial"))
    after = fr.load_run(folder)
    assert after.summary()["forgotten"] == {"users": 1, "exact": strategy == "exact"} and len(after.ranks) == 12
    assert after.privacy["epsilon_total"] >= 10_000 + (strategy == "warm") * before.privacy["epsilon_total"]
    with pytest.raises(fr.InputError, match="No user 'u05'"):
        after.recommend("u05")
    with pytest.raises(fr.InputError, match="source would bring back" if strategy == "exact" else "started from"):
        fr.run(config=folder / "config.toml")
    assert len(fr.run(out=folder, resume=True, rounds=6).history) == 6


@pytest.mark.slow
def test_their_features_and_the_notes_that_name_them_go_too(frame, tmp_path):
    names = {"u04": "N/A"}
    users = USERS.assign(user=USERS["user"].replace(names), group=USERS["group"].mask(USERS.index == 4, "only hers"))
    data = fr.load(frame.replace(names), FEATURES | {"data.user_features": users})
    fr.run("fedfm", data, KEYS, out=tmp_path)
    assert any(b"only hers" in x for x in everything_in(tmp_path)) and "N/A" in str(data.notes)
    result = fr.forget(tmp_path, "N/A")
    assert not any(trace in x for x in everything_in(tmp_path) for trace in (b"only hers", b"N/A"))
    assert result.by_group("group")["users"].sum() == 12


@pytest.mark.slow
def test_a_folder_of_skew_is_measured_again(tiny, tmp_path):
    fr.skew("fedmf", tiny, KEYS, out=tmp_path)
    fr.forget(tmp_path, ["u02"])
    assert "u02" not in set(pd.read_csv(tmp_path / "clients.csv")["user"])
    assert pd.read_csv(tmp_path / "skew.csv")["skew_mean"].equals(history_of(tmp_path)["skew_mean"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format-1", "format-2", "format-1-skew", "format-2-centralised"])
def test_a_run_of_an_earlier_format_forgets(name, tmp_path):
    copy = shutil.copytree(os.path.join(os.path.dirname(__file__), "..", "stored", name), tmp_path / "run")
    result = fr.forget(copy, "3")
    assert fr.load_run(copy).test == result.test and "3" not in set(result.ranks["user"])
    assert {path.name for path in (copy / "checkpoints").glob("*/*")} == {"arrays.npz"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--users", "u01,nobody,u99"], "no user 'nobody', 'u99'. Nothing was erased"),
        (["--users", ""], "at least one user"),
        (["--users", ",".join(f"u{i:02}" for i in range(13))], "nobody would be left"),
        (["--users", "u01", "--strategy", "quick"], "must be one of exact, warm"),
        (["--users", "u01", "--rounds", "2"], "applies to the strategy warm"),
        (["--users", "u01", "--set", "client.lr=9"], "That is not the run"),
        (["--users", "u06"], "lists.csv is not the run's own"),
    ],
)
def test_a_refusal_erases_nothing(folder, arguments, message):
    (folder / "lists.csv").write_text("user,item\nu06,i01\n")
    before = contents(folder)
    done = command("forget", folder, *arguments)
    assert done.returncode == 2 and message in done.stderr and contents(folder) == before


def test_a_full_disk_leaves_the_old_folder(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(folder)
    monkeypatch.setattr(checkpoints, "save", full)
    with pytest.raises(fr.InputError, match=r"No space left on device\. Once it can, the same command forgets"):
        fr.forget(folder, "u01")
    assert contents(folder) == before


def test_a_kill_at_any_step_leaves_the_old_folder_or_the_new_and_the_same_command_finishes(
    folder, tmp_path, monkeypatch
):
    old = json.loads((folder / "summary.json").read_text())["data"]["fingerprint"]
    moments = []

    def watched(function):
        def copying_first(path, *arguments, **options):
            staging = replacing.STAGED in str(path) and replacing.COMMITTED not in str(arguments)
            if str(path).startswith(str(folder)) and not (staging and len(moments) > 2):
                moments.append(shutil.copytree(folder, tmp_path / f"killed-{len(moments)}"))
            return function(path, *arguments, **options)

        return copying_first

    with monkeypatch.context() as patch:
        for module, name in ((os, "rename"), (os, "replace"), (os, "unlink"), (shutil, "rmtree")):
            patch.setattr(module, name, watched(getattr(module, name)))
        new = fr.forget(folder, "u01").data.fingerprint
    found = [fr.load_run(path).data.fingerprint for path in moments]
    assert [name for name, _ in itertools.groupby(found)] == [old, new] and found.count(new) > 10
    for path in moments[2], moments[found.index(new) + 1], moments[-3]:
        assert fr.forget(path, "u01").data.fingerprint == new
        assert {x.name for x in path.iterdir()} == {x.name for x in folder.iterdir()}


@pytest.mark.slow
def test_the_audit_finds_users_before_and_less_after_warm():
    data = fr.load("synthetic", {"data.clients": 200, "data.items": 400})
    result = fr.run("fedmf", data, {"rounds": 40, "eval.every": 40})
    table = fr.privacy.audit_forgetting(result, data.user_ids[:40]).table.set_index("strategy")
    assert table["trace"]["before"] > table["trace_ci"]["before"] and table["trace"]["exact"] == 0
    assert table["rounds"].tolist() == [40, 4, 40] and table["trace"]["warm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedfm", "fedrec", "sasrec", "gpfedrec", "perfedrec", "fcf"])
def test_the_audit_takes_any_federated_method(tiny, method):
    result = fr.run(data=suited(tiny, method), config=small(method), rounds=2)
    assert np.isfinite(fr.privacy.audit_forgetting(result, ["u01", "u02", "u03"]).table["trace"]).all()


@pytest.mark.slow
def test_a_run_that_started_from_another_forgets_only_inexactly(tiny, saved, tmp_path):
    fr.run(data=tiny, config=KEYS, init=saved, out=tmp_path)
    with pytest.raises(fr.InputError, match="started from another's parameters"):
        fr.forget(tmp_path, "u05")
    assert not fr.forget(tmp_path, "u05", "warm").exact
    assert not any(b'u05"' in x for x in everything_in(tmp_path))
