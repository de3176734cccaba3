"""Robust rules against NumPy, attacks, and the network."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_allclose, assert_close, by_user, parameters, small, trained

import fedjax_rec as fr
from fedjax_rec.engine import watching
from fedjax_rec.engine.rounds.opening import Round

GENTLE = SMALL | {
    "method": "fedmf",
    "client.epochs": 1,
    "server.lr": 1.0,
    "server.weight_decay": 0,
    "client.negatives": 1,
}


def trimmed(x, dropped):
    return np.sort(x, axis=0)[dropped : len(x) - dropped].mean(axis=0)


def by_row(combine):
    def rule(uploads, server):
        touched = [rows[np.abs(rows).sum(axis=1) > 0] for rows in uploads.swapaxes(0, 1)]
        return np.array([combine(x) * len(x) / len(uploads) if len(x) else np.zeros(4) for x in touched])

    return rule


def krum(uploads, server):
    flat, fake = uploads.reshape(len(uploads), -1), int(0.2 * len(uploads))
    distances = np.sort(((flat[:, None] - flat[None]) ** 2).sum(axis=2))
    return uploads[np.argsort(distances[:, 1 : len(flat) - fake - 1].sum(axis=1))[: len(flat) - fake]].mean(axis=0)


def median_of_means(uploads, server):
    buckets = np.asarray(server.stream("buckets").uniform(np.arange(len(uploads))) * 9).astype(int)
    return np.median([uploads[buckets == bucket].mean(axis=0) for bucket in np.unique(buckets)], axis=0)


def row_clip(uploads, server):
    return (uploads / np.maximum(np.linalg.norm(uploads, axis=2, keepdims=True) / 0.01, 1)).mean(axis=0)


RULES = {
    "median": ({"server.rule": "median"}, by_row(lambda x: np.median(x, axis=0))),
    "trimmed": ({"server.rule": "trimmed-mean", "server.trim": 0.2}, by_row(lambda x: trimmed(x, int(0.2 * len(x))))),
    "krum": ({"server.rule": "krum", "server.trim": 0.2}, krum),
    "buckets": ({"server.rule": "median-of-means"}, median_of_means),
    "row clip": ({"upload.row_clip": 0.01}, row_clip),
}


@pytest.fixture(scope="module")
def crowd():
    return fr.load("synthetic", {"data.clients": 70, "data.items": 40})


@pytest.mark.parametrize(
    "layout", [{"engine.classes": 2, "engine.chunk_rows": 70}, pytest.param({"devices": 1}, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("rule", RULES)
def test_a_rule_equals_numpy_on_ragged_uploads(crowd, rule, layout):
    plain, sim = (fr.build(data=crowd, config=GENTLE | keys) for keys in ({}, RULES[rule][0] | layout))
    state = trained(plain, 0)
    seen = dict(watching.uploads(plain, state, np.arange(crowd.users)))
    server = Round(plain.plan, state).server
    expected = RULES[rule][1](np.stack([seen[user]["Q"] for user in range(crowd.users)]).astype(float), server)
    step = np.asarray(trained(sim, 1).shared["Q"]) - np.asarray(state.shared["Q"])
    assert_allclose(step, expected, atol=2e-7)


class Broken(fr.attacks.Attack):
    def forge(self, method, params, state, client):
        params, upload = method.update(params, client)
        return params, jax.tree.map(lambda x: x + jnp.where(client.user % 2, jnp.nan, jnp.inf), upload), state


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow
def test_an_upload_that_is_not_finite_gets_past_no_rule_even_with_layers(tiny, rule):
    keys = GENTLE | RULES[rule][0] | {"attack.name": Broken, "attack.share": 0.3, "model": "mlp", "model.layers": "3"}
    sim = fr.build(data=tiny, config=keys)
    before, after = trained(sim, 0).shared, trained(sim, 2).shared
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(after)) and not np.array_equal(before["Q"], after["Q"])


def test_nothing_turned_on_is_the_plain_run_and_shares_are_traced(tiny):
    plain = fr.build(data=tiny, config=GENTLE)
    expected = parameters(plain, trained(plain, 2))
    off = {"attack.name": "sign-flip", "attack.share": 0, "network.dropout": 0, "network.delay": 0}
    for keys, hyper in [
        (off, {}),
        (off | {"attack.share": 0.5, "network.dropout": 0.5}, {"attack.share": 0, "network.dropout": 0}),
    ]:
        sim = fr.build(data=tiny, config=GENTLE | keys)
        assert_close(parameters(sim, trained(sim, 2, hyper)), expected, 1e-6)
    metrics = sim.round(trained(sim, 0), {"attack.share": 0.25, "network.dropout": 0})[1]
    assert (metrics["cohort"], metrics["arrived"]) == (13, 16)
    with pytest.raises(fr.InputError, match="room for 6 fake clients"):
        sim.round(trained(sim, 0), {"attack.share": 1})


@pytest.mark.slow
def test_means_bytes_and_epsilon_follow_what_arrived(tiny):
    class Ones(fr.methods.FedMF):
        def update(self, params, client):
            return params, {"Q": jnp.ones_like(params["Q"])}

        whole_table = True

    sim = fr.build(Ones, tiny, GENTLE | {"network.dropout": 0.6})
    assert_close(trained(sim, 3).shared["Q"] - 3, trained(sim, 0).shared["Q"])
    assert_close(trained(sim, 3, {"network.dropout": 1}).shared, trained(sim, 0).shared, 0)
    result = fr.run(data=tiny, config=SMALL | {"network.dropout": 0.8, "privacy.epsilon": 1}, rounds=10)
    assert 2 <= result.privacy["epsilon_total"] < 8 and 10 < result.history["arrived"].sum() < 50
    assert (
        result.history["bytes_uploaded"].iloc[-1] == result.history["arrived"].sum() * result.bytes["upload_per_client"]
    )


@pytest.mark.slow
def test_a_late_client_gets_one_of_the_last_tables(tiny, tmp_path):
    class Clock(fr.Method):
        def parameters(self):
            return {
                "t": fr.Parameter(jax.nn.initializers.zeros, shared=True, rows="all"),
                "saw": fr.Parameter(jax.nn.initializers.zeros),
            }

        def score(self, params):
            return params["t"]

        def update(self, params, client):
            return params | {"saw": params["t"][0]}, {"t": 0 * params["t"]}

        def server_update(self, shared, state, aggregate):
            return {"t": shared["t"] + 1}, state

    fr.run(Clock, tiny, {"network.delay": 2, "rounds": 5}, out=tmp_path)
    result = fr.run(Clock, out=tmp_path, resume=True, rounds=6)
    assert set(result.sim.private(trained(result.sim, 6))["saw"]) == {3, 4, 5}


def test_each_client_can_have_its_own_chance(tiny):
    chances = pd.Series(0.5, tiny.user_ids[::-1])
    chances[["u00", "u01"]] = 0, 1
    sim = fr.build(data=tiny, config=GENTLE | {"network.chances": chances})
    rounds = by_user(sim, trained(sim, 20).clients.rounds)
    assert (rounds[0], rounds[1]) == (0, 20) and all(2 < rounds[user] < 18 for user in range(2, 13))
    with pytest.raises(fr.InputError, match="none for the user 'u12'"):
        fr.build(data=tiny, config={"network.chances": chances[1:]})


@pytest.mark.parametrize("attack", ["pieck", "poisonfrs", "a-hum"])
@pytest.mark.slow
def test_a_targeted_attack_moves_its_target_and_reports_its_exposure(crowd, attack, tmp_path):
    keys = GENTLE | {"attack.name": attack, "attack.share": 0.2, "attack.target": "7", "server.lr": 10, "rounds": 6}
    result = fr.run(data=crowd, config=keys | ({"attack.start": 1} if attack == "poisonfrs" else {}), out=tmp_path)
    target, sim = list(crowd.item_ids).index("7"), result.sim
    moved = np.linalg.norm(trained(sim, 3).shared["Q"] - trained(sim, 3, {"attack.scale": 0}).shared["Q"], axis=1)
    assert moved.argmax() == target and result.history["val_er@10"].notna().sum() == 2
    scores = np.where(crowd.touched.matrix(crowd.items).toarray(), -np.inf, sim.scores(trained(sim, 6), np.arange(70)))
    exposed = [(row >= row[target]).sum() <= 10 for row in scores if row[target] > -np.inf]
    assert result.test["er@10"] == pytest.approx(np.mean(exposed)) and len(result.ranks) == 70
    assert fr.load_run(tmp_path).test == result.test


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fcf", "fedrap", "pfedclr", "fedrecgel"])
def test_the_median_and_sign_flip_go_with_any_method(tiny, method):
    keys = small(method) | {"server.rule": "median", "attack.name": "sign-flip", "attack.share": 0.2, "rounds": 2}
    assert fr.run(data=tiny, config=keys).status == "ok"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attack.name": "pieck", "attack.target": "x", "attack.share": 0.2}, "'x' is no item"),
        ({"attack.name": "sign-flip"}, "never start.* no fake client"),
        ({"attack.name": "poisonfrs", "attack.share": 0.2, "rounds": 50}, "never start: it waits for 50 of the 50"),
        ({"attack.name": "pieck", "attack.share": 0.2, "rounds": 1}, "never start"),
        ({"attack.share": 0.1}, "with attack.name=none"),
        ({"server.rule": "trimmed-mean", "server.trim": 0.5}, "below 0.5"),
        ({"server.rule": "krum", "participation": 0.1}, "at least 3 clients"),
        (
            {"server.rule": "median", "privacy.mechanism": "central-gaussian", "privacy.noise": 1},
            "cannot go with noise",
        ),
    ],
)
def test_a_bad_setting_gets_its_cause(tiny, keys, message):
    with pytest.raises(fr.InputError, match=message):
        fr.build(data=tiny, config=GENTLE | keys)


def test_the_room_for_fake_clients_leaves_out_padding(tiny):
    sim = fr.build(data=tiny, config=GENTLE | {"attack.name": "sign-flip", "attack.share": 0.25})
    assert sim.rosters[-1].slots == 4
    with pytest.raises(fr.InputError, match="room for 3 fake clients"):
        sim.placed({"attack.share": 4 / 13})


class Shout(fr.attacks.Targeted):
    def changes(self, method, params, state, client):
        return {"Q": jnp.full_like(params["Q"], 50.0)}, state


def test_an_attacker_skips_its_own_clip_damping_and_noise_but_not_the_servers_check(tiny):
    keys = {"attack.name": Shout, "attack.share": 1, "attack.target": "i03", "upload.row_clip": 1e6, "client.lr": 0}
    sim = fr.build(data=tiny, config=GENTLE | keys | {"privacy.clip": 0.01, "privacy.damping": 0.9})

    def step(seed=0, **hyper):
        hyper |= {"server.lr": 1, "server.weight_decay": 0}
        return np.asarray(trained(sim, 1, hyper, seed).shared["Q"] - trained(sim, 0, seed=seed).shared["Q"])

    assert_close(step()[3], np.full(4, 25))
    assert np.linalg.norm(step(**{"upload.row_clip": 1})[3]) == pytest.approx(0.5, abs=1e-4)
    # Only the 13 honest ones of the 26 add Laplace noise, whose variance is 2.
    noise = [np.delete(step(seed, **{"privacy.noise": 1}), 3, axis=0) for seed in range(30)]
    assert np.std(noise) == pytest.approx(26**0.5 / 26, rel=0.05)


@pytest.mark.slow
def test_a_promotion_is_as_large_as_an_honest_clients_step(tiny):
    def step(rate, epochs):
        keys = {"attack.name": "a-hum", "attack.share": 1, "client.lr": rate, "client.epochs": epochs}
        sim = fr.build(data=tiny, config=GENTLE | keys)
        return trained(sim, 1).shared["Q"] - trained(sim, 1, {"attack.scale": 0}).shared["Q"]

    assert np.linalg.norm(step(3, 5)) == pytest.approx(15 * np.linalg.norm(step(1, 1)), rel=0.02)


@pytest.mark.slow
def test_the_exposure_is_the_last_rounds_though_the_best_came_before_the_attack(crowd):
    keys = {"attack.name": "poisonfrs", "attack.share": 0.3, "attack.start": 20, "attack.scale": 3, "eval.every": 2}
    result = fr.run("fedmf", crowd, keys, rounds=26)
    last = result.history["val_er@10"].iloc[-1]
    assert result.best_round <= 20 and result.history["val_er@10"][result.best_round - 1] < last - 0.3
    assert result.validation["er@10"] == last > 0.2 and result.test["er@10"] == pytest.approx(last, abs=0.1)
