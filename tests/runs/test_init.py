"""A run that starts from another's parameters."""

import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_close, command, parameters, settings

import fedjax_rec as fr

KEYS = SMALL | {"rounds": 2, "engine.classes": 2}
STILL = KEYS | {"client.lr": 1e-20, "buffer.lr": 1e-20, "server.lr": 1e-20, "rounds": 1}  # rounds that move nothing


@pytest.fixture(scope="module")
def first(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    return fr.run(data=tiny, config=KEYS, out=out), out


def test_a_result_and_its_folder_give_the_same_start(first, tiny):
    result, out = first
    runs = [fr.run(data=tiny, config=STILL, init=source) for source in (result, out)]
    assert runs[0].config["init"] == runs[1].config["init"] and runs[0].test == runs[1].test
    before, after = (parameters(x.sim, x.state) for x in (result, runs[0]))
    assert_close({name: after[name] for name in "QpAB"}, {name: before[name] for name in "QpAB"})
    assert "Started from Q, p, A, B, prior of calibrated-sam at its round 2." in runs[0].notes()


def test_users_are_matched_by_id_and_their_rows_by_item(first, frame):
    result, _ = first
    # One user leaves, one comes first in the order, and all train on two more items.
    other = fr.load(frame.replace({"user": {"u05": "a"}}), {"data.split": "none"})
    started = fr.run(data=other, config=STILL | {"engine.classes": 1}, init=result)
    before, after = (x.sim.private(x.state) for x in (result, started))
    old = pd.Index(result.data.user_ids).get_indexer(other.user_ids)
    assert old[0] == -1 and not np.isin(after["p"][0], before["p"]).any()
    assert_close(after["p"][1:], before["p"][old[1:]])
    for user in range(1, other.users):
        history = result.data.train[old[user]]
        rows = np.searchsorted(other.train[user], history)
        assert_close(after["A"][user, rows], before["A"][old[user], : len(history)], 1e-9)
    assert any("which had 12 of these 13 users" in note for note in started.notes())


@pytest.mark.slow
def test_another_method_takes_what_it_has_and_a_copy_follows_its_source(first, tiny):
    result, _ = first
    started = fr.run("fedapm", tiny, SMALL | {"rounds": 1}, init=result)
    assert any(note.startswith("Started from Q, p of") for note in started.notes())
    table = np.asarray(result.state.shared["Q"])
    state = started.sim.init(jax.random.key(0), shared={"Q": table})
    copies = [name for name, x in started.sim.plan.method.parameters().items() if x.copy_of == "Q"]
    assert copies and all((started.sim.private(state)[name] == table).all() for name in copies)


def test_its_noise_is_its_own_and_its_epsilon_covers_both_runs(first, tiny):
    result, _ = first
    second = fr.run(data=tiny, config=KEYS, init=result)
    third = fr.run(data=tiny, config=KEYS, init=second)
    assert len({tuple(x.state.seed.tolist()) for x in (result, second, third)}) == 3
    assert [x.privacy["epsilon_total"] for x in (result, second, third)] == [20_000, 40_000, 60_000]
    assert "60,000 in all" in third.privacy["statement"] and "the start spent 40,000" in str(third)
    bare = fr.run(data=tiny, config=KEYS | {"privacy.noise": 0})
    assert fr.run(data=tiny, config=KEYS, init=bare).privacy["epsilon_total"] is None


def test_it_resumes_and_opens_without_its_start_but_with_no_other(first, tiny, frame, tmp_path):
    result, out = first
    frame.to_csv(log := tmp_path / "log.csv", index=False)
    shutil.copytree(out, moved := tmp_path / "first")
    assert command("run", "--data", log, *settings(KEYS), "--init", moved, "--out", tmp_path / "next").returncode == 0
    shutil.rmtree(moved)
    resumed = fr.run(out=tmp_path / "next", resume=True, rounds=4)
    whole = fr.run(data=tiny, config=KEYS, init=result, rounds=4)
    assert (resumed.test, resumed.privacy) == (whole.test, whole.privacy)
    assert fr.load_run(tmp_path / "next").notes() == whole.notes()
    with pytest.raises(fr.InputError, match=r"That is not the run in .* it has init=parameters"):
        fr.run(out=tmp_path / "next", resume=True, init=whole)
    with pytest.raises(fr.InputError, match="Pass that run again"):
        fr.run(config=tmp_path / "next" / "config.toml")
    assert fr.run(config=tmp_path / "next" / "config.toml", init=out).test == whole.test


def test_a_start_that_has_seen_the_held_out_items_is_refused(first, tiny, frame):
    everything = fr.run(data=fr.load(frame, {"data.split": "none"}), config=KEYS)
    with pytest.raises(fr.InputError, match="init has trained on 26 of this run's held-out items, such as"):
        fr.run(data=tiny, config=KEYS, init=everything)
    # Nor does a run on other users wash the parameters clean.
    between = fr.run(data=frame.assign(user="x" + frame["user"]), config=KEYS, init=everything)
    with pytest.raises(fr.InputError, match="trained on 26"):
        fr.run(data=tiny, config=KEYS, init=between)


@pytest.mark.slow
def test_a_leaking_start_may_start_only_a_leaking_run(tiny):
    leaky = fr.run(data=tiny, config=KEYS, protocol="published")
    assert fr.run(data=tiny, config=KEYS, protocol="published", init=leaky).status == "ok"
    with pytest.raises(fr.InputError, match="trained on 26"):
        fr.run(data=tiny, config=KEYS, init=leaky)


def test_other_shapes_or_items_are_refused_with_the_difference(first, tiny, frame, tmp_path):
    result, _ = first
    with pytest.raises(fr.InputError, match=r"init has Q of shape \[30, 4\], but this run has Q of shape \[30, 6\]"):
        fr.run(data=tiny, config=KEYS | {"model.dim": 6}, init=result, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(fr.InputError, match="init has none of this run's items: it has ids such as 'i00'"):
        fr.run(data=frame.assign(item="other " + frame["item"]), config=KEYS, init=result)
    with pytest.raises(fr.InputError, match="init applies to a single run"):
        fr.sweep(data=tiny, config=KEYS | {"init": str(first[1])})


@pytest.mark.parametrize("method", ["fedmf", pytest.param("feddecomp", marks=pytest.mark.slow)])
def test_items_are_matched_by_id_and_a_new_one_starts_afresh(frame, tiny, method):
    keys = {"model.dim": 4, "rounds": 1}
    before = fr.run(method, tiny, keys)
    newer = fr.load(frame.replace({"item": {"i03": "a new one"}}))
    still = {"client.lr": 0, "server.lr": 0} | ({"buffer.lr": 0} if method == "feddecomp" else {})
    after = fr.run(method, newer, keys | still, init=before)
    old = pd.Index(tiny.item_ids).get_indexer(newer.item_ids)[1:]
    assert np.array_equal(after.state.shared["Q"][1:], before.state.shared["Q"][old])
    assert np.array_equal(after.state.shared["Q"][0], after.sim.init(after.resolved.rng()).shared["Q"][0])
    assert "29 of these 30 items" in " ".join(after.notes())
    if method == "feddecomp":
        A, was = (x.sim.private(x.state)["A"] for x in (after, before))
        assert np.array_equal(A[:, 1:], was[:, old]) and not A[:, 0].any()


def test_a_leak_is_found_by_id_in_another_catalogue(frame, tiny):
    everything = fr.run("popularity", frame.replace({"item": {"i29": "a"}}), {"data.split": "none"})
    held_out = np.count_nonzero((tiny.validation | tiny.test).items != 29)
    with pytest.raises(fr.InputError, match=f"has trained on {held_out} of this run's held-out items"):
        fr.run("popularity", tiny, init=everything)


def test_a_start_in_which_others_trained_on_the_new_items_is_refused(frame):
    keys = {"data.split": "new-items", "data.min_interactions": 3}
    data = fr.load(frame, keys)
    strangers = fr.load(frame.assign(user="other " + frame["user"]))
    with pytest.raises(fr.InputError, match="items that this run holds out as new"):
        fr.run("popularity", data, init=fr.run("popularity", strangers))
    assert fr.run("popularity", data, init=fr.run("popularity", data)).status == "ok"
