import re
import runpy
import tomllib
from pathlib import Path

import pytest
from helpers import command

import fedjax_rec as fr
from fedjax_rec.config.resolver import as_layer, resolve
from fedjax_rec.studies.sweep.grid import Design


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "fedmff"}, "Did you mean 'fedmf'"),
        ({"preset": "papers"}, "Did you mean 'paper'"),
        ({"clinet.lr": 1}, "Did you mean 'client.lr'"),
        ({"data.client": 1}, "Did you mean 'data.clients'"),
        ({"protocol": "loose"}, "one of strict, published"),
        ({"rounds": 0}, "at least 1"),
        ({"rounds": 2.5}, "whole number"),
        ({"rounds": True}, "whole number"),
        ({"client.lr": "fast"}, "finite number"),
        ({"client.lr": "nan"}, "finite number"),
        ({"client.lr": -1}, "at least 0"),
        ({"participation": 0}, "above 0"),
        ({"participation": 1.5}, "at most 1"),
        ({"buffer.rank": 99}, "above model.dim"),
        ({"method": "fedmf", "buffer.rank": 1}, "does not apply to fedmf"),
        ({"method": "local", "privacy.noise": 1}, "does not apply to local"),
        ({"data": "some.csv", "data.items": 5}, "does not apply to loading some.csv"),
        ({"privacy.noise": 1, "privacy.epsilon": 1}, "not both"),
        ({"privacy.epsilon": 0}, "above 0"),
        ({"privacy.clip": 0}, "needs a bound"),
        ({"server.average": "touched"}, "cannot go with noise"),
        ({"cohort": 5}, "Unknown key 'cohort'. Did you mean"),
        ({"method": "popularity", "network.dropout": 0.5}, "network.dropout does not apply to popularity"),
        ({"method": "central-mf", "attack.name": "sign-flip"}, "attack.name does not apply to central-mf"),
        ({"method": "central-mf", "upload.bits": 4}, "upload.bits does not apply to central-mf"),
        ({"method": "central-mf", "server.rule": "median"}, "server.rule does not apply to central-mf"),
        ({"devices": 99}, "devices=99"),
    ],
)
def test_a_bad_key_gets_its_cause(keys, message):
    with pytest.raises(fr.InputError, match=re.escape(message)):
        fr.build(config=keys)


def test_the_caller_overrides_the_file_and_the_file_the_preset(tmp_path):
    path = tmp_path / "c.toml"
    path.write_text('\ufeffrounds = 3\n"server.lr" = 2\n[client]\nlr = 7\n[privacy]\nnoise = 0.25\n')
    config = resolve([as_layer(path), {"client.lr": "0.5", "data.clients": "1e3"}])
    assert [config[key] for key in ("rounds", "server.lr", "client.lr", "data.clients")] == [3, 2, 0.5, 1000]
    assert config.bind(None).config["privacy.noise"] == 0.25 and "privacy.epsilon" not in config.values
    assert (
        resolve([as_layer(path), {"privacy.epsilon": 8, "privacy.clip": 2}]).bind(None).config["privacy.noise"] == 0.5
    )


def test_a_broken_file_is_named(tmp_path):
    (tmp_path / "c.toml").write_text("rounds = = 3")
    with pytest.raises(fr.InputError, match=r"c\.toml is not valid TOML.*line 1"):
        as_layer(tmp_path / "c.toml")


def test_the_page_of_keys_is_up_to_date():
    maker = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_keys.py"))
    assert maker["PAGE"].read_text(encoding="utf-8") == maker["page"](), "Run python docs/make_keys.py"


class Biased(fr.methods.FedMF):
    name = "biased"
    presets = {"tuned": fr.methods.FedMF.presets["tuned"] | {"bias.lr": 1.0, "model.dim": 4}}
    keys = {
        "bias.steps": fr.Key(2, "steps on the bias", most=5),
        "bias.scale": fr.Key(1, "a whole number that is traced", traced=True, off_at_zero=True),
        "bias.share": fr.Key(0.5, "a fraction that sets a shape", traced=False),
    }

    def check(self):
        if self.config["bias.steps"] > self.config["client.epochs"]:
            raise fr.InputError("bias.steps is above client.epochs")


def test_a_method_declares_and_checks_keys_of_its_own(tiny):
    sim = fr.build(Biased, tiny, {"bias.scale": "0.25", "bias.lr": 0.5})
    assert (sim.hyper["bias.scale"], sim.hyper["bias.lr"]) == (0.25, 0.5)
    assert not {"bias.share", "bias.steps"} & set(sim.hyper)
    assert "bias.scale" not in fr.build(Biased, tiny, {"bias.scale": 0}).hyper
    for keys, message in [({"bias.steps": 6}, "at most 5"), ({"client.epochs": 1}, "above client.epochs")]:
        with pytest.raises(fr.InputError, match=message):
            fr.build(Biased, tiny, keys)
    assert resolve([{"method": "ease", "ease.l2": 0.5}])["ease.l2"] == 0.5


