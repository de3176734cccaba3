"""The next-item task and its methods."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import NEXT_ITEM, assert_close, by_user, command, history_of, mostly_slow, small, trained, user_scores
from twin_sequences import SCORES, summed_loss

import fedjax_rec as fr
from fedjax_rec.engine.interface.server import server_optimizer

EXACT = {
    "model.dim": 4,
    "model.init_scale": 0.5,
    "model.dropout": 0.0,
    "sequence.window": 6,
    "sequence.stretch": "latest",
    "sequence.negatives": 30,  # the whole catalogue
    "server.weight_decay": 0.0,
    "server.anneal": 0,
    "participation": 1.0,
}
QUICK = {"model.dim": 4, "sequence.window": 6, "sequence.negatives": 5, "rounds": 4, "eval.every": 2}


def timeline(frame, data, user, held_out=2):
    ids = frame[frame["user"] == data.user_ids[user]].sort_values("time")["item"]
    return np.searchsorted(data.item_ids, ids[: len(ids) - held_out])


def in_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


@pytest.mark.parametrize("method", NEXT_ITEM)
def test_matches_its_numpy_twin(frame, tiny, method):
    keys = EXACT | {"server.optimizer": "sgd", "server.lr": 1.0}
    keys |= {"model.blocks": 2, "model.heads": 2} if method in ("sasrec", "hstu") else {}
    keys |= {"hstu.temperature": 0.3} if method == "hstu" else {}
    sim = fr.build(method, tiny, keys)
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(sim.init, jax.random.key(0)).shared
    start = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), shapes)
    state = sim.init(jax.random.key(0), shared=start)
    after, metrics = sim.round(state, {})
    start, end = in_float64((start, after.shared))
    timelines = [timeline(frame, tiny, user) for user in range(tiny.users)]

    def losses(params):
        return np.array([summed_loss(method, params, items, keys) for items in timelines])

    targets = np.minimum(tiny.train.sizes - 1, 6)
    assert metrics["loss"] == pytest.approx(np.mean(losses(start) / targets), rel=1e-4)
    # The step is minus the gradient of the mean loss, along a random direction in each array.
    leaves, tree = jax.tree.flatten(start)
    for i, (before, moved) in enumerate(zip(leaves, jax.tree.leaves(end), strict=True)):
        direction = 1e-6 * rng.standard_normal(before.shape)
        up, down = (tree.unflatten([*leaves[:i], before + d, *leaves[i + 1 :]]) for d in (direction, -direction))
        slope = (losses(up) - losses(down)).mean() / 6 / 2
        assert 1e6 * np.vdot(before - moved, direction) == pytest.approx(1e6 * slope, rel=2e-3, abs=2e-5)
    for user, items in enumerate(timelines):
        assert_close(user_scores(sim, after, user), SCORES[method](end, items[-6:], keys), 2e-4)


@pytest.mark.slow
def test_one_gradient_a_client_is_central_training_on_the_same_batches(frame, tiny):
    sim = fr.build(
        "sasrec", tiny, EXACT | {"model.blocks": 1, "participation": 0.4, "server.lr": 0.01, "server.epsilon": 1e-4}
    )
    state = sim.init(jax.random.key(0))
    central = jax.device_get(state.shared)
    adam = optax.adam(0.01, eps=1e-4)
    moments = adam.init(central)

    inputs, targets = np.zeros((2, tiny.users, 6), int)
    rivals = np.ones((tiny.users, 6, tiny.items), bool)
    real = np.zeros((tiny.users, 6))
    for user in range(tiny.users):
        items = timeline(frame, tiny, user)
        stretch = items[-7:]
        for t in range(len(stretch) - 1):
            inputs[user, t], targets[user, t], real[user, t] = stretch[t], stretch[t + 1], 1
            rivals[user, t, np.setdiff1d(items, stretch[t + 1 :])] = False

    @jax.jit
    @jax.grad
    def gradient(params, batch):
        queries = jax.vmap(lambda x: fr.models.SelfAttention().apply(params["W"], x, False))(params["Q"][inputs])
        logits = jnp.where(rivals, queries @ params["Q"].T, -1e9)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return batch @ (real * losses).sum(axis=1) / (batch.sum() * 6)

    for round in range(5):
        state, _ = sim.round(state, {})
        batch = by_user(sim, state.clients.last_round) == round
        assert batch.sum() == 5
        step, moments = adam.update(gradient(central, 1.0 * batch), moments)
        central = optax.apply_updates(central, step)
    assert_close(state.shared, central, 2e-5)


@pytest.mark.slow
def test_local_steps_begin_with_that_gradient(tiny):
    keys = EXACT | {"server.optimizer": "sgd", "server.lr": 1.0, "client.lr": 0.1}
    one, general = (trained(fr.build("fpmc", tiny, keys | x), 2).shared for x in ({}, {"client.batch_size": 100}))
    assert_close(one, general)


@pytest.mark.slow
def test_a_working_set_is_a_stretch_in_time_order_and_negatives_that_stand_for_all_others(frame, tiny):
    sim = fr.build("fpmc", tiny, QUICK)
    user = int(np.flatnonzero(tiny.train.sizes == 13)[0])
    items = timeline(frame, tiny, user).tolist()
    task = sim.plan.task
    data = sim.inspect(sim.init(jax.random.key(0)), user).client.data
    streams = fr.engine.Stream(jnp.uint32(1), jnp.uint32(2)).fold(jnp.arange(2000))
    samples = jax.device_get(jax.vmap(lambda stream: task.draw(data, stream, 12))(streams))

    assert {tuple(ids[:7]) for ids in samples.ids.tolist()} == {tuple(items[i : i + 7]) for i in range(7)}
    assert (np.diff(samples.ids[:, 7:]) > 0).all()
    weights = np.bincount(samples.ids[:, 7:].ravel(), samples.counts[:, 7:].ravel(), tiny.items) / 2000
    assert weights == pytest.approx(1.0 * ~np.isin(np.arange(tiny.items), items), abs=0.15)


def test_any_client_has_its_rows_in_time_order(frame, tiny):
    sim = fr.build("fedmf", tiny, {"model.dim": 4})
    client = sim.inspect(sim.init(jax.random.key(0)), 3).client
    assert client.ids[client.sequence].tolist() == timeline(frame, tiny, 3).tolist()


def test_lists_follow_the_latest_items_of_users_and_newcomers(frame, tiny):
    result = fr.run("fpmc", tiny, QUICK)
    params = in_float64(result.state.shared)
    everyone = result.recommend(k=3)
    for user in (int(tiny.train.sizes.argmax()), int(tiny.train.sizes.argmin())):
        items = timeline(frame, tiny, user, held_out=0)
        scores = SCORES["fpmc"](params, items[-6:], QUICK)
        scores[items] = -np.inf
        best = tiny.item_ids[np.argsort(-scores)[: min(3, tiny.items - len(items))]].tolist()
        name = tiny.user_ids[user]
        assert everyone[everyone["user"] == name]["item"].tolist() == best
    assert result.recommend(name, k=3)["item"].tolist() == best
    assert result.recommend(items=tiny.item_ids[items], k=3)["item"].tolist() == best
    alone = result.recommend(items=["i03"], k=1)["score"].item()
    assert alone == pytest.approx(np.delete(SCORES["fpmc"](params, [3], QUICK), 3).max(), rel=1e-4)


def test_data_without_an_order_is_refused_with_its_key(frame):
    with pytest.raises(fr.InputError, match=r"sasrec needs the order.*data\.time_column"):
        fr.run("sasrec", frame.drop(columns="time"))
    assert "data.follow" in command("run", "--method", "gru4rec").stderr
    with pytest.raises(fr.InputError, match=r"data\.follow"):
        fr.sweep("fpmc", grid={"server.lr": [0.1, 0.2]})


@pytest.mark.parametrize("method", mostly_slow(NEXT_ITEM, "fpmc"))
def test_tied_times_one_item_and_long_histories_give_finite_results_that_repeat(frame, method):
    rows = frame.assign(time=frame["time"] // 4)
    rows = rows[(rows["user"] != "u00") | (rows.groupby("user").cumcount() < 3)]
    keys = QUICK | {"data.min_interactions": 3}
    first, second = (fr.run(method, x, keys) for x in (rows, rows.sample(frac=1, random_state=0)))
    assert first.data.train.sizes.min() == 1 and first.data.train.sizes.max() > 6
    assert first.status == "ok" and first.test == second.test
    assert_close(first.state.shared, second.state.shared, 0)


def test_the_order_is_part_of_a_runs_identity(frame, tmp_path):
    fr.run("fpmc", frame, QUICK, out=tmp_path)
    swapped = frame.assign(time=frame["time"].replace({0: 1, 1: 0}))
    assert fr.load(swapped).fingerprint == fr.load(frame).fingerprint
    with pytest.raises(fr.InputError, match="order"):
        fr.run("fpmc", swapped, out=tmp_path, resume=True, rounds=6)


def own_method(mix):
    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, rows, train):
            return nn.Dense(rows.shape[1])(mix(nn.Dropout(0.2, deterministic=not train)(rows)))

    class Mine(fr.SequenceMethod):
        def encoder(self):
            return Encoder()

    return Mine


@pytest.mark.slow
def test_the_check_passes_a_causal_module_with_dropout(capsys):
    fr.check(own_method(lambda rows: rows.cumsum(axis=0)), config=QUICK)
    assert "No step looks ahead" in capsys.readouterr().out


@pytest.mark.parametrize(
    "mix",
    [
        lambda rows: jnp.roll(rows, -1, axis=0),
        lambda rows: rows - rows.mean(axis=0, keepdims=True),
        lambda rows: nn.MultiHeadDotProductAttention(1)(rows),
        lambda rows: rows / (rows != 0).sum(),
    ],
    ids=["the next row", "a mean over steps", "attention with no mask", "the amount of padding"],
)
def test_the_check_finds_a_module_that_looks_ahead_or_reads_padding(mix):
    with pytest.raises(fr.InputError, match="looks ahead"):
        fr.check(own_method(mix), config=QUICK)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"client.epochs": 2, "client.batch_size": 4, "client.optimizer": "adam", "client.lr": 0.01},
        {"sam.rho_shared": 0.05},
        {"privacy.clip": 1.0, "privacy.epsilon": 1000},
        {"privacy.mechanism": "central-gaussian", "privacy.clip": 0.5, "privacy.epsilon_total": 8},
        {"upload.bits": 4, "upload.top": 5, "upload.rank": 2},
        {"upload.top": 5, "upload.feedback": True},
        {"server.rule": "median"},
        {"server.rule": "krum", "attack.name": "sign-flip", "attack.share": 0.2},
        {"attack.name": "a-hum", "attack.share": 0.2, "eval.metrics": "all"},
        {"network.delay": 2, "network.dropout": 0.3},
    ],
    ids=str,
)
def test_sasrec_takes_the_parts_of_any_method(tiny, keys):
    result = fr.run("sasrec", tiny, QUICK | keys)
    start = result.sim.init(result.resolved.rng()).shared
    assert result.status == "ok" and np.abs(result.state.shared["Q"] - start["Q"]).max() > 1e-4
    assert (result.privacy["epsilon_total"] is not None) == any(key.startswith("privacy") for key in keys)


@pytest.mark.slow
def test_a_run_with_dropout_resumes_exactly_and_can_be_tuned(tiny, tmp_path):
    keys = small("gru4rec") | QUICK | {"model.dropout": 0.3, "client.epochs": 1, "client.batch_size": 0}
    fr.run(data=tiny, config=keys, out=tmp_path / "whole")
    fr.run(data=tiny, config=keys, rounds=2, out=tmp_path / "halves")
    fr.run(out=tmp_path / "halves", resume=True, rounds=4)
    pd.testing.assert_frame_equal(history_of(tmp_path / "whole"), history_of(tmp_path / "halves"))
    assert len(fr.tune("fpmc", tiny, QUICK, trials=2, seeds=1).trials) == 2


@pytest.mark.slow
@pytest.mark.parametrize("method", [*NEXT_ITEM, "lightgcn"])
def test_on_data_with_no_signal_it_stays_at_chance(method):
    rng = np.random.default_rng(0)
    rows = [(user, item, t) for user in range(1000) for t, item in enumerate(rng.permutation(200)[:8])]
    keys = {"model.dim": 16, "rounds": 100, "eval.every": 50, "eval.context": "validation"}
    result = fr.run(method, pd.DataFrame(rows, columns=["user", "item", "time"]), keys)
    assert result.test["hr@10"] == pytest.approx(0.1, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("method", NEXT_ITEM)
def test_it_learns_what_follows_what(method):
    data = fr.load("synthetic", {"data.clients": 500, "data.items": 200, "data.follow": 0.5})
    result = fr.run(method, data, {"model.dim": 32, "sequence.window": 12}, rounds=150)
    assert result.test["full_ndcg@10"] > 1.5 * fr.run("fcf", data).test["full_ndcg@10"]


def test_a_preset_takes_its_window_and_cohort_from_the_data(tiny):
    config = fr.build("sasrec", tiny).plan.config
    assert (config["sequence.window"], config["participation"]) == (22, 1)
    assert fr.build("sasrec", tiny, {"sequence.window": 3}).plan.config["sequence.window"] == 3


def test_adamw_at_an_annealed_rate_is_optaxs():
    keys = {"server.optimizer": "adamw", "server.lr": 0.1, "server.weight_decay": 0.5, "server.anneal": 3.0}
    theirs = optax.adamw(optax.cosine_decay_schedule(0.1, 3, alpha=0.05), weight_decay=0.5)
    x = y = jnp.array([1.0, -2.0])
    moments = theirs.init(x)
    state = None
    for round in range(5):
        ours = server_optimizer(keys | {"round": round, "engine.static_loops": False})
        step, state = ours.update(jnp.sin(x), state or ours.init(x), x)
        x += step
        step, moments = theirs.update(jnp.sin(y), moments, y)
        y += step
    assert_close(x, y)
