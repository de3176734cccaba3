"""Parts that come after local noise, on uploads that each have their own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_close, mostly_slow, parameters, trained
from scipy import stats

import fedjax_rec as fr
from fedjax_rec.config import privacy_of, resolve
from fedjax_rec.engine import Stream

PLAIN = SMALL | {"method": "fedmf", "client.lr": 0.5, "client.epochs": 1, "server.lr": 1, "server.weight_decay": 0}
NOISY = PLAIN | {"privacy.clip": 0.01, "privacy.epsilon": 30}


class Untouched(fr.uploads.UploadTransform):
    after_clip = True

    def apply(self, upload, state, client):
        return upload, state


class Signs(Untouched):
    def apply(self, upload, state, client):
        return upload._replace(values=jax.tree.map(lambda x: 0.01 * jnp.sign(x), upload.values)), state


class Vote(fr.aggregators.Aggregator):
    def add(self, total, uploads):
        return super().add(total, uploads._replace(values=jax.tree.map(jnp.sign, uploads.values)))

    def finish(self, total):
        return jax.tree.map(lambda x: 0.01 * jnp.sign(x), total)


class KeptMean(fr.aggregators.Kept):
    keeps_guarantee = True

    def finish(self, cohort):
        return {"Q": self.whole(cohort)["Q"].sum(axis=0) / cohort.weight.sum()}


def steps(sim, count):
    """`[count, numbers]`: the server's first step, with other noise each time."""
    state = sim.init(jax.random.key(0))

    def step(number):
        return (sim.round(state.replace(round=number), {})[0].shared["Q"] - state.shared["Q"]).ravel()

    return np.asarray(jax.lax.map(step, jnp.arange(count, dtype=jnp.int32)))


@pytest.mark.parametrize("mechanism", mostly_slow(["laplace", "gaussian", "privunit"], "laplace"))
def test_each_clients_own_noise_has_the_distribution_of_the_pooled_noise(tiny, mechanism):
    keys = NOISY | {"privacy.mechanism": mechanism, "client.resample": False}
    sims = [fr.build(data=tiny, config=keys | more) for more in ({}, {"upload.transforms": Untouched})]
    assert [sim.plan.own_noise for sim in sims] == [False, True]
    pooled, own = (steps(sim, 400) for sim in sims)
    assert_close(own.mean(axis=0), pooled.mean(axis=0), 5 * pooled.std(axis=0).max() * (2 / 400) ** 0.5)
    pooled, own = (x - x.mean(axis=0) for x in (pooled, own))
    assert stats.ks_2samp(pooled.ravel(), own.ravel()).pvalue > 0.001
    assert own.var() == pytest.approx(pooled.var(), rel=0.04)
    assert np.abs(np.corrcoef(own.T) - np.eye(own.shape[1])).max() < 0.3


def test_privunit_keeps_no_noise_along_an_upload_that_meets_the_clip():
    mechanism = fr.privacy.PrivUnit({"privacy.clip": 1.0, "privacy.noise": 0.2})
    keys = jax.random.split(jax.random.key(0), 100_000)
    sent = jax.vmap(lambda key: mechanism.perturb(key, jnp.array([1.0, 0, 0]), 0.2, ())[0])(keys)
    along = jax.vmap(lambda number: mechanism.gain(Stream(jnp.uint32(1), jnp.uint32(2)).fold(number)))(jnp.arange(9999))
    assert stats.ks_2samp(sent[:, 0], along).pvalue > 0.001 and sent[:, 1].std() == pytest.approx(0.2, rel=0.02)


def test_the_fast_keys_draw_what_jax_random_should():
    key = Stream(jnp.uint32(1), jnp.uint32(2)).fast_rng()
    keys = [key, *jax.random.split(key), jax.random.fold_in(key, 0)]
    draws = np.stack([jax.random.normal(x, (200, 250)).ravel() for x in keys])
    assert min(stats.kstest(x, "norm").pvalue for x in draws) > 0.001
    assert np.abs(np.corrcoef([*draws, np.roll(draws[0], 1)]) - np.eye(5)).max() < 0.02


