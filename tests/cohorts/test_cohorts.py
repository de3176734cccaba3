"""Who takes part, under each rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_close, mostly_slow, parameters, small, suited, trained

import fedjax_rec as fr
from fedjax_rec.engine.arrays import among_largest
from fedjax_rec.engine.watching import uploads
from fedjax_rec.storage import to_arrays

KEYS = SMALL | {"participation": 0.2, "client.epochs": 1}


@pytest.fixture(scope="module")
def data():
    return fr.load("synthetic", {"data.clients": 120, "data.items": 40})


def last_rounds(sim, state):
    return to_arrays(sim, state)["clients/last_round"]


def cohort_of(sim, state):
    return np.flatnonzero(last_rounds(sim, state) == state.round - 1)


def test_the_largest_are_those_of_a_stable_sort():
    rng = np.random.default_rng(0)
    odd = [np.inf, -np.inf, np.nan, 0.0, -0.0, 1.0, np.nextafter(np.float32(1), 2), -1e30]
    select = jax.jit(among_largest)
    for count in (0, 1, 7, 150, 299, 300):
        for values in (rng.normal(size=300), rng.choice(odd, 300), rng.integers(3, size=300)):
            values = values.astype(np.float32)
            expected = [i for i in np.argsort(-values, kind="stable")[:count] if values[i] > -np.inf]
            assert np.flatnonzero(select(values, jnp.int32(count))).tolist() == sorted(expected)


def test_loss_takes_the_unheard_and_then_the_worst_served(data):
    sim = fr.build("fedmf", data, KEYS | {"cohort.rule": "loss", "cohort.candidates": 5})
    state = trained(sim, 5)
    assert (last_rounds(sim, state) >= 0).all()
    losses = sim.private(state)["cohort.rule: loss"]
    after, metrics = sim.round(state, {})
    cohort = cohort_of(sim, after)
    assert cohort.tolist() == sorted(np.argsort(-losses)[:24])
    assert sim.private(after)["cohort.rule: loss"][cohort].mean() == pytest.approx(metrics["loss"])

    uniform = fr.build("fedmf", data, KEYS)
    assert_close(trained(sim, 3, {"cohort.candidates": 1}).shared, trained(uniform, 3).shared)


@pytest.mark.parametrize("shares", mostly_slow(["equal", "size"], "equal"))
def test_cluster_gives_each_cluster_its_share(data, shares):
    sim = fr.build("fedmf", data, KEYS | {"cohort.rule": "cluster", "cluster.count": 3, "cohort.shares": shares})
    state = trained(sim, 2, {"participation": 1})
    private = sim.private(state)
    clusters = private["cohort.rule: cluster"]
    sizes = np.bincount(clusters) / data.users
    expected = np.full(3, 8) if shares == "equal" else 12 * (sizes + sizes**2 / (sizes**2).sum())
    found = np.bincount(clusters[cohort_of(sim, sim.round(state, {})[0])])
    assert found.sum() == 24 and np.abs(found - expected).max() < 1
    centres = np.array([private["p"][clusters == i].mean(axis=0) for i in range(3)])
    assert (np.linalg.norm(private["p"][:, None] - centres[None], axis=2).argmin(axis=1) == clusters).mean() > 0.8


class Oldest(fr.Cohort):
    keeps_guarantee = True

    def choose(self, clients):
        return jnp.where(clients.number < 100, -clients.last_round, -jnp.inf)


def test_a_rule_of_ones_own_sees_what_the_server_holds_and_passes_over_the_absent(data):
    chances = np.arange(data.users) >= 4
    sim = fr.build("fedmf", data, KEYS | {"cohort.rule": Oldest, "network.chances": chances})
    last = last_rounds(sim, trained(sim, 4))
    assert np.bincount(last[4:100]).tolist() == [24] * 4 and set(last[:4]) | set(last[100:]) == {-1}


@pytest.mark.slow
def test_a_rule_that_keeps_uploads_has_room_for_a_cohort_from_one_size_class():
    class Total(fr.aggregators.Kept):
        def finish(self, cohort):
            return {"Q": self.whole(cohort)["Q"].sum(axis=0) / cohort.weight.sum()}

    data = fr.load("synthetic", {"data.clients": 2000, "data.items": 60})
    sizes = jnp.asarray(data.train.sizes)

    class Longest(fr.Cohort):
        def choose(self, clients):
            return sizes[clients.number]

    keys = KEYS | {"cohort.rule": Longest, "engine.classes": 4}
    sims = [fr.build("fedmf", data, keys | more) for more in ({}, {"server.rule": Total})]
    assert_close(*(trained(sim, 2).shared for sim in sims), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        *({"cohort.rule": rule} for rule in ("poisson", "loss", "cluster")),
        {"client.sampler": "popularity"},
        {"server.rule": "buffered", "server.buffer": 40, "network.delay": 2},
        {"method": "perfedrec", "cohort.rule": "cluster"},
    ],
    ids=str,
)
def test_results_depend_on_neither_devices_nor_size_classes_and_resume(data, keys, tmp_path):
    keys = {"method": "fedmf", "eval.every": 6} | KEYS | keys
    one = fr.run(data=data, config=keys, devices=1, rounds=6)
    fr.run(data=data, config=keys | {"engine.classes": 3}, rounds=3, out=tmp_path)
    two = fr.run(out=tmp_path, resume=True, rounds=6)
    assert one.history["cohort"].tolist() == two.history["cohort"].tolist()
    assert_close(one.state.shared, jax.device_get(two.state.shared), 1e-4)


@pytest.mark.slow
def test_a_sweep_over_client_counts_chooses_as_single_runs_do():
    keys = KEYS | {"method": "fedmf", "data.items": 40, "rounds": 6, "cohort.rule": "loss", "server.lr": 5}
    table = fr.sweep(config=keys, grid={"data.clients": [40, 100]})
    assert table["ndcg@10"][0] == pytest.approx(fr.run(config=keys | {"data.clients": 40}).test["ndcg@10"])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["calibrated-sam", "fcf", "sasrec", "fedfm", "fedrec", "gpfedrec", "scaffold"])
def test_the_clients_of_any_method_send_their_loss(tiny, method):
    data = suited(tiny, method)
    plain, by_loss = (
        fr.run(data=data, config=small(method) | {"cohort.rule": rule}, rounds=3) for rule in ("uniform", "loss")
    )
    assert by_loss.status == "ok" and by_loss.bytes["upload_per_client"] == plain.bytes["upload_per_client"] + 4
    assert len(by_loss.recommend("u01", k=1)) == 1


def test_an_empty_cohort_changes_nothing_but_for_the_noise_of_poisson(data):
    central = {"privacy.mechanism": "central-gaussian", "privacy.clip": 1, "server.lr": 1, "server.weight_decay": 0}
    sim = fr.build("fedmf", data, KEYS | central | {"cohort.rule": "poisson"})
    start = trained(sim, 0)
    quiet, metrics = sim.round(start, {"participation": 1e-4})
    assert metrics["cohort"] == 0
    assert_close(parameters(sim, quiet), parameters(sim, start), 0)
    noisy, _ = sim.round(start, {"participation": 1e-4, "privacy.noise": 1e-3})
    assert np.std(noisy.shared["Q"] - start.shared["Q"]) == pytest.approx(1e-3 / (1e-4 * 120), rel=0.15)

    state = start
    sizes = []
    for _ in range(100):
        state, metrics = sim.round(state, {"client.lr": 0.1})
        sizes.append(int(metrics["cohort"]))
    assert np.mean(sizes) == pytest.approx(24, abs=1.5) and np.var(sizes) == pytest.approx(120 * 0.2 * 0.8, rel=0.4)

    after, _ = sim.round(state, {})
    sent = sum(upload["Q"] for _, upload in uploads(sim, state, cohort_of(sim, after)))
    assert_close(after.shared["Q"] - state.shared["Q"], sent / 24)


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("fedmf", {"cohort.rule": "random"}, "must be one of uniform, poisson"),
        ("fedmf", {"cohort.rule": fr.Sampler}, "takes a subclass of Cohort"),
        ("fedmf", {"cohort.candidates": 3}, "does not apply to fedmf with cohort.rule=uniform"),
        ("ease", {"cohort.rule": "loss"}, "does not apply to ease"),
        ("fcf", {"client.sampler": "popularity"}, "does not apply to fcf"),
        ("sasrec", {"cohort.rule": "cluster"}, "asks each client for 'p', but one of sasrec has only 'loss'"),
        ("perfedrec", {"privacy.mechanism": "central-gaussian", "privacy.noise": 1}, "vectors, so it cannot go with"),
        ("fedmf", {"privacy.redrawn": "1,x"}, "privacy.redrawn must be a whole number"),
    ],
)
def test_bad_keys_are_refused(tiny, method, keys, message):
    with pytest.raises(fr.InputError, match=message):
        fr.build(method, tiny, keys)
