import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_allclose, command, settings
from scipy import stats

import fedjax_rec as fr
from fedjax_rec.config.resolver import resolve
from fedjax_rec.reports.tables import to_csv, to_latex, to_markdown
from fedjax_rec.studies.sweep.grid import Design, compile_groups

QUICK = SMALL | {"data.clients": 60, "data.items": 150, "rounds": 6, "eval.every": 3}
GRID = {"private.lr_scale": [1, 3, 1e12], "sam.rho_private": [0, 0.2]}
METRICS = ["hr@10", "ndcg@10", "full_hr@10", "full_ndcg@10"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    return fr.sweep(config=QUICK, grid=GRID, seeds=3, out=out, together=1), out


@pytest.mark.parametrize("together", [1, 3])
@pytest.mark.slow
def test_numbers_share_one_compilation_and_rows_equal_single_runs(together, caplog):
    class Fresh(fr.methods.CalibratedSAM):
        pass

    grid = {"participation": [0.3, 1.0], "sam.rho_private": [0, 0.2]}
    with jax.log_compiles():
        table = fr.sweep(Fresh, config=QUICK, grid=grid, seeds=[2, 5], together=together)
    assert (
        sum(message.startswith("Finished XLA compilation of jit(advance_rounds)") for message in caplog.messages) == 1
    )
    assert isinstance(table, pd.DataFrame) and len(table) == 8
    for row in table.to_dict("records"):
        single = fr.run(config=QUICK | {key: row[key] for key in (*grid, "seed")})
        assert {name: row[name] for name in METRICS} == pytest.approx(single.test, abs=1e-3)
        assert (row["best_round"], row["epsilon_total"]) == (single.best_round, single.privacy["epsilon_total"])


@pytest.mark.slow
def test_a_diverged_setting_is_a_row_and_spoils_no_other_even_under_vmap(swept):
    table = swept[0]
    assert list(table["status"]) == ["ok"] * 12 + ["diverged"] * 6
    assert table[METRICS].isna().all(axis=1).tolist() == [False] * 12 + [True] * 6
    batched = fr.sweep(config=QUICK, grid={"private.lr_scale": [1e12, 3, 1]}, together=3)
    assert list(batched["status"]) == ["diverged", "ok", "ok"]
    assert_allclose(batched.loc[1:, METRICS], table.loc[[9, 3], METRICS], atol=1e-3)


@pytest.mark.slow
def test_the_grid_may_change_the_method_and_the_data():
    grid = {"method": ["fedmf", "local"], "data.clients": [30, 60]}
    table = fr.sweep(config=QUICK | {"eval.users": 40}, grid=grid)
    assert table[[*grid, "evaluated_users"]].to_numpy().tolist() == [
        [method, clients, min(clients, 40)] for method in grid["method"] for clients in (30, 60)
    ]
    assert table.summary().groupby("data.clients")["best"].sum().tolist() == [1, 1]
    assert list(table.compare(0, 1).index) == ["seeds"]
    assert "fixed sample of 40 of the 60 users" in table.report()


def test_summary_and_paired_tests_agree_with_scipy(swept):
    table, out = swept
    a, b = table["ndcg@10"][:3], table["ndcg@10"][9:12]
    summary = table.summary()
    assert summary.loc[0, "ndcg@10"] + summary.loc[0, "ndcg@10_ci"] == pytest.approx(
        stats.ttest_1samp(a, 0).confidence_interval().high
    )
    assert summary["diverged"].tolist() == [0, 0, 0, 0, 3, 3]
    winner = table[:12].groupby(list(GRID))["validation"].mean().idxmax()
    assert table.best() == dict(zip(GRID, winner, strict=True))

    def by_user(setting):
        ranks = np.array([np.load(out / f"runs/setting-{setting}-seed-{seed}/ranks.npz")["rank"] for seed in range(3)])
        return ((ranks <= 10) / np.log2(ranks + 1)).mean(axis=0)

    tests = table.compare({"private.lr_scale": 1, "sam.rho_private": 0}, 3, "ndcg@10")
    assert tests.loc["seeds", "p"] == pytest.approx(stats.ttest_rel(a, b).pvalue)
    assert tests.loc["users", "p"] == pytest.approx(stats.ttest_rel(by_user(0), by_user(3)).pvalue)
    with pytest.raises(fr.InputError, match="matches 2 settings"):
        table.compare({"private.lr_scale": 1}, 3)


def test_histories_have_every_round_of_every_run_also_when_read_back(swept):
    table, out = swept
    point = {"private.lr_scale": 3, "sam.rho_private": 0.2, "seed": 1}
    single = fr.run(config=QUICK | point).history
    for runs in (table, fr.load_sweep(out)):
        rounds = runs[runs["status"] == "ok"].histories()
        assert len(rounds) == 4 * 3 * QUICK["rounds"]
        own = rounds.merge(pd.DataFrame([point]))
        assert_allclose(own[["round", "loss"]].to_numpy(), single[["round", "loss"]].to_numpy(), rtol=1e-4)


def test_activity_groups_partition_the_users(swept):
    groups = swept[0].by_activity()[:4]
    assert groups["users"].sum() == 60 and (groups["longest"][:-1].to_numpy() < groups["shortest"][1:]).all()
    assert np.average(groups["hr@10"], weights=groups["users"]) == pytest.approx(swept[0]["hr@10"][:3].mean())


def test_resume_runs_only_what_is_missing(swept, tmp_path):
    table, out = swept[0], shutil.copytree(swept[1], tmp_path / "copy")
    shutil.rmtree(out / "runs/setting-1-seed-0")
    (out / "runs/setting-2-seed-1/summary.json").unlink()
    assert len(fr.load_sweep(out)) == 16
    kept = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/summary.json")}
    resumed = fr.sweep(config=QUICK, grid=GRID, seeds=3, out=out, resume=True, together=1)
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
    pd.testing.assert_frame_equal(resumed.drop(columns="round_s"), table.drop(columns="round_s"))
    pd.testing.assert_frame_equal(resumed.compare(0, 1), table.compare(0, 1))
    assert len(fr.sweep(config=QUICK, grid=GRID, seeds=4, out=out, resume=True, together=1)) == 24


def test_a_run_is_saved_before_the_next_starts(tmp_path):
    class Interrupted(fr.methods.FedMF):
        def update(self, params, client):
            raise KeyboardInterrupt

    Interrupted.name = "interrupted"
    with pytest.raises(KeyboardInterrupt):
        fr.sweep(config=QUICK, grid={"method": ["calibrated-sam", Interrupted]}, out=tmp_path)
    assert pd.read_csv(tmp_path / "results.csv")["method"].tolist() == ["calibrated-sam"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": GRID | {"sam.rho_private": [0.3]}, "rounds": 7}, "rounds=6, not 7"),
        ({"data.clients": 61}, r"data\.clients=60, not 61"),
        ({"rounds": 7}, "rounds=6, not 7"),
        ({"resume": False}, "already exists"),
    ],
)
def test_resuming_something_else_is_refused(swept, change, message):
    before = (swept[1] / "sweep.json").read_text()
    with pytest.raises(fr.InputError, match=message):
        fr.sweep(config=QUICK, out=swept[1], **{"grid": GRID, "seeds": 3, "resume": True} | change)
    assert (swept[1] / "sweep.json").read_text() == before