PARTS = {
    "bits": {"upload.bits": 4},
    "rank, bits, feedback": {"upload.rank": 2, "upload.bits": 4, "upload.feedback": True},
    "top": {"upload.top": 3, "network.dropout": 0.2},
    "median": {"server.rule": "median"},
    "trimmed-mean": {
        "server.rule": "trimmed-mean",
        "attack.name": "poisonfrs",
        "attack.target": "i03",
        "attack.share": 0.2,
    },
    "krum": {"server.rule": "krum", "participation": 0.6},
    "median-of-means": {"server.rule": "median-of-means", "upload.bits": 4},
    "a transform": {"upload.transforms": Signs},
    "a rule": {"server.rule": Vote},
    "scaffold": {"method": "scaffold", "upload.top": 3},
    "perfedrec": {"method": "perfedrec"},
}


@pytest.mark.parametrize("name", mostly_slow(PARTS, "rank, bits, feedback"))
def test_a_part_after_local_noise_keeps_the_epsilon_whatever_the_schedule(tiny, name):
    keys = NOISY | PARTS[name] | {"rounds": 2} | ({"attack.start": 0} if name == "trimmed-mean" else {})
    result = fr.run(data=tiny, config=keys)
    assert result.status == "ok" and result.sim.plan.own_noise and result.privacy["epsilon_per_round"] == 30
    assert not any("indices" in note for note in result.notes())
    assert len(result.recommend(tiny.user_ids[0], 3)) == 3
    other = fr.build(data=tiny, config=keys | {"engine.classes": 3, "engine.chunk_rows": 64})
    assert_close(*(parameters(sim, trained(sim, 1)) for sim in (result.sim, other)), 1e-4)


def test_a_compressed_upload_is_billed_at_its_compressed_size(tiny):
    from fedjax_rec.runs.results.traffic import traffic

    noisy, plain = (traffic(resolve([keys | {"upload.bits": 4}]), tiny) for keys in (NOISY, PLAIN))
    assert noisy["upload_per_client"] == plain["upload_per_client"] == tiny.items * 4 // 2 + 4


def test_what_arrives_shows_neither_the_rows_nor_the_order_of_the_history(tiny):
    sim = fr.build(data=tiny, config=NOISY | {"server.rule": KeptMean})
    sent = sim.inspect(sim.init(jax.random.key(0)), 3).sent
    assert np.array_equal(sent.ids, np.arange(tiny.items)) and sent.touched.all() and (sent.values["Q"] != 0).all()


def test_a_transform_after_the_noise_cannot_reach_the_history(tiny):
    class Peeking(Untouched):
        def apply(self, upload, state, client):
            return upload._replace(touched=client.positive), state

    class Smuggling(Untouched):
        def emit(self, outcome, state):
            return {}, state

    with pytest.raises(fr.InputError, match=r"cannot read the client's own data, as client\.positive"):
        trained(fr.build(data=tiny, config=NOISY | {"upload.transforms": Peeking}), 1)
    config = resolve([NOISY | {"upload.transforms": Smuggling}])
    assert "Smuggling does not set keeps_guarantee" in privacy_of(config, config.bind(None), 1)["statement"]
    with pytest.raises(fr.InputError, match=r"server\.weights=size"):
        fr.build(data=tiny, config=NOISY | {"server.rule": KeptMean, "server.weights": "size"})


@pytest.mark.slow
def test_a_sweep_runs_a_rule_with_and_without_noise(tiny):
    keys = PLAIN | {"server.rule": "median", "privacy.clip": 1, "rounds": 2}
    table = fr.sweep(data=tiny, config=keys, grid={"privacy.noise": [0, 0.5]})
    alone = [fr.run(data=tiny, config=keys | {"privacy.noise": x}).test["ndcg@10"] for x in (0, 0.5)]
    assert list(table["ndcg@10"]) == pytest.approx(alone) and table["epsilon_per_round"][1] == 4


def test_noise_for_each_client_that_cannot_fit_is_refused_with_what_would():
    keys = {"data.clients": 100_000, "data.items": 10_000, "server.rule": "median", "memory.gb": 8}
    with pytest.raises(fr.InputError, match=r"It would fit with .*participation=0\.0"):
        fr.build(config=keys)
