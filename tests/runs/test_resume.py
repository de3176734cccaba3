import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
from helpers import SMALL, assert_close, history_of, mostly_slow, parameters, process, settings

import fedjax_rec as fr
from fedjax_rec.storage import LOCK, checkpoints
from fedjax_rec.storage.folder import Output

# Local copies, past tables, a partial cohort, noise and the server's moments must all survive.
KEYS = SMALL | {"data.clients": 41, "data.items": 120, "participation": 0.4, "eval.table": "local"}
KEYS |= {"rounds": 11, "eval.every": 3, "checkpoint.every": 2}

# The command line, which sends itself a signal on the given call of the given function.
SABOTAGED = """
import os, pkgutil, sys
from fedjax_rec.cli.main import main
target, call, number = (sys.argv.pop(1) for _ in range(3))
owner, _, name = target.rpartition(".")
owner, calls = pkgutil.resolve_name(owner), []
original = getattr(owner, name)
def sabotaged(*args, **keys):
    calls.append(1)
    if len(calls) == int(call):
        os.kill(os.getpid(), int(number))
    return original(*args, **keys)
setattr(owner, name, sabotaged)
main()
"""


def sabotaged(out, target, call, number=signal.SIGKILL):
    words = [sys.executable, "-c", SABOTAGED, f"fedjax_rec.{target}", call, int(number), "run"]
    return subprocess.run([*map(str, words), *settings(KEYS), "--out", out, "--resume"], capture_output=True, text=True)


def saved(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    fr.run(config=KEYS, out=(out := tmp_path_factory.mktemp("unbroken")))
    return out


@pytest.fixture
def copy(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken, tmp_path / "copy"))


def assert_same_run(out, expected):
    assert history_of(out).equals(history_of(expected))
    ours, theirs = (json.loads((path / "summary.json").read_text()) | {"timing": None} for path in (out, expected))
    assert ours == theirs
    assert_close(*(parameters(result.sim, result.state) for result in map(fr.load_run, (out, expected))), 0)


MOMENTS = [
    ("storage.folder.os.replace", 2, None),  # while the folder is being set up
    ("storage.checkpoints.os.rename", 2, ["partial", "round-2"]),  # while the second checkpoint is being written
    ("runs.training.tracking.Tracker.validate", 2, ["round-2", "round-4"]),  # in round 6, between checkpoints
    ("runs.results.files.rank_columns", 1, ["round-10", "round-11"]),  # before the summary
]


@pytest.mark.parametrize("moments", [MOMENTS[1:2], pytest.param(MOMENTS, marks=pytest.mark.slow)])
def test_a_run_that_is_killed_ends_as_an_unbroken_one(unbroken, tmp_path, moments):
    for target, call, expected in moments:
        assert sabotaged(tmp_path, target, call).returncode == -signal.SIGKILL
        assert not (tmp_path / "summary.json").exists() and (expected is None or saved(tmp_path) == expected)
    fr.run(out=tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_ctrl_c_saves_and_exits_cleanly(unbroken, tmp_path):
    done = sabotaged(tmp_path, "runs.training.tracking.Tracker.validate", 1, signal.SIGINT)
    assert done.returncode == 130 and "saved after round 3" in done.stderr and "Traceback" not in done.stderr
    with pytest.raises(fr.InputError, match=r"has not finished.*--resume"):
        fr.load_run(tmp_path)
    fr.run(config=KEYS, out=tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


def test_a_finished_run_extends_as_if_it_had_never_stopped(unbroken, tmp_path):
    assert fr.run(config=KEYS, out=tmp_path, rounds=4).history["val_hr@10"].notna().sum() == 2
    extended, expected = fr.run(out=tmp_path, resume=True, rounds=11), fr.load_run(unbroken)
    # The shorter run kept fewer past tables, so it was another program, with other rounding.
    pd.testing.assert_frame_equal(history_of(tmp_path), history_of(unbroken), rtol=1e-5)
    assert (extended.best_round, extended.test) == (expected.best_round, expected.test) and saved(tmp_path) == saved(
        unbroken
    )


@pytest.mark.slow
def test_a_run_goes_on_with_another_number_of_devices(unbroken, copy):
    shutil.rmtree(copy / "checkpoints" / "round-11")
    fr.run(out=copy, resume=True, devices=1)
    pd.testing.assert_frame_equal(history_of(copy), history_of(unbroken), rtol=1e-4)


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[:-40] + bytes(8) + x[-32:], None])
def test_a_damaged_checkpoint_costs_only_the_rounds_since_the_last_good_one(unbroken, copy, caplog, damage):
    largest = max(
        (path for path in (copy / "checkpoints" / "round-11").rglob("*") if path.is_file()),
        key=os.path.getsize,
    )
    largest.write_bytes(damage(largest.read_bytes())) if damage else largest.unlink()
    with caplog.at_level(logging.WARNING, "fedjax_rec"):
        fr.run(out=copy, resume=True)
    assert "round-11 is damaged" in caplog.text and "after round 10" in caplog.text
    assert_same_run(copy, unbroken)


