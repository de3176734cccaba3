"""Blocks of time, and event files."""

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, command, settings
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedjax_rec as fr

KEYS = SMALL | {"method": "fedmf", "rounds": 4, "eval.every": 2}
NUMBERS = ["block", "way", "users", "hr@10", "full_ndcg@10", "popularity_hr@10", "new_users", "new_items", "rounds"]


@pytest.fixture(scope="module")
def log():
    """One interaction at each moment from 0 to 599. Users and items keep coming."""
    rng = np.random.default_rng(0)
    time = np.arange(600)
    return pd.DataFrame({"user": rng.integers(8 + time // 50), "item": rng.integers(60 + time // 10), "time": time})


def test_rows_from_the_end_of_the_test_on_change_nothing(log):
    keys = {"data.split": "time", "data.validation_from": 250, "data.test_from": 300}
    assert fr.load(log, keys | {"data.test_until": 400}).fingerprint == fr.load(log[:400], keys).fingerprint
    with pytest.raises(fr.InputError, match=r"only if data\.split is time"):
        fr.load(log, {"data.test_until": 400})


@pytest.mark.slow
def test_no_block_trains_on_a_later_interaction_and_a_killed_comparison_goes_on(log, tmp_path):
    rows = []
    table = fr.over_time(data=log, config=KEYS, blocks=[300, 400, 500], callback=rows.append)
    assert list(table["way"]) == ["afresh", "going on", "never"] * 3 and list(table["rounds"][3:6]) == [4, 1, 0]
    new = ~log["item"][400:500].isin(log["item"][:400])
    assert table["new_items"][3] == pytest.approx(new.mean()) and "never" in table.as_text()[0]

    # Other users have the items of the second block and of all that follows.
    later = log.assign(user=log["user"].where(log["time"] < 400, np.roll(log["user"], 7) % 8))
    others = []
    fr.over_time(data=later, config=KEYS, blocks=[300, 400, 500], callback=others.append, out=tmp_path / "other")
    for way in ("afresh", "going-on"):
        run = fr.load_run(tmp_path / "other" / f"block-2-{way}")
        pairs = zip(run.data.user_ids[run.data.train.owners()], run.data.item_ids[run.data.train.items], strict=True)
        assert set(pairs) <= set(log[:400][["user", "item"]].astype(str).itertuples(index=False, name=None))
    first, second = ([row["loss"] for row in x if row["name"] == "block 1, afresh"] for x in (rows, others))
    assert len(first) == 4 and first == second

    def kill(row):
        if row["name"] == "block 3, afresh":
            raise KeyboardInterrupt

    arguments = {"data": log, "config": KEYS, "blocks": [300, 400, 500], "out": tmp_path / "killed"}
    with pytest.raises(KeyboardInterrupt):
        fr.over_time(**arguments, callback=kill)
    rest = []
    again = fr.over_time(**arguments, resume=True, callback=rest.append)
    assert {row["name"] for row in rest} == {"block 3, afresh", "block 3, going on"}
    pd.testing.assert_frame_equal(again[NUMBERS], table[NUMBERS])
    with pytest.raises(fr.InputError, match="its data has fingerprint"):
        fr.over_time(**arguments | {"data": later}, resume=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"blocks": 1}, "at least 2"),
        ({"blocks": [400, 300]}, "in order"),
        ({"blocks": [3, 400]}, "In block 1, from 3"),
        ({"data.test_from": 5}, "does not apply over time"),
        ({"data.time_column": "none"}, "need times"),
        ({"method": "ease"}, "no model to go on from"),
    ],
)
def test_a_bad_comparison_is_refused(log, arguments, message):
    with pytest.raises(fr.InputError, match=message):
        fr.over_time(data=log, **arguments)


def scalars(folder, tag):
    return {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)}


def test_event_files_hold_the_history_with_its_last_validation(tmp_path):
    keys = SMALL | {"method": "fedmf", "data.clients": 20, "data.items": 30, "rounds": 3, "eval.every": 2}
    done = command("run", *settings(keys), "--out", tmp_path / "run", "--tensorboard", tmp_path / "events")
    history = pd.read_csv(tmp_path / "run" / "history.csv", index_col="round")
    assert done.returncode == 0 and len(history["val_hr@10"].dropna()) == 2
    for tag in ("loss", "val_hr@10"):
        assert scalars(tmp_path / "events" / "fedmf, seed 0", tag) == pytest.approx(history[tag].dropna().to_dict())


def test_a_sweeps_rows_have_their_name_and_seed_and_a_name_stays_one_folder(tiny, tmp_path):
    rows = []
    with fr.TensorBoard(tmp_path / "events") as board:
        named = {"../up": {}, "plain": {"client.lr": 1}}
        fr.sweep("fedmf", tiny, SMALL, settings=named, seeds=2, rounds=2, callback=lambda x: (rows.append(x), board(x)))
    assert [(x["name"], x["seed"], x["round"]) for x in rows] == [
        (x, s, r) for x in named for s in (0, 1) for r in (1, 2)
    ]
    assert [x.name for x in tmp_path.iterdir()] == ["events"] and len(list(board.folder.iterdir())) == 4
    assert scalars(board.folder / "..%2Fup, seed 1", "loss")[2] == pytest.approx(rows[3]["loss"])