def test_resuming_with_a_changed_file_is_refused(tmp_path, frame):
    frame.to_csv(tmp_path / "r.csv", index=False)
    fr.sweep(data=tmp_path / "r.csv", config=SMALL, rounds=1, out=tmp_path / "out")
    frame[:-1].to_csv(tmp_path / "r.csv", index=False)
    with pytest.raises(fr.InputError, match="its data has fingerprint"):
        fr.sweep(data=tmp_path / "r.csv", config=SMALL, rounds=1, out=tmp_path / "out", resume=True)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"client.rl": [1]}, "Did you mean"),
        ({"client.lr": []}, "no values"),
        ({"client.lr": 1}, "needs a list"),
        ({"client.lr": [1, -1]}, "at least 0"),
        ({"client.lr": [1, "1.0"]}, "comes twice"),
        ({"seed": [1, 2]}, "--seeds"),
        ({"method": ["pfedclr", "fedmf"], "buffer.rank": [1]}, "does not apply to fedmf"),
        ({"data": ["synthetic", "nowhere.csv"]}, "No file"),
        ({"data.clients": [100, 2e9]}, "would fit with"),
    ],
)
def test_a_bad_grid_stops_the_sweep_before_it_starts(tmp_path, grid, message):
    with pytest.raises(fr.InputError, match=message):
        fr.sweep(grid=grid, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_writes_every_report(tmp_path):
    grid = ["--grid", "client.lr=0.5,1", "--grid", "privacy.noise=0,0.01"]
    done = command("sweep", *settings(QUICK), *grid, "--seeds", 2, "--out", tmp_path)
    assert done.returncode == 0 and "Protocol strict" in done.stdout, done.stderr
    results = pd.read_csv(tmp_path / "results.csv")
    assert len(results) == 8 and {"seed", "client.lr", "privacy.noise", "status", *METRICS} <= set(results)
    assert len(pd.read_csv(tmp_path / "comparisons.csv")) == 6 * 2
    names = {"summary.csv", "summary.md", "summary.tex", "activity.csv", "lines.png", "heatmap.png"}
    assert names <= {path.name for path in tmp_path.iterdir()}
    assert json.loads((tmp_path / "sweep.json").read_text())["format"] == 3


def test_text_stays_text_in_every_table():
    frame = pd.DataFrame({"name": ["=1+1", "$x$|[red]_"], "value": [-1.0, 2.0]})
    assert to_csv(frame) == "name,value\n'=1+1,-1.0\n$x$|[red]_,2.0\n"
    assert r"| \$x\$\|\[red\]\_ | 2.0 |" in to_markdown(frame, [])
    assert r"\$x\$\textbar{}{[}red]\_ & 2.0 \\" in to_latex(frame, [])


def test_a_sweep_in_which_everything_diverges_still_reports(tmp_path):
    table = fr.sweep(config=QUICK, grid={"private.lr_scale": [1e12, 1e13], "client.lr": [1]}, out=tmp_path, together=1)
    assert not table.summary()["best"].any() and "none" in (tmp_path / "summary.md").read_text()
    with pytest.raises(fr.InputError, match="none is best"):
        table.best()


def test_each_named_setting_has_its_own_probes():
    configs = Design([QUICK], settings={"plain": {}, "probed": {"probes": [fr.theory.Gamma()]}}).settings
    assert compile_groups([setting.config for setting in configs]) == [[0], [1]]


def test_every_preset_selects_by_one_metric():
    cases = [{"method": name, "preset": x} for name, method in fr.methods.METHODS.items() for x in method.presets]
    assert {resolve([case]).selection for case in cases} == {"full_ndcg@10"}


@pytest.mark.slow
def test_a_sweep_that_grows_to_another_size_takes_that_sizes_rates(tmp_path):
    keys = {"method": "fedmf", "data.items": 1000, "rounds": 1} | SMALL
    fr.sweep(config=keys, grid={"data.clients": [10]}, out=tmp_path)
    fr.sweep(config=keys, grid={"data.clients": [10, 20]}, out=tmp_path, resume=True)
    assert [x["server.lr"] for x in json.loads((tmp_path / "sweep.json").read_text())["settings"]] == [2, 4]
