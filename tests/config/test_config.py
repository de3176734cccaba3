import re
from pathlib import Path

import pytest

import fedjax_rec as fr
from fedjax_rec.config.keys import KEYS
from fedjax_rec.config.resolver import as_layer, resolve
from fedjax_rec.vertical.keys import KEYS as VERTICAL_KEYS


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "fedfm"}, "Did you mean 'fedmf'"),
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
        ({"data": "some.csv", "data.clients": 5}, "does not apply to loading some.csv"),
        ({"privacy.noise": 1, "privacy.epsilon": 1}, "not both"),
        ({"privacy.epsilon": 0}, "above 0"),
        ({"privacy.clip": 0}, "needs a bound"),
        ({"server.average": "touched"}, "cannot go with noise"),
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
    assert config.settings()["privacy.noise"] == 0.25 and "privacy.epsilon" not in config.values
    assert resolve([as_layer(path), {"privacy.epsilon": 8, "privacy.clip": 2}]).settings()["privacy.noise"] == 0.5


def test_a_broken_file_is_named(tmp_path):
    (tmp_path / "c.toml").write_text("rounds = = 3")
    with pytest.raises(fr.InputError, match=r"c\.toml is not valid TOML.*line 1"):
        as_layer(tmp_path / "c.toml")


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "keys.md").read_text(encoding="utf-8")
    for name, key in (*KEYS.items(), *VERTICAL_KEYS.items()):
        assert re.search(rf"^\| `{re.escape(name)}` \|.*{re.escape(key.meaning)}", manual, re.MULTILINE), name


def test_the_default_has_every_part_on():
    default = resolve([])
    assert all(default[key] > 0 for key in ("sam.rho_shared", "sam.rho_private", "buffer.rank", "privacy.epsilon"))
