"""Clients that hold many users."""

import jax
import numpy as np
import pytest
from helpers import SMALL, assert_close, mostly_slow, parameters, small, trained
from twin_silos import SiloTwin

import fedjax_rec as fr
from fedjax_rec.config import resolve
from fedjax_rec.engine.local import silo_examples

WITH_PRESETS = [
    *("fedmf", "fedncf", "fedprox", "scaffold", "fedalt", "fedsim"),
    *("fedapm", "feddecomp", "pfedclr", "calibrated-sam", "sasrec", "local"),
]
THREE = {"data.silos": 3, "data.silo_alpha": 0.5}


def unseen_scores(sim, state, data):
    return np.where(data.train.matrix(data.items).toarray(), 0, sim.scores(state, np.arange(data.users)))


CASES = {name: small(name) | {"client.batch_size": 0} for name in WITH_PRESETS}
CASES["bpr"] = CASES["fedmf"] | {"client.loss": "bpr"}
CASES["softmax"] = CASES["calibrated-sam"] | {"client.loss": "softmax", "prior.weight": 0.5, "buffer.rows": "history"}
CASES["fedalt"] |= {"server.weights": "equal"}


@pytest.mark.parametrize("name", mostly_slow(CASES, "softmax"))
def test_a_silo_for_each_user_is_the_run_without_silos(tiny, name):
    keys = CASES[name] | ({} if name in ("sasrec", "scaffold") else {"client.optimizer": "momentum"})
    plain, silos = (fr.build(data=tiny, config=keys | more) for more in ({}, {"data.silos": 13}))
    states = [trained(sim, 2) for sim in (plain, silos)]
    assert silos.plan.on_silos
    assert_close(parameters(silos, states[1]), parameters(plain, states[0]) | _other_shapes(silos, states[1]), 1e-4)
    assert_close(unseen_scores(silos, states[1], tiny), unseen_scores(plain, states[0], tiny), 1e-4)
    assert_close(silos.round(states[1], {})[1], plain.round(states[0], {})[1], 2e-2)


def _other_shapes(sim, state):
    """`history` rows are padded to the catalogue on silos."""
    return {name: x for name, x in sim.private(state).items() if sim.plan.storage[name].history_only}


@pytest.mark.parametrize(
    ("name", "silos"),
    [
        ("fedmf", 3),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [("fedmf", 1), ("fedapm", 3), ("feddecomp", 3)]),
    ],
)
def test_a_run_on_silos_equals_its_twin_and_one_silo_is_central_training(tiny, name, silos):
    data = fr.load(tiny, THREE | {"data.silos": silos})
    keys = {"method": name, "model.dim": 4, "client.batch_size": 16, "client.epochs": 2, "private.weight_decay": 0.1}
    keys |= {"admm.penalty": 0.05, "admm.proximity": 0.05} if name == "fedapm" else {}
    sim = fr.build(data=data, config=keys)
    state = sim.init(jax.random.key(0))
    twin = SiloTwin(resolve([dict(data.config), keys]).sized(data), data, parameters(sim, state))
    for _ in range(2):
        twin.round(state)
        state, _ = sim.round(state, {})
    assert_close((state.shared["Q"], sim.private(state)["p"]), (twin.Q, twin.p), 2e-4)
    assert_close(sim.scores(state, np.arange(13)), twin.scores(), 2e-4)


@pytest.mark.parametrize("name", mostly_slow(["calibrated-sam", "sasrec"]))
def test_size_classes_chunks_devices_and_blocks_change_nothing(tiny, name, monkeypatch):
    keys = {"method": name, "model.dim": 4, "client.batch_size": 3, "data.silos": 5, "data.silo_alpha": 0.3}
    keys |= {"client.optimizer": "sgd", "client.lr": 0.5}
    plain = fr.build(data=tiny, config=keys)
    expected = parameters(plain, trained(plain, 2))
    monkeypatch.setattr(silo_examples, "_ROWS_IN_A_BLOCK", 40)
    other = fr.build(data=tiny, config=keys | {"engine.classes": 3, "engine.chunk_rows": 10, "devices": 1})
    assert len(other.classes) == 3
    assert_close(parameters(other, trained(other, 2)), expected, 1e-4)


def test_held_out_items_reach_neither_the_partition_nor_the_training(tiny, other_held_out):
    first, second = (fr.load(data, THREE) for data in (tiny, other_held_out))
    assert np.array_equal(first.silo_of, second.silo_of)
    sims = [fr.build("fedmf", data, SMALL) for data in (first, second)]
    assert_close(*(parameters(sim, trained(sim, 2)) for sim in sims), 0)


@pytest.mark.slow
def test_the_round_is_pure_under_scan_vmap_and_grad(tiny):
    sim = fr.build("fedmf", tiny, SMALL | THREE | {"client.batch_size": 8, "engine.static_loops": True})

    def last_loss(rate):
        step = lambda state, _: sim.round(state, {"client.lr": rate})  # noqa: E731
        state, metrics = jax.lax.scan(step, sim.init(jax.random.key(0)), length=2)
        return metrics["loss"][-1], sim.evaluate(state, tiny)["ndcg@10"]

    rates = np.float32([0.019, 0.021])
    losses, _ = jax.jit(jax.vmap(last_loss))(rates)
    slope, _ = jax.jit(jax.grad(last_loss, has_aux=True))(0.02)
    assert slope == pytest.approx(np.diff(losses)[0] / 0.002, rel=0.05)


PARTS = {
    "cohort": {"participation": 0.5, "cohort.rule": "loss", "server.weights": "size", "network.delay": 1},
    "compression": {"upload.top": 5, "upload.bits": 4, "upload.feedback": True},
    "sign-flip": {"attack.name": "sign-flip", "attack.share": 0.25, "server.rule": "median"},
    "a-hum": {"attack.name": "a-hum", "attack.share": 0.25, "upload.row_clip": 1},
    "own noise": {"privacy.clip": 1, "privacy.epsilon": 100, "upload.bits": 4},
}


@pytest.mark.parametrize("name", mostly_slow(PARTS))
def test_every_part_counts_silos(tiny, name):
    result = fr.run("fedmf", tiny, SMALL | PARTS[name] | {"data.silos": 4}, rounds=2)
    cohort = 2 if name == "cohort" else 4
    fakes = "attack.name" in PARTS[name]
    assert result.status == "ok" and list(result.history["cohort"]) == [cohort] * 2
    assert list(result.history["arrived"]) == [cohort + fakes] * 2
    assert result.bytes["download_per_round"] == cohort * tiny.items * 4 * 4
    assert ("protects all of a silo's users" in result.privacy["statement"]) == (name == "own noise")


@pytest.mark.parametrize(
    ("method", "keys", "reason"),
    [
        ("fcf", {}, "makes one user's vector"),
        ("lightgcn", {}, "makes one user's vector"),
        ("fedrap", {}, "whole item table of their own"),
        ("fedrecgel", {}, "one step a round"),
        ("gpfedrec", {}, "for each single user"),
        ("fedfm", {"data.item_features": "synthetic"}, "reads features"),
        ("fedmf", {"data.feedback": "ratings"}, "not on ratings"),
        ("fedmf", {"protocol": "published"}, "Set protocol=strict"),
        ("fedmf", {"cohort.rule": "cluster"}, "a silo has one for each user"),
    ],
)
def test_what_cannot_run_on_silos_is_refused_with_the_reason(method, keys, reason):
    with pytest.raises(fr.InputError, match=reason):
        fr.build(method, config=keys | {"data.clients": 30, "data.items": 30, "data.silos": 3})
