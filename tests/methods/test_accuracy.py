"""The figures that the manual promises, at full size. They run as commands, with the compiler's optimisations on."""

import json

import pytest
from helpers import process, settings


@pytest.fixture
def run(tmp_path_factory):
    def summary(keys):
        out = tmp_path_factory.mktemp("run")
        done = process("run", *settings(keys), "--out", out, XLA_FLAGS=None)
        assert done.returncode == 0, done.stderr
        return json.loads((out / "summary.json").read_text())

    return summary


@pytest.mark.slow
def test_the_default_clearly_beats_popularity_on_synthetic(run):
    result = run({})
    assert result["test"]["hr@10"] > result["baselines"]["popularity"]["hr@10"] + 0.1


@pytest.mark.slow
def test_the_default_on_ml_100k(real_data, run):
    private = run({"data": "ml-100k"})
    assert private["privacy"]["epsilon_per_round"] <= 10_000
    assert private["test"]["hr@10"] >= 0.62 and 0.39 < private["baselines"]["popularity"]["hr@10"] < 0.43


@pytest.mark.slow
def test_the_default_beats_popularity_on_filmtrust(real_data, run):
    result = run({"data": "filmtrust"})
    assert result["test"]["full_ndcg@10"] >= 1.02 * result["baselines"]["popularity"]["full_ndcg@10"]


@pytest.mark.slow
def test_the_default_on_ml_100k_without_noise(real_data, run):
    assert run({"data": "ml-100k", "privacy.noise": 0})["test"]["hr@10"] >= 0.62


@pytest.mark.slow
def test_pfedclr_gives_its_published_figure_when_the_protocol_leaks(real_data, run):
    assert (
        run({"method": "pfedclr", "data": "ml-100k", "preset": "paper", "protocol": "published"})["test"]["hr@10"]
        >= 0.98
    )


@pytest.mark.slow
def test_pfedrec_gives_its_authors_figure_under_their_protocol(real_data, run):
    keys = {"method": "pfedrec", "data": "ml-100k", "preset": "paper", "protocol": "published", "rounds": 50}
    assert run(keys)["test"]["hr@10"] == pytest.approx(0.72, abs=0.04)


@pytest.mark.slow
def test_central_gaussian_at_epsilon_8_beats_popularity_with_no_other_setting(real_data, run):
    result = run({"data": "ml-100k", "privacy.mechanism": "central-gaussian", "privacy.epsilon_total": 8})
    assert result["test"]["hr@10"] >= 0.50
    assert (result["privacy"]["epsilon_total"], result["privacy"]["delta"]) == (8, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["scaffold", "fedrap", "gpfedrec", "perfedrec"])
def test_a_baseline_learns_under_strict(real_data, run, method):
    assert run({"method": method, "data": "ml-100k"})["test"]["hr@10"] >= 0.55


@pytest.mark.slow
def test_fedrap_gives_its_published_figure_when_the_protocol_leaks(real_data, run):
    assert (
        run({"method": "fedrap", "data": "ml-100k", "preset": "paper", "protocol": "published"})["test"]["hr@10"] >= 0.9
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "least"), {"ml-100k": 0.077, "filmtrust": 0.545, "lastfm-2k": 0.135, "amazon-video": 0.075}.items()
)
def test_fcf_is_near_ease_on_the_whole_catalogue(real_data, run, data, least):
    assert run({"method": "fcf", "data": data})["test"]["full_ndcg@10"] >= least


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("method", "least"), {"fedfm": 0.33, "content": 0.39}.items())
def test_tags_find_citeulikes_new_items(real_data, run, method, least):
    keys = {"data": real_data / "citeulike-cold", "data.item_features": real_data / "citeulike-features/tags.csv"}
    assert run(keys | {"method": method, "eval.items": "new", "eval.k": 20})["test"]["full_hr@20"] >= least


RATINGS = {"data": "ml-100k", "data.feedback": "ratings", "data.split": "ratio", "data.time_column": "none"}


@pytest.mark.slow
def test_ials_predicts_ratings_better_than_the_biases(real_data, run):
    result = run(RATINGS | {"method": "ials"})
    assert result["test"]["rmse"] <= 0.98 * result["baselines"]["biases"]["rmse"]


@pytest.mark.slow
def test_fedrec_gives_its_authors_error(real_data, run):
    assert run(RATINGS | {"method": "fedrec", "preset": "paper"})["test"]["rmse"] == pytest.approx(0.942, abs=0.02)


@pytest.mark.slow
def test_gfcf_is_near_ease_on_the_whole_catalogue(real_data, run):
    assert run({"method": "gfcf", "data": "ml-100k"})["test"]["full_ndcg@10"] >= 0.072
