import json
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_close, command, history_of, process, settings, trained

import fedjax_rec as fr

QUICK = SMALL | {"data.clients": 60, "data.items": 150, "rounds": 7, "eval.every": 3}


@pytest.fixture(scope="module")
def result():
    return fr.run(config=QUICK)


def test_the_test_is_taken_at_the_best_validation_round(result):
    history = result.history.set_index("round")
    assert list(history.index) == list(range(1, 8))
    assert list(history.dropna().index) == [3, 6, 7]
    assert result.best_round == history["val_ndcg@10"].idxmax()
    state = trained(result.sim, result.best_round)
    assert_close(result.state, state)
    assert result.test == pytest.approx(fr.evaluate(result.sim, state, result.data, "test"))
    assert (result.ranks["rank"] <= 10).mean() == result.test["hr@10"]


def test_recommend_gives_new_items_by_their_ids(result):
    known = result.data.item_ids[result.data.touched[list(result.data.user_ids).index("17")]]
    best = result.recommend("17", k=1000)
    assert set(best["item"]) == set(result.data.item_ids) - set(known) and best["score"].is_monotonic_decreasing
    with pytest.raises(fr.InputError, match="No user '017'"):
        result.recommend("017")


def test_the_seed_changes_training_and_not_the_split(result):
    other = fr.run(config=QUICK, seed=1)
    assert other.data.fingerprint == result.data.fingerprint and other.baselines == result.baselines
    assert other.history["loss"].iloc[-1] != result.history["loss"].iloc[-1]


@pytest.mark.slow
def test_a_users_method_with_a_flax_model_and_a_key_of_its_own(tiny):
    class Tower(fr.methods.FedMF):
        name = "tower"
        presets = {"tuned": fr.methods.FedMF.presets["tuned"] | {"tower.lr": 0.5, "server.lr": 1.0}}
        layer = nn.Dense(4)

        def parameters(self):
            weights = fr.Parameter(lambda key, _: self.layer.init(key, jnp.zeros(4)), shared=True)
            return super().parameters() | {"layer": weights}

        def score(self, params):
            return self.layer.apply(params["layer"], params["Q"]) @ params["p"]

        def update(self, params, client):
            local = client.train(params, dict.fromkeys(params, self.optimizer(self.config["tower.lr"])))
            return local, {name: jax.tree.map(jnp.subtract, local[name], params[name]) for name in ("Q", "layer")}

    result = fr.run(Tower, tiny, SMALL | {"tower.lr": 1, "eval.table": "local"}, rounds=10)
    assert result.status == "ok" and result.sim.hyper["tower.lr"] == 1
    assert result.history["loss"].iloc[-1] < result.history["loss"].iloc[0] - 0.02
    assert np.abs(result.state.shared["layer"]["params"]["bias"]).max() > 0


def test_the_command_saves_a_run_that_its_config_repeats_and_nothing_overwrites(tmp_path, result):
    first, second = tmp_path / "first", tmp_path / "second"
    done = command("run", *settings(QUICK), "--out", first)
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for text in ("popularity", "Protocol strict", "ε = 10,000", "no real guarantee"))
    files = {path.name: path.read_bytes() for path in first.glob("*.*")}
    assert set(files) == {
        "config.toml",
        "history.csv",
        "curve.png",
        "ranks.npz",
        "summary.json",
        "run.json",
        "data.npz",
    }
    summary = json.loads(files["summary.json"])
    assert (summary["format"], summary["status"], summary["test"]) == (1, "ok", pytest.approx(result.test))
    assert summary["privacy"]["epsilon_total"] == 70_000 and min(summary["timing"].values()) > 0
    assert np.load(first / "ranks.npz")["user"].tolist() == result.ranks["user"].tolist()

    fr.run(config=first / "config.toml", out=second)
    assert (second / "config.toml").read_bytes() == files["config.toml"]
    pd.testing.assert_frame_equal(*(history_of(folder) for folder in (first, second)))

    refused = command("run", "--out", first)
    assert refused.returncode == 2 and "already exists" in refused.stderr
    assert {path.name: path.read_bytes() for path in first.glob("*.*")} == files


def test_a_diverged_run_says_so_keeps_its_history_and_exits_1(tmp_path):
    done = process("run", *settings(QUICK | {"private.lr_scale": 1e12}), "--out", tmp_path)
    assert done.returncode == 1 and "Diverged in round" in done.stdout and "Traceback" not in done.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["status"] == "diverged" and set(summary["test"].values()) == {None}
    assert not np.isfinite(pd.read_csv(tmp_path / "history.csv")["loss"].iloc[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--data", "[red]nothing.csv"], "No file [red]nothing.csv"),
        (["run", "--set", "client.lr"], "KEY=VALUE"),
        (["run", "--rounds", "3", "--set", "rounds=4"], "contradicts"),
        (["run", "missing.toml"], "Cannot read missing.toml"),
    ],
)
def test_a_mistake_is_one_line_and_exit_2(tmp_path, arguments, message):
    done = command(*arguments, "--out", tmp_path / "out")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr
    assert not (tmp_path / "out").exists()


def test_data_and_methods_commands(tmp_path, frame, tiny):
    frame.to_csv(tmp_path / "r.csv", index=False)
    assert json.loads(command("data", tmp_path / "r.csv", "--json").stdout) == tiny.summary()
    assert "time: column 3 ('time')" in command("data", tmp_path / "r.csv").stdout
    listed = command("methods").stdout
    assert all(name in listed for name in fr.methods.METHODS)


def test_importing_changes_no_jax_setting():
    script = "import jax; a = dict(jax.config.values); import fedjax_rec as fr; assert a == jax.config.values; "
    script += "fr.use_all_cores(3); print(jax.device_count('cpu'))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "3\n"


def test_the_plot_and_the_notebook_view_name_a_leak(tiny):
    leaky = fr.run("fedmf", tiny, SMALL, rounds=2, protocol="published")
    assert "leaks" in leaky.plot().get_suptitle() and "LEAKS" in leaky._repr_html_() and "LEAKS" in repr(leaky)
