"""The folders in tests/stored are as releases wrote them, on synthetic data. They must open for ever: remake none."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import command, history_of, mostly_slow

import fedjax_rec as fr

STORED = Path(__file__).parents[1] / "stored"
RUNS = sorted(path.parent.name for path in STORED.glob("*/run.json"))


def stored(kind):
    return pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob(f"*-{kind}")))


@pytest.fixture
def copy(name, tmp_path):
    return Path(shutil.copytree(STORED / name, tmp_path / "a [copy]"))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_whole_and_its_weights_give_its_metrics(name):
    result, summary = fr.load_run(STORED / name), json.loads((STORED / name / "summary.json").read_text())
    assert result.data.fingerprint == summary["data"]["fingerprint"] and len(result.history) == result.config["rounds"]
    assert result.test == pytest.approx(summary["test"]) and result.privacy == summary["privacy"]
    assert fr.evaluate(result.sim, result.state, result.data, "test") == pytest.approx(summary["test"])
    assert set(summary["environment"]) == {"versions", "device", "devices"}


@pytest.mark.parametrize("name", mostly_slow(RUNS, "format-1", "format-2", "format-2-centralised", "format-3-classes"))
def test_a_run_resumes_to_the_history_that_it_has(name, copy):
    shutil.rmtree(max((copy / "checkpoints").iterdir()))
    result = fr.skew(out=copy, resume=True).result if name.endswith("skew") else fr.run(out=copy, resume=True)
    history = history_of(STORED / name)
    if name.endswith("centralised"):  # it uploads nothing, so the round that is run again measures no upload
        history.loc[len(history) - 1, history.columns.str.contains("clipped|upload_norm")] = float("nan")
    pd.testing.assert_frame_equal(result.history[history.columns], history, rtol=1e-3, atol=1e-5)
    assert fr.load_run(copy).test == result.test


@stored("sweep")
def test_a_sweep_opens_and_takes_more_seeds(name, copy):
    table = pd.read_csv(copy / "results.csv")
    pd.testing.assert_frame_equal(pd.DataFrame(fr.load_sweep(copy))[table.columns].astype(table.dtypes), table)
    keys = copy / "runs" / "setting-0-seed-0" / "config.toml"
    more = fr.sweep(config=keys, grid={"client.lr": [1, 3]}, seeds=2, out=copy, resume=True)
    assert len(fr.load_sweep(copy)) == 4 and more["round_s"][::2].tolist() == pytest.approx(table["round_s"].tolist())


@pytest.mark.parametrize("name", ["format-1-tuning", "format-2-tuning"])
def test_a_tuning_opens_and_takes_more_trials(name, copy):
    before = pd.read_csv(copy / "trials.csv")
    assert "fedmf" in fr.report(copy).text()
    keys = {"data.clients": 12, "data.items": 30, "model.dim": 2, "rounds": 2}
    more = fr.tune("fedmf", config=keys, space={"client.lr": (1, 5)}, trials=3, seeds=1, out=copy, resume=True).trials
    assert len(more) == 3 and more["client.lr"][:2].tolist() == pytest.approx(before["client.lr"].tolist())


@pytest.mark.parametrize("name", ["format-1-default-tuning"])
def test_a_tuning_goes_on_with_the_preset_the_space_and_the_seeds_that_it_had(name, copy):
    keys = {"data.clients": 20, "data.items": 30, "model.dim": 2, "rounds": 2}
    before = pd.read_csv(copy / "trials.csv")
    more = fr.tune(config=keys, trials=3, seeds=1, out=copy, resume=True)
    pd.testing.assert_frame_equal(more.trials[before.columns][:2], before)
    assert len(more.trials) == 3 and more.results["seed"].tolist() == [1]
    assert [more.config[key] for key in ("client.loss", "prior.weight", "eval.select")] == ["bce", 0, "ndcg"]


@pytest.mark.parametrize("name", ["format-2-named-settings"])
def test_a_sweep_grows_on_the_presets_that_it_had(name, copy):
    keys = {"data.clients": 40, "data.items": 30, "model.dim": 2, "rounds": 2}
    named = {"ours": {}, "plain": {"method": "fedmf"}, "no SAM": {"sam.rho_shared": 0}}
    (copy / "runs" / "setting-0-seed-0" / "summary.json").unlink()
    table = fr.sweep(config=keys, settings=named, out=copy, resume=True)
    assert table["ndcg@10"][:2].tolist() == pytest.approx(
        pd.read_csv(STORED / name / "results.csv")["ndcg@10"].tolist()
    )
    ours, plain, new = json.loads((copy / "sweep.json").read_text())["settings"]
    assert plain["server.lr"] == 100 and ours.items() - new.items() == {("sam.rho_shared", 0.05)}


@pytest.mark.parametrize("name", ["format-2-time-split"])
def test_a_sweep_keeps_the_time_split_that_it_had(name, copy):
    more = fr.sweep(
        "popularity", pd.read_csv(STORED / "times.csv"), {"data.split": "time"}, seeds=2, out=copy, resume=True
    )
    assert more["hr@10"].tolist() == pytest.approx(pd.read_csv(STORED / name / "results.csv")["hr@10"].tolist() * 2)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-2-centralised", "format-3-classes"])
def test_a_stored_configuration_still_repeats_its_run(name):
    again, history = fr.run(config=STORED / name / "config.toml"), history_of(STORED / name)
    assert again.history["loss"].tolist() == pytest.approx(history["loss"].tolist(), rel=1e-3)


def test_a_centralised_run_that_lost_uploads_opens_but_starts_no_new_run():
    folder = STORED / "format-2-centralised-dropout"
    assert fr.load_run(folder).config["network.dropout"] == 0.5
    with pytest.raises(fr.InputError, match=r"network\.dropout does not apply to central-mf"):
        fr.run(config=folder / "config.toml")


@stored("vertical")
def test_a_vertical_run_opens_and_loses_a_party(name, copy):
    assert fr.vertical.load_run(copy).auc == pytest.approx(json.loads((copy / "summary.json").read_text())["auc"])
    after = fr.vertical.erase(copy, "insurer")
    assert after.exact and after.parties == ("shop", "bank") and fr.vertical.load_run(copy).auc == after.auc


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(fr.InputError, match="later release"):
        fr.load_run(tmp_path)


def test_recommend_prints_awkward_ids_as_they_are(tmp_path):
    ids = ["=1+1", "[red]", "$x$", "007", "<b>", ":smile:"]
    rows = [("[bold]", item) for item in "abcde"] + [("b", item) for item in ids]
    result = fr.run("popularity", pd.DataFrame(rows, columns=["user", "item"]), out=tmp_path)
    done = command("recommend", tmp_path, "--user", "[bold]", "-k", "6")
    assert all(text in done.stdout.split() for text in (*ids, "[bold],")), done.stderr
    assert fr.load_run(tmp_path).ranks.equals(result.ranks)


def test_a_stored_run_keeps_the_values_of_each_client():
    clients = fr.load_run(STORED / "format-3-skew").clients
    assert len(clients) == 20 * 4 and set(clients["user"]) == set(map(str, range(20)))


def test_a_stored_run_that_started_from_another_keeps_the_epsilon_of_both():
    assert fr.load_run(STORED / "format-3-started").privacy["epsilon_total"] == 8 * 10_000


def test_a_stored_run_that_forgot_a_user_says_so_and_keeps_its_amplified_epsilon():
    result = fr.load_run(STORED / "format-3-forgotten")
    assert result.exact and result.data.forgotten.sum() == 1 and "7" not in set(result.data.user_ids)
    assert result.privacy["sampling"] == 0.3


@pytest.mark.parametrize("name", ["format-3-amplified", "format-3-forgotten", "format-3-noise-from-data"])
def test_a_stored_run_keeps_the_noise_that_its_accountant_gave(name):
    result = fr.load_run(STORED / name)
    assert result.resolved.bind(result.data).config["privacy.noise"] == pytest.approx(result.privacy["noise"], rel=1e-9)


@pytest.mark.parametrize("name", ["format-3-classes-tuning"])
def test_a_tuning_with_size_classes_and_a_partial_cohort_goes_on_with_its_noise(name, copy):
    before = pd.read_csv(copy / "trials.csv")
    more = fr.tune(config={"data.clients": 40, "data.items": 60}, trials=3, seeds=1, out=copy, resume=True)
    pd.testing.assert_frame_equal(more.trials[before.columns][:2], before)
    assert len(more.trials) == 3 and more.config["privacy.noise_from"] == "seed"


@stored("over-time")
def test_a_comparison_over_time_goes_on_to_the_table_that_it_has(name, copy):
    table = pd.read_csv(copy / "over-time.csv")
    shutil.rmtree(copy / "block-2-going-on")
    keys = {"model.dim": 2, "rounds": 2, "data.min_interactions": 3}
    again = fr.over_time("fedmf", pd.read_csv(STORED / "times.csv"), keys, blocks=2, out=copy, resume=True)
    assert again["full_ndcg@10"].tolist() == pytest.approx(table["full_ndcg@10"].tolist())
