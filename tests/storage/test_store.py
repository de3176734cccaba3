"""A stored folder is only ever the run that it says it is, and no command harms a file that it did not write."""

import json
import os
import runpy
import shutil
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, command

import fedjax_rec as fr
from fedjax_rec.config.resolver import resolve
from fedjax_rec.runs.results.files import rank_columns, save_tables
from fedjax_rec.storage import Identity
from fedjax_rec.storage.code import describe
from fedjax_rec.storage.folder import Output

STORED = Path(__file__).parents[1] / "stored"
KEYS = SMALL | {"rounds": 2, "privacy.epsilon_total": 8}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def refused(folder, message, *calls):
    before = files(folder)
    for call in calls:
        with pytest.raises(fr.InputError, match=message):
            call()
    assert files(folder) == before


def openings(run):
    return lambda: fr.run(out=run, resume=True), lambda: fr.load_run(run)


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    fr.run(data=tiny, config=KEYS, out=(out := tmp_path_factory.mktemp("finished")))
    return out


@pytest.fixture
def run(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"))


@pytest.mark.parametrize("name", ["lr=[0.1]", "a\\b", "%41 *?{x}", os.fsdecode(b"caf\xe9")])
def test_any_path_works(frame, tmp_path, name, caplog):
    caplog.set_level("ERROR", "fedjax_rec")  # pytest's workers cannot pass on a line with such a name
    (tmp_path / f"{name}.csv").write_text(frame.to_csv(index=False))
    result = fr.run(data=tmp_path / f"{name}.csv", config=KEYS, out=tmp_path / name)
    assert fr.run(out=tmp_path / name, resume=True).test == result.test
    assert result.recommend("u01")["item"][0] in command("recommend", tmp_path / name, "--user", "u01").stdout


def test_edited_keys_are_refused(run):
    edit(run / "config.toml", "epsilon_total = 8.0", "epsilon_total = 0.1")
    refused(run, "edited after training: it has privacy.epsilon_total=0.1, not 8.0", *openings(run))
    (run / "config.toml").write_text("")
    refused(run, "is empty", *openings(run))


def test_an_edit_that_would_change_the_epsilon_of_format_1_is_refused(tmp_path):
    run = Path(shutil.copytree(STORED / "format-1", tmp_path / "run"))
    edit(run / "config.toml", "epsilon = 10000.0", "epsilon = 0.1")
    refused(run, "give ε = 0.1 a round, but the run had 10000", *openings(run))


def test_edited_keys_of_a_sweep_or_a_vertical_run_are_refused(tmp_path):
    sweep, vertical = (Path(shutil.copytree(STORED / f"format-1-{x}", tmp_path / x)) for x in ("sweep", "vertical"))
    edit(sweep / "sweep.json", '"server.lr": 100.0', '"server.lr": 5.0')
    refused(sweep, "server.lr=100.0, not 5.0", lambda: fr.load_sweep(sweep))
    edit(vertical / "config.toml", "seed = 0", "seed = 1")
    refused(vertical, "seed=1, not 0", lambda: fr.vertical.erase(vertical, "insurer"))


def test_other_data_in_the_folder_is_refused(run):
    shutil.copy(STORED / "format-1" / "data.npz", run)
    refused(run, "data.npz has fingerprint", *openings(run))


def test_the_users_own_files_are_never_touched(tiny, run, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    np.savez(mine / "data.npz", x=[1])
    for name in ("config.toml", ".lock"):
        (mine / name).write_text("# mine")
    refused(mine, "nothing is ever overwritten", lambda: fr.run(data=tiny, config=KEYS, out=mine, resume=True))

    vertical = Path(shutil.copytree(STORED / "format-1-vertical", tmp_path / "vertical"))
    own = [vertical / "generation-1" / "notes.txt", vertical / "generation-old" / "model", run / ".lock"]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    fr.vertical.erase(vertical, "insurer")
    fr.run(out=run, resume=True)
    assert all(path.read_text() == "mine" for path in own) and os.listdir(vertical / "generation-1") == ["notes.txt"]


def scaled(factor):
    class Mine(fr.methods.FedMF):
        def score(self, params):
            return factor * super().score(params)

    return Mine


@pytest.mark.slow
def test_a_subclass_passes_neither_for_the_built_in_nor_for_its_edited_self(tiny, tmp_path):
    run, sweep, keys = tmp_path / "run", tmp_path / "sweep", SMALL | {"rounds": 1}
    result = fr.run(scaled(1), tiny, keys, out=run)
    assert result.summary()["method"] == "Mine(fedmf)" and fr.load_run(run, method=scaled(1)).test == result.test
    refused(run, "made with the class Mine", lambda: fr.run(config=run / "config.toml"), *openings(run))
    refused(run, r"Mine\.score has changed", lambda: fr.load_run(run, method=scaled(2)))
    fr.sweep(scaled(1), tiny, keys, out=sweep)
    for method, message in [("fedmf", r"Mine\(fedmf\), not fedmf"), (scaled(2), r"Mine\.score has changed")]:
        refused(sweep, message, lambda method=method: fr.sweep(method, tiny, keys, seeds=2, out=sweep, resume=True))


def test_the_digest_sees_helpers_and_constants_but_not_comments(tmp_path):
    source = """import fedjax_rec as fr
RATE = 2
SIZES, OPTIONS, CALLS = [5], {"decay": [6]}, []
def helper(x): return RATE * x + SIZES[0] + OPTIONS["decay"][0]
class Mine(fr.Method):
    power = 1
    _steps = {7}
    counts = {"calls": 0}
    def score(self, params):
        # a comment
        CALLS.append(1)
        self.counts["calls"] += 1
        return helper(params["p"])
"""

    def digest(old, new):
        (tmp_path / "mine.py").write_text(source.replace(old, new))
        return Identity({}, describe(runpy.run_path(str(tmp_path / "mine.py"))["Mine"], None, (), (), {}))

    for change in [("# a comment", '"""A docstring."""\n'), ("]}, []", "]}, [1, 1]"), ('"calls": 0', '"calls": 2')]:
        assert digest(*change).difference(digest("", ""), {}) is None, change
    edits = [("= 2", "= 3"), ("* x", "+ x"), ('"p"', '"q"'), ("power = 1", "power = 2")]
    for change in [*edits, ("[5]", "[4]"), ("[6]", "[4]"), ("{7}", "{4}")]:
        assert "has changed" in digest(*change).difference(digest("", ""), {}), change


def test_a_probes_settings_and_a_schedules_list_are_part_of_a_runs_identity():
    def identity(rho=0.05, rates=(1.0, 2.0)):
        listed = list(rates)
        return resolve([{"probes": [fr.theory.Sharpness(rho)], "client.lr": lambda round: listed[0]}]).identity()

    assert identity().difference(identity(), {}) is None
    assert "Sharpness.settings" in identity().difference(identity(rho=5), {})
    assert "client.lr" in identity().difference(identity(rates=(3.0, 2.0)), {})


def test_a_table_that_is_held_open_stops_nothing_and_loses_nothing(tiny, tmp_path, monkeypatch, caplog):
    def held(source, target, replace=os.replace):
        if Path(target).name == "history.csv" and Path(target).exists():
            raise PermissionError(13, "used by another process")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", held)
        fr.run("popularity", tiny, {"checkpoint.every": 1}, rounds=3, out=tmp_path)
    assert len(fr.load_run(tmp_path).history) == 3 and caplog.text.count("held open") == 1
    fr.run(out=tmp_path, resume=True, rounds=4)
    assert len(pd.read_csv(tmp_path / "history.csv")) == 4 and not (tmp_path / "history.new.csv").exists()


def test_evaluate_refuses_another_split_of_the_same_size(frame, tiny):
    result = fr.run("popularity", tiny)
    with pytest.raises(fr.InputError, match="another split"):
        fr.evaluate(result.sim, result.state, fr.load(frame.assign(time=-frame["time"])))


@pytest.mark.slow
def test_a_long_id_takes_little_memory(tmp_path):
    rows = [("x" * 30_000 if user == 0 else user, (user + i) % 50) for user in range(1000) for i in range(5)]
    data = fr.load(pd.DataFrame(rows, columns=["user", "item"]).astype(str))
    result = fr.run("popularity", data)
    tracemalloc.start()
    save_tables(Output(tmp_path), result.history, rank_columns(result), {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with np.load(tmp_path / "ranks.npz") as ranks:
        assert ranks["user"].tolist() == result.ranks["user"].tolist() and peak < ranks["user"].nbytes / 5


class Fragile(fr.methods.FedMF):
    def update(self, params, client):
        local, upload = super().update(params, client)
        return local | {"p": local["p"] / (client.round < 5)}, upload


@pytest.mark.parametrize("every", [1, 10])
def test_an_extension_that_diverges_keeps_the_result(tiny, tmp_path, every):
    keys = SMALL | {"eval.every": every, "checkpoint.every": 1}
    first = fr.run(Fragile, tiny, keys, rounds=3, out=tmp_path)
    longer = fr.run(Fragile, out=tmp_path, resume=True, rounds=9)
    for result in (longer, fr.run(Fragile, out=tmp_path, resume=True), fr.load_run(tmp_path, method=Fragile)):
        assert result.status == "diverged" and result.validation["ndcg@10"] >= first.validation["ndcg@10"]
        assert result.test == longer.test and np.isfinite(result.recommend("u01")["score"]).all()
    assert "Diverged in round 6: p is not finite" in json.loads((tmp_path / "summary.json").read_text())["notes"][0]


def test_a_stopped_extension_leaves_no_outdated_result(tiny, tmp_path, monkeypatch):
    fr.skew("fedmf", tiny, SMALL | {"server.lr": 1}, rounds=2, out=tmp_path)
    monkeypatch.setattr(
        "fedjax_rec.runs.training.tracking.Tracker.validate", lambda *_, **__: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        fr.skew(out=tmp_path, resume=True, rounds=9)
    assert sorted(os.listdir(tmp_path)) == ["checkpoints", "config.toml", "data.npz", "history.csv", "run.json"]


@pytest.mark.slow
def test_divergence_is_never_read_as_safety_or_success(tiny):
    table = fr.privacy.audit("fedmf", tiny, SMALL | {"client.lr": 1e12, "rounds": 2}).table
    assert table["status"][0] == "diverged" and np.isnan(table["auc"][0])
    federation = fr.vertical.train(config={"sgd.lr": 1e9, "data.rows": 2000})
    assert federation.status == "diverged" and "lower sgd.lr" in repr(federation)


def test_the_memory_check_can_be_overridden(tiny, monkeypatch):
    monkeypatch.setattr("fedjax_rec.runs.planning.memory.host_memory", lambda: 1.3e9)
    with pytest.raises(fr.InputError, match=r"a higher memory\.gb"):
        fr.privacy.audit("fedmf", tiny)
    monkeypatch.setattr("fedjax_rec.runs.planning.memory.host_memory", lambda: 1e6)
    assert fr.build("fedmf", tiny, {"memory.gb": 8}).clients == 13
