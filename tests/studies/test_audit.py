import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, command, settings
from scipy import stats

import fedjax_rec as fr
from fedjax_rec.studies.inference import roc


def test_roc_with_ties():
    rng = np.random.default_rng(0)
    labels = rng.random(500) < 0.2
    scores = np.round(rng.normal(size=500) + labels)
    pairs = stats.mannwhitneyu(scores[labels], scores[~labels]).statistic
    assert roc(scores, labels)[0] == pytest.approx(pairs / labels.sum() / (~labels).sum())
    assert roc(np.zeros(500), labels) == pytest.approx((0.5, 0.01))
    assert roc(labels * 1.0, labels) == (1, 1)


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