def test_a_grid_tells_two_modules_of_one_class_apart():
    design = Design([{"method": "fedmf"}], {"model": [fr.models.MLP((4,)), fr.models.MLP((8,))]})
    configs = [setting.config for setting in design.settings]
    assert [config["model.name"] for config in configs] == [f"<flax module MLP(layers=({n},))>" for n in (4, 8)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: fr.sweep(grid=["client.lr"]), "A grid maps"),
        (lambda data: fr.run("fedmf", data, 5), "A configuration is a mapping"),
        (lambda data: fr.skew("fedmf", data, probes=5), "A probe is"),
        (lambda data: fr.build(config={"privacy.epsilon_total": 5e-324}), "too small"),
        (lambda data: fr.build(config={"privacy.clip": 1e-50}), "too small"),
        (lambda data: fr.sweep("fedmf", data, grid={"data": ["ml-100k", "gowalla"]}), "cannot be passed as well"),
        (lambda data: fr.counterfactuals("fedmf", data, variants={"a": {}, "b": {"model": "neumf"}}), "in length"),
    ],
)
def test_a_bad_argument_gets_its_cause(frame, call, message):
    with pytest.raises(fr.InputError, match=message):
        call(frame)


def test_the_command_line_shows_presets_and_the_settings_that_it_would_use(tmp_path):
    shown = command("methods", "fedprox").stdout
    assert re.search(r"server\.lr +200\.0 +1\.0", shown) and "prox.mu" in shown
    done = command("run", "--method", "fedmf", "--set", "client.lr=7", "--dry-run", "--out", tmp_path / "run")
    assert as_layer(tomllib.loads(done.stdout)) == resolve([{"method": "fedmf", "client.lr": 7}]).values
    assert not (tmp_path / "run").exists()


def test_the_default_has_every_part_on():
    default = resolve([])
    assert all(default[key] > 0 for key in ("sam.rho_shared", "sam.rho_private", "buffer.rank", "privacy.epsilon"))


@pytest.mark.parametrize(
    ("words", "ours"),
    [
        (["--set", "clients_per_round=10"], "participation"),
        (["--set", "lr=0.1"], "client.lr"),
        (["--local-epochs", "2"], "client.epochs"),
        (["--method", "FedAvg"], "fedmf"),
        (["--method", "FedProx"], "'fedprox'"),
    ],
)
def test_another_tools_word_points_to_ours(words, ours):
    done = command("run", *words)
    assert done.returncode == 2 and ours in done.stderr and "Choose from" not in done.stderr


def test_short_help_works_and_is_not_cut_off():
    listed = command("-h").stdout
    assert "whether the contraction held." in " ".join(listed.split()) and "--resume" in command("run", "-h").stdout


def test_a_key_may_be_at_most_zero():
    key = fr.Key(-1.0, least=-5, most=0)
    assert key.check("x", 0) == 0
    with pytest.raises(fr.InputError, match="at most 0"):
        key.check("x", 3)


def test_a_refusal_names_only_a_few_keys():
    with pytest.raises(fr.InputError) as refusal:
        resolve([{"server.lrr": 1}])
    assert str(refusal.value).count("'") == 2 * 4


def test_a_built_in_transform_brings_its_keys_with_it(monkeypatch):
    class Scale(fr.uploads.UploadTransform):
        keys = {"upload.scale": fr.Key(1.0, "a factor")}

    monkeypatch.setattr(fr.uploads, "BUILT_IN", (*fr.uploads.BUILT_IN, Scale))
    assert resolve([{"upload.scale": "2"}]).bind(None).numbers["upload.scale"] == 2


def test_a_method_takes_only_the_keys_that_it_lists():
    class Lean(fr.Method):
        takes = ("client.lr",)

    assert resolve([{"method": Lean, "client.lr": 2}])["client.lr"] == 2
    with pytest.raises(fr.InputError, match=r"client\.epochs does not apply to custom"):
        resolve([{"method": Lean, "client.epochs": 2}])


@pytest.mark.parametrize(
    ("key", "end"),
    [("callback", "No known name is like it."), ("client.epoch", "'client.epochs'"), ("anneal", "'server.anneal'")],
)
def test_an_unknown_key_gets_only_a_likely_suggestion(key, end):
    with pytest.raises(fr.InputError, match=end):
        resolve([{key: 1}])
