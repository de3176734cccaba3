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
from fedjax_rec.config.resolver import resolve
from fedjax_rec.reports.statistics import gap_test, holm, paired_test
from fedjax_rec.runs.planning.memory import check_memory
from fedjax_rec.runs.training import ending
from fedjax_rec.runs.training.tracking import Tracker
from fedjax_rec.studies.tune.space import default_space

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
    table = fr.report(swept[1], metrics="ndcg@10", digits=3, best=True)
    means = (
        swept[0].summary().sort_values("validation", kind="stable", ascending=False).groupby("name")["ndcg@10"].first()
    )
    second = rf"\underline{{{means.min():.3f}}}"
    assert rf"\textbf{{{means.max():.3f}}}" in table.text("latex") and second in table.text("latex")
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
    tests, test = [], ending._test  # noqa: SLF001
    monkeypatch.setattr(ending, "_test", lambda *arguments: tests.append(1) or test(*arguments))
    space = {"private.lr_scale": (0.3, 1e14, "log"), "sam.rho_private": "0..0.3"}
    with jax.log_compiles():
        tuning = fr.tune(config=QUICK | {"model.dim": 3}, space=space, trials=12, seeds=2, out=tmp_path)
    assert (
        sum(message.startswith("Finished XLA compilation of jit(advance_rounds)") for message in caplog.messages) == 1
    )
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert len(trials) == 12 and len(tests) == 2 and all(name.startswith("val_") for name in trials if "@" in name)
    assert "diverged" in set(trials["status"]) and trials["private.lr_scale"][0] == 0.4
    assert pd.read_csv(tmp_path / "results.csv")["seed"].tolist() == [0, 1] == fr.load_sweep(tmp_path)["seed"].tolist()
    best = trials[trials["status"] == "ok"]["val_full_ndcg@10"].max()
    again = fr.run(config=tmp_path / "config.toml", seed=2**31 - 1)
    assert again.validation["full_ndcg@10"] == pytest.approx(best, abs=1e-3)
    assert any("edge" in warning for warning in tuning.warnings) == (
        tuning.best["private.lr_scale"] < 1.6 or not 0.015 < tuning.best["sam.rho_private"] < 0.285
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


@pytest.mark.slow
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


def test_a_tunings_winner_and_a_sweep_of_its_keys_agree(tmp_path):
    tuning = fr.tune(config=QUICK, space={"client.lr": (0.1, 3)}, trials=2, seeds=2, out=tmp_path)
    again = fr.sweep(config=tmp_path / "config.toml", seeds=2)
    pd.testing.assert_frame_equal(again[["seed", "ndcg@10"]], tuning.results[["seed", "ndcg@10"]])
    assert "ε of the search" in repr(tuning) and "The search has no ε" in repr(tuning)


def test_a_tuning_starts_from_the_preset_and_repeats_no_point(tiny):
    tried = fr.tune("ease", tiny, space={"ease.l2": [0.1, 1, 10, 100]}, trials=9, seeds=1).trials["ease.l2"].tolist()
    assert tried[0] == 250 and sorted(tried[1:]) == [0.1, 1, 10, 100]


def test_the_default_space_has_a_users_own_rates():
    class Biased(fr.methods.FedMF):
        keys = {"bias.lr": fr.Key(0.2, most=1), "bias.size": fr.Key(0.5)}

    space = default_space(resolve([{"method": Biased}]), {})
    assert space["bias.lr"] == (0.02, 1, "log") and "bias.size" not in space


def test_refused_trials_are_not_called_diverged(tiny, monkeypatch):
    monkeypatch.setattr(
        "fedjax_rec.studies.tune.trials.check_memory",
        lambda config, data: check_memory(config.replace({"memory.gb": 1e-9}), data),
    )
    with pytest.raises(fr.InputError, match="2 were refused, the first with: This run needs") as error:
        fr.tune("ease", tiny, trials=2)
    assert "diverged" not in str(error.value)


@pytest.mark.slow
def test_a_trial_with_a_small_cohort_keeps_the_tables_that_its_run_would():
    keys = QUICK | {"eval.table": "local", "rounds": 9}
    trial = fr.tune("fedmf", config=keys, space={"participation": (0.05, 1)}, trials=2, seeds=1).trials.iloc[1]
    alone = fr.run("fedmf", config=keys, participation=trial["participation"], seed=2**31 - 1)
    assert trial["val_full_ndcg@10"] == pytest.approx(alone.validation["full_ndcg@10"])


@pytest.mark.parametrize("line", [0, 1, -7, -5, -2, -1])
def test_a_damaged_line_of_the_journal_costs_at_most_its_trial(tiny, tmp_path, line):
    keys = {"space": {"ease.l2": (1, 500)}, "seeds": 1, "out": tmp_path}
    before = fr.tune("ease", tiny, trials=3, **keys).trials
    lines = (tmp_path / "optuna.log").read_bytes().splitlines(keepends=True)
    lines[line] = lines[line][:30] + (b"" if line == -1 else b"\n")
    (tmp_path / "optuna.log").write_bytes(b"".join(lines))
    after = fr.tune("ease", tiny, trials=4, resume=True, **keys).trials
    assert len(after) == 4 and len(after.merge(before, on=["ease.l2", "val_ndcg@10"])) >= 2


def test_a_report_has_popularity_and_a_row_that_leaks_does_not_compete(tiny, frame, tmp_path):
    keys = {"method": "local", "preset": "paper", "rounds": 10, "client.lr": 0.3, "client.epochs": 1} | SMALL
    table = fr.sweep(data=tiny, config=keys, grid={"protocol": ["strict", "published"]}, out=tmp_path)
    report = fr.report(table, metrics="full_ndcg@10")
    cells = pd.read_csv(io.StringIO(report.text("csv"))).set_index("method")
    leaking = cells.loc["local, protocol=published (leaks)"]
    assert leaking["mean"] == cells["mean"].max() and (leaking["place"], leaking["protocol"]) == (0, "published")
    assert cells["mean"]["popularity"] == pytest.approx(fr.run("popularity", tiny).test["full_ndcg@10"])
    assert sorted(cells["place"]) == [0, 1, 2] and cells["p"].notna().sum() == 1
    assert cells["diverged"].tolist() == [0, 0, 0] and not (tmp_path / "comparisons.csv").exists()


def test_one_data_set_at_two_paths_is_one_column_and_two_data_sets_are_never_tested(frame, tmp_path):
    for name, rows in (("a", frame), ("b", frame), ("c", frame[1:])):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    first, second = fr.sweep("popularity", tmp_path / "a.csv"), fr.sweep("ease", tmp_path / "b.csv")
    assert fr.report(first, second, metrics="hr@10").cells.shape == (2, 1)
    grid = {"data": [str(tmp_path / "a.csv"), str(tmp_path / "c.csv")], "ease.l2": [1, 10]}
    fr.sweep("ease", grid=grid, out=tmp_path / "swept")
    pairs = pd.read_csv(tmp_path / "swept" / "comparisons.csv")
    assert set(zip(pairs["setting_a"], pairs["setting_b"], strict=True)) == {(0, 1), (2, 3)}


def test_the_best_is_never_chosen_across_validation_metrics(tiny):
    table = fr.sweep("ease", tiny, grid={"eval.select": ["hr", "full_ndcg"], "ease.l2": [1, 100]})
    assert table.summary().groupby("eval.select")["best"].sum().tolist() == [1, 1]
    assert sorted(fr.report(table, best=True).runs["eval.select"]) == ["full_ndcg", "hr"]


def test_a_report_takes_a_result_as_it_takes_its_folder(tiny, tmp_path):
    result = fr.run("popularity", tiny, out=tmp_path)
    assert fr.report(result).text() == fr.report(tmp_path).text()
    with pytest.raises(fr.InputError, match="not a dict"):
        fr.report(result.test)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("sample", "p"), [([], np.nan), ([0], np.nan), ([2], np.nan), ([0, 0], 1), ([2, 2], 0)])
def test_the_t_tests_of_a_small_or_constant_sample(sample, p):
    np.testing.assert_equal(paired_test(sample)["p"], p)
    np.testing.assert_equal(gap_test(np.zeros(3), np.array(sample, float))["p"], p)


def test_a_run_from_before_eval_context_has_a_report():
    folder = Path(__file__).parents[1] / "stored" / "format-2"
    assert "popularity" in fr.report(folder).cells.index
