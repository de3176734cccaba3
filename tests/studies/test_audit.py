import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, command, settings
from scipy import stats

import fedjax_rec as fr
from fedjax_rec.studies.inference import _measures, roc_auc


def test_roc_with_ties():
    rng = np.random.default_rng(0)
    labels = rng.random(500) < 0.2
    scores = np.round(rng.normal(size=500) + labels)
    pairs = stats.mannwhitneyu(scores[labels], scores[~labels]).statistic
    assert roc_auc(scores, labels) == pytest.approx(pairs / labels.sum() / (~labels).sum())
    assert roc_auc(np.full(500, np.nan), labels) == 0.5
    assert _measures(np.zeros(500), labels) == pytest.approx((0.5, 0.01, labels.mean()))
    assert _measures(labels * 1.0, labels) == (1, 1, 1)


@pytest.mark.slow
def test_the_command_finds_the_history_without_noise_and_nothing_at_epsilon_1(tmp_path):
    keys = SMALL | {"method": "fedmf", "data.clients": 300, "data.items": 200, "rounds": 3, "privacy.clip": 5}
    done = command("audit", *settings(keys), "--grid", "privacy.noise=0,10", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "none" in done.stdout and (tmp_path / "audit.png").exists()
    bare, noisy = pd.read_csv(tmp_path / "audit.csv").to_dict("records")
    assert np.isnan(bare["epsilon"]) and bare["auc"] >= 0.95 and bare["tpr"] > 0.9 and 0 < bare["hr@10"] < 1
    assert noisy["epsilon"] == 1 and noisy["auc"] == pytest.approx(0.5, abs=0.02) and noisy["tpr"] < 0.03
    assert noisy["auc_popularity"] > 0.55 and noisy["auc_both"] == pytest.approx(noisy["auc_popularity"], abs=0.01)
    with pytest.raises(fr.InputError, match="made by `audit`"):
        fr.sweep(config=keys, grid={"privacy.noise": [0, 10]}, out=tmp_path, resume=True)


@pytest.mark.slow
def test_under_a_central_mechanism_only_the_sum_is_read():
    keys = SMALL | {"data.clients": 300, "data.items": 200, "rounds": 2, "client.negatives": 2}
    report = fr.privacy.audit(config=keys | {"privacy.mechanism": "central-gaussian", "privacy.noise": 0})
    row = report.table.iloc[0]
    assert row["auc"] < 0.7 and row["auc_both"] < row["auc_popularity"] + 0.05 and "noisy sum" in repr(report)


@pytest.mark.parametrize("method", ["local", "ease", "central-mf"])
def test_a_method_with_no_upload_is_refused(method):
    with pytest.raises(fr.InputError, match=f"does not apply to {method}"):
        fr.privacy.audit(method)


@pytest.mark.slow
def test_fresh_decoys_hide_much_in_one_round_and_nothing_over_several():
    keys = SMALL | {"data.clients": 80, "data.items": 600, "data.feedback": "ratings", "rounds": 1, "client.decoys": 3}
    fresh = fr.privacy.audit("fedrec", config=keys).table.iloc[0]
    assert fresh["precision_rounds"] > 0.97 > fresh["precision"] > 0.25


@pytest.mark.slow
def test_decoys_that_stay_the_same_show_no_more_over_several_rounds():
    keys = SMALL | {"data.clients": 80, "data.items": 600, "data.feedback": "ratings", "rounds": 1, "client.decoys": 3}
    fixed = fr.privacy.audit("fedrec", config=keys | {"client.resample": False}).table.iloc[0]
    assert fixed["precision_rounds"] < fixed["precision"] + 0.1


@pytest.mark.slow
def test_an_upload_gives_a_users_feature_away_unless_it_has_noise():
    keys = SMALL | {"data.clients": 300, "data.items": 100, "data.user_features": "synthetic", "rounds": 1}
    keys |= {"audit.feature": "region", "audit.rounds": 1, "privacy.clip": 1}
    bare, noisy = fr.privacy.audit("fedfm", config=keys, grid={"privacy.noise": [0, 10]}).table.to_dict("records")
    assert bare["feature_accuracy"] > 0.95 and bare["feature_accuracy_no_upload"] < 0.35
    assert noisy["feature_auc"] < 0.6


@pytest.mark.parametrize(
    ("call", "keys", "message"),
    [
        (fr.privacy.audit, {"audit.feature": "age"}, "data.user_features"),
        (fr.privacy.audit, {"audit.feature": "ages", "data.user_features": "synthetic"}, "Did you mean 'age'"),
        (fr.run, {"audit.rounds": 2}, "applies to `audit` alone"),
    ],
)
def test_the_audits_keys_are_checked_before_any_run(call, keys, message):
    with pytest.raises(fr.InputError, match=message):
        call(config=keys)
