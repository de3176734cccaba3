import re
import tomllib

import flax.linen as nn
import jax.numpy as jnp
import pytest
from helpers import small

import fedjax_rec as fr
from fedjax_rec.config.resolver import resolve
from fedjax_rec.runs.results.traffic import traffic


class Bilinear(nn.Module):
    @nn.compact
    def __call__(self, user, items):
        return nn.Dense(len(user), use_bias=False)(items) @ user


@pytest.mark.slow
def test_a_users_module_is_trained_counted_and_named(tiny, tmp_path):
    result = fr.run(data=tiny, config=small("feddecomp"), model=Bilinear(), rounds=3, out=tmp_path)
    assert result.status == "ok" and len(result.recommend("u01", k=2)) == 2
    assert jnp.abs(result.sim.private(result.state)["factors"]["params/Dense_0/kernel"]["A"]).max() > 0
    assert result.bytes["upload_per_client"] == 4 * (30 * 4 + 4 * 4)
    assert tomllib.loads((tmp_path / "config.toml").read_text())["model"]["name"] == "<flax module Bilinear>"
    with pytest.raises(fr.InputError, match="Pass the module again"):
        fr.build(data=tiny, config=tmp_path / "config.toml")
    assert fr.build(data=tiny, config=tmp_path / "config.toml", model=Bilinear()).plan == result.sim.plan


class Column(nn.Module):
    @nn.compact
    def __call__(self, user, items):
        return nn.Dense(1)(items * user[None])


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, user, items):
        return nn.BatchNorm(use_running_average=True)(items) @ user


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": Column()}, "for 3 rows Column returned (3, 1)"),
        ({"model": Normalised()}, "'batch_stats'"),
        ({"model": nn.Dense(3)}, "Dense raised TypeError"),
        ({"model": Bilinear}, "write Bilinear()"),
        ({"model": fr.models.MLP([3])}, "tuples, not lists"),
        ({"model": "ncf"}, "one of dot, mlp, neumf"),
        ({"model.layers": "8"}, "does not apply to calibrated-sam with model.name=dot"),
        ({"method": "fedncf", "model.mlp_dim": 8}, "does not apply to fedncf with model.name=mlp"),
        ({"method": "fedncf", "model.layers": "8,4"}, "between hyphens"),
        ({"method": "pfedrec", "model": "mlp"}, "model.name does not apply to pfedrec"),
        ({"method": "fedrecgel", "client.epochs": 2}, "does not apply to fedrecgel"),
        ({"method": "fedapm", "server.lr": 2}, "does not apply to fedapm"),
        ({"method": "fedmf", "prox.mu": 2}, "does not apply to fedmf"),
        ({"method": "feddecomp", "buffer.rank": 99}, "above model.dim"),
        ({"method": "feddecomp", "private.epochs": 99}, "above client.epochs"),
        ({"method": "ease", "client.lr": 1}, "does not apply to ease"),
        ({"method": "popularity", "participation": 0.5}, "does not apply to popularity"),
        ({"method": "central-mf", "privacy.epsilon": 1}, "does not apply to central-mf"),
    ],
)
def test_what_does_not_apply_is_refused(keys, message):
    with pytest.raises(fr.InputError, match=re.escape(message)):
        fr.build(config=keys)


@pytest.mark.parametrize(
    ("method", "keys", "sent", "kept"),
    [
        ("fedmf", {"eval.table": "server"}, 120, 4),
        ("fedmf", {}, 120, 4 + 120),  # it is scored on its copy of the table
        ("local", {}, 0, 4 + 120),
        ("pfedclr", {"eval.table": "server"}, 120, 4 + 30 * 2 + 2 * 4),
        ("fedapm", {}, 120, 4 + 2 * 120),
        ("fedncf", {"eval.table": "server"}, 120 + (8 * 5 + 5) + (5 * 3 + 3) + (3 + 1), 4),
        (
            "fedrecgel",
            {},
            30 * 7 + (6 * 5 + 5) + (5 * 3 + 3) + (3 + 1) + 4,
            7 + 2 * 7 + 1,
        ),  # with Adam's moments and count
    ],
)
def test_bytes_by_hand(tiny, method, keys, sent, kept):
    assert traffic(resolve([small(method), keys]), tiny) == {
        "upload_per_client": 4 * sent,
        "download_per_client": 4 * sent,
        "upload_per_round": 4 * sent * 8,
        "download_per_round": 4 * sent * 8,
        "private_per_client": 4 * kept,
    }
