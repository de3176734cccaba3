"""Named settings, growing sweeps, tuning and reports."""

import io
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, command, settings

import fedjax_rec as fr
from fedjax_rec.reports.statistics import holm
from fedjax_rec.runs.tracking import Tracker

QUICK = SMALL | {"data.clients": 60, "data.items": 150, "rounds": 6, "eval.every": 3}
NAMED = {"=ours_1 & 5%": {}, "popular": {"method": "popularity"}}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    out = tmp_path_factory.mktemp("named")
    return fr.sweep(config=QUICK, settings=NAMED, grid={"client.lr": [0.5, 1]}, seeds=2, out=out), out


def test_named_settings_are_crossed_with_the_axes_that_they_take(swept):
    table = swept[0]
    assert table["name"].tolist() == ["=ours_1 & 5%"] * 4 + ["popular"] * 2
    assert "'=ours_1" in (swept[1] / "results.csv").read_text()
    text = table.report()
    assert "validation" in text and "ε in all" in text and text.count("Protocol strict") == 1
    with pytest.raises(fr.InputError, match=r"prox\.mu fits none of the settings"):
        fr.sweep(config=QUICK | {"prox.mu": 1}, settings=NAMED)


def test_a_resumed_sweep_grows_and_keeps_what_it_has(swept, tmp_path):
    out = Path(shutil.copytree(swept[1], tmp_path / "copy"))
    kept = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/*")}
    more = {"=ours_1 & 5%": {}, "gentle": {"server.lr": 0.01}}
    table = fr.sweep(config=QUICK, settings=more, grid={"client.lr": [2, 1]}, seeds=[0], out=out, resume=True)
    assert len(table) == 6 + 3 and {path: path.stat().st_mtime_ns for path in kept} == kept
    pd.testing.assert_frame_equal(table[:6], swept[0])
    with pytest.raises(fr.InputError, match=r"server\.lr=0\.01, not 0\.02"):
        fr.sweep(config=QUICK, settings={"gentle": {"server.lr": 0.02}}, grid={"client.lr": [9]}, out=out, resume=True)


def test_tables_keep_their_methods_when_cut_and_joined(swept):
    table, other = swept[0], fr.sweep(config=QUICK, grid={"server.lr": [0.01]})
    cut = table[(table["name"] != "popular") & (table["seed"] == 1)]
    assert cut.summary()["hr@10"].tolist() == cut["hr@10"].tolist()
    joined = pd.concat([other, cut], ignore_index=True)
    assert joined.summary()["hr@10"].tolist() == joined["hr@10"].tolist() and "users" in joined.compare(1, 2).index


def test_a_report_marks_the_best_and_keeps_names_as_text(swept):
    table = fr.report(swept[1], metrics="hr@10", digits=3, best=True)
    means = (
        swept[0].summary().sort_values("validation", kind="stable", ascending=False).groupby("name")["hr@10"].first()
    )
    assert rf"\textbf{{{means.max():.3f}}}" in table.text(
        "latex"
    ) and rf"\underline{{{means.min():.3f}}}" in table.text("latex")
    assert r"=ours\_1 \& 5\% &" in table.text("latex") and f"**{means.max():.3f}" in table.text()
    lines = pd.read_csv(io.StringIO(table.text("csv")))
    assert lines["method"][0] == "'=ours_1 & 5%" and lines["p"].notna().sum() == 1
    assert holm([0.04, 0.01, np.nan, 0.03]).tolist() == pytest.approx([0.06, 0.03, np.nan, 0.06], nan_ok=True)


def test_different_splits_cannot_share_a_column(swept, tmp_path):
    fr.run("popularity", config={"data.clients": 60, "data.items": 150, "data.seed": 1}, out=tmp_path)
    with pytest.raises(fr.InputError, match=r"cannot stand in one column.* popularity has"):
        fr.report(swept[1], tmp_path)


@pytest.mark.slow
def test_trials_compile_once_and_only_the_winner_is_tested(tmp_path, caplog, monkeypatch):
    tests, result = [], Tracker.result
    monkeypatch.setattr(Tracker, "result", lambda run: tests.append(1) or result(run))
    space = {"private.lr_scale": (1, 1e14, "log"), "sam.rho_private": "0..0.3"}
    with jax.log_compiles():
        tuning = fr.tune(config=QUICK | {"model.dim": 3}, space=space, trials=12, seeds=2, out=tmp_path)
    assert sum(message.startswith("Finished XLA compilation of jit(_advance)") for message in caplog.messages) == 1
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert len(trials) == 12 and len(tests) == 2 and all(name.startswith("val_") for name in trials if "@" in name)
    assert "diverged" in set(trials["status"]) and trials["private.lr_scale"][0] == 3
    assert pd.read_csv(tmp_path / "results.csv")["seed"].tolist() == [1, 2] == fr.load_sweep(tmp_path)["seed"].tolist()
    best = trials[trials["status"] == "ok"]["val_ndcg@10"].max()
    assert fr.run(config=tmp_path / "config.toml").validation["ndcg@10"] == pytest.approx(best, abs=1e-3)
    assert any("edge" in warning for warning in tuning.warnings) == (
        tuning.best["private.lr_scale"] < 5 or not 0.015 < tuning.best["sam.rho_private"] < 0.285
    )


def test_a_stopped_tuning_runs_its_trial_again_and_another_space_is_refused(tmp_path, monkeypatch):
    keys = {"config": QUICK, "space": {"client.lr": (0.1, 3)}, "trials": 4, "seeds": 1}
    calls, end = [], Tracker.end

    def dying(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        end(*arguments)

    monkeypatch.setattr(Tracker, "end", dying)
    with pytest.raises(KeyboardInterrupt):
        fr.tune(**keys, out=tmp_path)
    resumed = fr.tune(**keys, out=tmp_path, resume=True)
    assert resumed.trials["client.lr"].tolist() == fr.tune(**keys).trials["client.lr"].tolist()
    with pytest.raises(fr.InputError, match="its space is"):
        fr.tune(**keys | {"space": {"client.lr": (0.1, 4)}}, out=tmp_path, resume=True)


@pytest.mark.slow
def test_two_processes_share_one_study(tmp_path):
    words = [
        sys.executable,
        "-m",
        "fedjax_rec",
        "tune",
        *settings(QUICK),
        "--trials",
        "9",
        "--out",
        tmp_path,
        "--resume",
    ]
    both = [subprocess.Popen(words, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0] and len(pd.read_csv(tmp_path / "trials.csv")) == 9


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("client.lr=2..1", "client.lr, 2.0..1.0, is reversed"),
        ("client.lr=1..1", "is empty"),
        ("client.lr=", "client.lr is empty"),
        ("client.lr=0..1:log", "above 0"),
        ("prox.mu=0..1", "does not apply"),
        ("data.seed=1..5", "cannot be tuned"),
    ],
)
def test_a_bad_space_is_named(space, message):
    assert message in command("tune", *settings(QUICK), "--space", space).stderr


def test_the_manuals_six_commands_make_a_paper(frame, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "paper.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    frame.to_csv("ratings.csv", index=False)
    Path("ablation.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    lines = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines()
    for line in lines:
        words, _, target = line.replace("--trials 20", "--trials 2").replace("--seeds 5", "--seeds 2").partition(" > ")
        done = command(*shlex.split(words)[1:], *([] if target else ["--rounds", 6]))
        assert done.returncode == 0, done.stderr
        if target:
            Path(target).write_text(done.stdout)
    assert len(lines) <= 6 and all(Path(name).read_bytes().startswith(b"%PDF") for name in ("bytes.pdf", "rounds.pdf"))
    assert all(name in Path("main.tex").read_text() for name in (r"\textbf", "fcf", "ease", "ratings.csv"))
    assert "No SAM" in Path("ablation.tex").read_text()
