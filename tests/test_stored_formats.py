"""tests/stored/format-1 is a run as a release wrote it, on synthetic data. It must open for ever: never remake it."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import command

import fedjax_rec as fr

STORED = Path(__file__).parent / "stored" / "format-1"


def test_it_opens_whole_and_its_weights_give_its_metrics():
    result, summary = fr.load_run(STORED), json.loads((STORED / "summary.json").read_text())
    assert result.data.fingerprint == summary["data"]["fingerprint"] and len(result.history) == 5
    assert result.test == pytest.approx(summary["test"]) and result.privacy == summary["privacy"]
    assert fr.evaluate(result.sim, result.state, result.data, "test") == pytest.approx(summary["test"])
    assert set(summary["environment"]) == {"versions", "device", "devices"}


def test_it_resumes_to_the_history_that_it_has(tmp_path):
    copy = Path(shutil.copytree(STORED, tmp_path / "copy"))
    shutil.rmtree(copy / "checkpoints" / "round-5")
    history = fr.run(out=copy, resume=True).history
    stored = pd.read_csv(STORED / "history.csv")
    pd.testing.assert_frame_equal(history[stored.columns], stored, rtol=1e-4)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(fr.InputError, match="later release"):
        fr.load_run(tmp_path)


def test_recommend_prints_awkward_ids_as_they_are(tmp_path):
    ids = ["=1+1", "[red]", "$x$", "007", "<b>", ":smile:"]
    rows = [("[bold]", item) for item in "abcde"] + [("b", item) for item in ids]
    result = fr.run("popularity", pd.DataFrame(rows, columns=["user", "item"]), out=tmp_path)
    done = command("recommend", tmp_path, "--user", "[bold]", "-k", "6")
    assert all(text in done.stdout.split() for text in (*ids, "[bold],")), done.stderr
    assert fr.load_run(tmp_path).ranks.equals(result.ranks)
