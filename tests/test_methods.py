"""One battery for every registered method."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_close, parameters, trained
from twin import Twin

import fedjax_rec as fr
from fedjax_rec.engine.scoring import user_scores
from fedjax_rec.experiment.config import resolve
from fedjax_rec.methods import METHODS

MINIBATCHES = {"preset": "paper", "client.epochs": 2, "client.batch_size": 16, "participation": 0.6}
GENTLE = {"client.lr": 1.0, "client.epochs": 2, "server.lr": 2.0}
CASES = {f"{name}, minibatch Adam": {"method": name} | MINIBATCHES for name in METHODS} | {
    "calibrated-sam, all parts on": {
        "method": "calibrated-sam",
        "engine.classes": 3,
        "client.negatives": 2,
        "privacy.clip": 0.1,
    },
    "pfedclr, BPR and SAM": GENTLE
    | {
        "method": "pfedclr",
        "client.loss": "bpr",
        "client.batch_size": 8,
        "sam.rho_shared": 0.1,
        "sam.rho_private": 0.2,
    },
    "pfedclr, no buffer, weighted": GENTLE | {"method": "pfedclr", "buffer.rank": 0, "server.weights": "size"},
    "fedmf, momentum and SAM, touched rows, published": GENTLE
    | {
        "method": "fedmf",
        "client.optimizer": "momentum",
        "server.average": "touched",
        "protocol": "published",
    }
    | {"sam.rho_shared": 0.1, "sam.rho_private": 0.2},
    "fedmf, LDP on a small cohort": GENTLE
    | {"method": "fedmf", "privacy.clip": 0.05, "privacy.epsilon": 20, "participation": 0.3},
    "local, SAM": {"method": "local", "client.lr": 1.0, "sam.rho_private": 0.2},
}


@pytest.mark.parametrize("case", CASES)
def test_matches_its_numpy_twin(tiny, case):
    keys = SMALL | {"engine.chunk_rows": 90} | CASES[case]
    sim = fr.build(data=tiny, config=keys)
    state = sim.init(jax.random.key(1))
    start = parameters(sim, state)
    twin = Twin(resolve([keys]).values, tiny, dict(start))
    for _ in range(4):
        loss = twin.round(state)
        state, metrics = sim.round(state, sim.hyper)
        assert metrics["loss"] == pytest.approx(loss, rel=1e-4)

    ours = parameters(sim, state)
    assert all(np.abs(ours[name] - start[name]).max() > 1e-3 for name in "Qp")
    if twin.Q is not None:
        assert_close(ours.pop("Q"), twin.Q, 1e-4)
    for user, own in enumerate(twin.private):
        history, new = tiny.train[user], np.setdiff1d(np.arange(tiny.items), tiny.train[user])
        for name, expected in own.items():
            if name == "A" and twin.config["buffer.rows"] == "history":
                assert_close(ours[name][user, : len(history)], expected[history], 1e-4)
            else:
                assert_close(ours[name][user], expected, 1e-4)
        assert_close(user_scores(sim, state, user)[new], twin.scores(user)[new], 2e-4)


@pytest.fixture(scope="module")
def other_held_out(frame, tiny):
    """The same catalogue and training set, with other items held out."""
    rng, users = np.random.default_rng(1), []
    for _, rows in frame.groupby("user"):
        items = list(rows["item"][:-2])
        users.append(rows.assign(item=[*items, *rng.permutation(np.setdiff1d(tiny.item_ids, items))[:2]]))
    data = fr.load(pd.concat(users))
    assert list(data.item_ids) == list(tiny.item_ids) and np.array_equal(data.train.items, tiny.train.items)
    assert not np.array_equal(data.test.items, tiny.test.items)
    return data


@pytest.mark.parametrize("protocol", ["strict", "published"])
@pytest.mark.parametrize("method", METHODS)
def test_held_out_items_reach_training_only_under_published(tiny, other_held_out, method, protocol):
    sims = [fr.build(method, data, SMALL, protocol=protocol) for data in (tiny, other_held_out)]
    first, second = (trained(sim, 3) for sim in sims)
    if protocol == "strict":
        assert jax.tree.all(
            jax.tree.map(lambda a, b: np.asarray(a).tobytes() == np.asarray(b).tobytes(), first, second)
        )
    else:
        assert not np.array_equal(parameters(sims[0], first)["Q"], parameters(sims[1], second)["Q"])


@pytest.mark.parametrize("method", METHODS)
def test_is_traced_once_whatever_the_numbers(tiny, method):
    calls = []

    class Counted(METHODS[method]):
        def update(self, params, client):
            calls.append(1)
            return super().update(params, client)

    sim = fr.build(Counted, tiny, SMALL)
    state, _ = sim.round(sim.init(jax.random.key(0)), sim.hyper)
    assert len(calls) == 1
    noise = {"privacy.noise": np.float64(0.01), "privacy.clip": 1} if Counted.uploads else {}
    for participation, cohort in ((0.5, 6), (0.01, 1), (1, 13)):
        state, metrics = sim.round(state, sim.hyper | noise | {"client.lr": 0.1, "participation": participation})
        assert metrics["cohort"] == cohort
    other = fr.build(Counted, tiny, SMALL | {"client.lr": 0.3, "seed": 4, "rounds": 7})
    other.round(other.init(jax.random.key(5)), other.hyper)
    assert len(calls) == 1


@pytest.mark.parametrize("method", METHODS)
def test_absent_clients_do_not_change(tiny, method):
    sim = fr.build(method, tiny, SMALL)
    before, after = (sim.private(trained(sim, rounds, {"participation": 0.3})) for rounds in (0, 1))
    assert (before["p"] != after["p"]).any(axis=1).sum() == 4


@pytest.mark.parametrize("method", METHODS)
def test_has_both_presets(method):
    for preset in ("paper", "tuned"):
        assert resolve([{"method": method, "preset": preset}]).method is METHODS[method]