def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(unbroken, tmp_path, monkeypatch):
    resource, save = pytest.importorskip("resource"), checkpoints.save
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_until_full(path, arrays, facts):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]) if facts["rounds"] > 4 else before)
        try:
            save(path, arrays, facts)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    with monkeypatch.context() as patch, pytest.raises(fr.InputError, match="first 4 rounds are saved, and 2 since"):
        patch.setattr(checkpoints, "save", save_until_full)
        fr.run(config=KEYS, out=tmp_path)
    assert saved(tmp_path) == ["round-2", "round-4"]
    fr.run(out=tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


def test_two_commands_cannot_write_one_folder(copy):
    with Output.locked(copy):
        done = process("run", "--out", copy, "--resume")
        with pytest.raises(fr.InputError, match="Another command"):
            fr.sweep(out=copy, resume=True)
    assert done.returncode == 2 and "Another command is writing" in done.stderr
    assert f"{copy / LOCK}: delete it" in done.stderr


def test_a_long_wait_for_a_lock_names_its_file(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fedjax_rec.storage.folder._QUIET_WAIT_S", 0.01)
    taken = threading.Event()

    def hold():
        with Output.locked(tmp_path):
            taken.set()
            time.sleep(0.5)

    threading.Thread(target=hold).start()
    taken.wait()
    with Output.locked(tmp_path, wait=True):
        assert f"{tmp_path / LOCK}: delete it" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"client.lr": 0.5}, "it has client.lr=1.0, not 0.5"),
        ({"method": "fedmf"}, "it has method=calibrated-sam, not fedmf"),
        ({"privacy.mechanism": "gaussian"}, "privacy.mechanism=laplace, not gaussian"),
        ({"privacy.noise": 0}, "privacy.epsilon=10000.0, not unset"),
        ({"seed": 1}, "seed=0, not 1"),
        ({"data.clients": 40}, "fingerprint .* it has data.clients=41, not 40"),
        ({"rounds": 5}, "has done 11 rounds"),
        ({"probes": [fr.theory.Gamma()]}, "its probes are"),
    ],
)
def test_resuming_something_else_is_refused_and_changes_nothing(copy, change, message):
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    with pytest.raises(fr.InputError, match=message):
        fr.run(config=KEYS | change, out=copy, resume=True)
    assert {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()} == before


def test_a_file_may_move_but_not_change_and_a_spent_budget_cannot_be_extended(tmp_path, frame):
    frame.to_csv(tmp_path / "a.csv")
    first = fr.run(data=tmp_path / "a.csv", config=SMALL | {"privacy.epsilon_total": 5}, rounds=2, out=tmp_path / "run")
    frame[1:].to_csv(tmp_path / "a.csv")
    assert fr.run(data=frame, out=tmp_path / "run", resume=True).test == first.test
    with pytest.raises(fr.InputError, match="its data has fingerprint"):
        fr.run(data=tmp_path / "a.csv", out=tmp_path / "run", resume=True)
    with pytest.raises(fr.InputError, match="epsilon_total is shared among rounds=2"):
        fr.run(out=tmp_path / "run", resume=True, rounds=3)


def test_resume_never_takes_over_a_folder_that_is_not_a_run(tmp_path):
    (tmp_path / "config.toml").write_text("# mine")
    with pytest.raises(fr.InputError, match="nothing is ever overwritten"):
        fr.run(out=tmp_path, resume=True)


@pytest.mark.slow
def test_the_probes_memory_is_resumed(tiny, tmp_path):
    fr.skew("fedmf", tiny, SMALL | {"server.lr": 1}, rounds=2, out=tmp_path)
    resumed, unbroken = (
        fr.skew(out=tmp_path, resume=True, rounds=4),
        fr.skew("fedmf", tiny, SMALL | {"server.lr": 1}, rounds=4),
    )
    pd.testing.assert_frame_equal(resumed.table, unbroken.table, check_exact=True)
    assert len(fr.load_run(tmp_path).recommend("u01", 2)) == 2


@pytest.mark.parametrize(
    "keys",
    mostly_slow(
        [
            {"participation": 0.6, "eval.table": "local", "network.delay": 1},
            {"attack.name": "sign-flip", "attack.share": 0.25, "probes": [fr.theory.Gamma()]},
        ],
        {"participation": 0.6, "eval.table": "local", "network.delay": 1},
    ),
    ids=["local tables", "attack"],
)
def test_a_run_resumes_under_other_size_classes_and_devices(tiny, keys, tmp_path):
    keys = SMALL | {"eval.every": 2, "client.negatives": 1} | keys
    assert len(fr.run(data=tiny, config=keys | {"engine.classes": 3}, rounds=2, out=tmp_path).sim.classes) >= 3
    resumed = fr.run(data=tiny, config=keys, rounds=4, devices=1, out=tmp_path, resume=True)
    unbroken = fr.run(data=tiny, config=keys, rounds=4, devices=1)
    assert len(resumed.sim.rosters[0].classes) == 1
    pd.testing.assert_frame_equal(history_of(tmp_path), unbroken.history.drop(columns="seconds"), rtol=1e-3)
    assert_close(*(parameters(x.sim, x.state) for x in (resumed, unbroken)), 1e-4)
