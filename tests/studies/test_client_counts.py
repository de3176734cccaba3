"""`data.clients` on real data, and sweeps over it."""

import jax
import numpy as np
import pytest
from helpers import SMALL, command

import fedjax_rec as fr

QUICK = SMALL | {"rounds": 4, "eval.every": 2}


def test_a_larger_sample_contains_a_smaller_and_changes_nobodys_split(frame, tiny):
    few, more = (fr.load(frame, {"data.clients": count}) for count in (4, 9))
    assert (few.users, more.users) == (4, 9) and set(few.user_ids) < set(more.user_ids)
    assert list(few.item_ids) == list(tiny.item_ids)
    for user, number in enumerate(np.searchsorted(tiny.user_ids, few.user_ids)):
        for part in ("train", "validation", "test"):
            assert getattr(few, part)[user].tolist() == getattr(tiny, part)[number].tolist()
    assert set(fr.load(frame, {"data.clients": 4, "data.seed": 1}).user_ids) != set(few.user_ids)


def test_more_clients_than_users_are_refused_with_their_number(frame):
    with pytest.raises(fr.InputError, match=r"data\.clients=14 is above the data's 13 users"):
        fr.load(frame, {"data.clients": 14})


def test_a_sampled_run_is_stored_and_resumed(frame, tmp_path):
    frame.to_csv(path := tmp_path / "log.csv", index=False)
    whole = fr.run(data=path, config=QUICK | {"data.clients": 9})
    fr.run(data=path, config=QUICK | {"data.clients": 9, "rounds": 2}, out=tmp_path / "run")
    assert command("run", "--out", tmp_path / "run", "--resume", "--rounds", 4).returncode == 0
    assert fr.load_run(tmp_path / "run").test == pytest.approx(whole.test)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["synthetic", "frame"])
def test_sizes_share_one_compilation_and_rows_equal_single_runs(source, frame, caplog):
    keys = QUICK | {"model.dim": 5, "participation": 0.7, "engine.classes": 2}
    data, counts = (frame, [5, 8, 13]) if source == "frame" else (None, [30, 90])
    keys |= {} if source == "frame" else {"data.items": 150}
    with jax.log_compiles():
        table = fr.sweep(data=data, config=keys, grid={"data.clients": counts}, seeds=1)
    assert sum("XLA compilation of jit(advance_rounds)" in message for message in caplog.messages) == 1
    for row in table.to_dict("records"):
        single = fr.run(data=data, config=keys | {"data.clients": row["data.clients"]})
        assert {name: row[name] for name in single.test} == pytest.approx(single.test, abs=1e-6)
        assert row["epsilon_total"] == single.privacy["epsilon_total"]
