"""Compression, PrivUnitG and adaptive clipping."""

from dataclasses import replace

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_allclose, assert_close, trained
from scipy import stats

import fedjax_rec as fr
from fedjax_rec.config.guarantee import privacy_of
from fedjax_rec.config.resolver import resolve
from fedjax_rec.engine import watching
from fedjax_rec.engine.arrays.random import Stream
from fedjax_rec.noise import privunit
from fedjax_rec.uploads.compression import quantise

GENTLE = SMALL | {"method": "fedmf", "client.epochs": 1, "server.lr": 1.0, "server.weight_decay": 0}


def one_clients_privunit(key, upload, clip, noise):
    """What one client sends for a vector of L2 norm at most `clip`. `noise` is s times the clip.

    One more coordinate brings the vector to the norm of the clip, and is then dropped.
    """
    v = jnp.append(upload, jnp.sqrt(jnp.maximum(clip**2 - upload @ upload, 0))) / clip
    first, second = jax.random.split(key)
    g = jax.random.normal(first, v.shape)
    a = privunit.along(jax.random.uniform(second, (privunit.DRAWS,), minval=1e-9), clip / noise)
    return (clip * a * v + noise * (g - (g @ v) * v))[:-1]


def sent(sim, state):
    seen = dict(watching.uploads(sim, state, np.arange(sim.clients)))
    return np.stack([seen[user]["Q"] for user in range(sim.clients)])


def test_the_quantiser_is_unbiased_with_the_variance_of_a_coin():
    x, streams = jnp.array([3.0, -0.25, 1.5, 0.0]), Stream(jnp.uint32(1), jnp.uint32(2)).fold(jnp.arange(100_000))
    rounded = np.asarray(jax.vmap(lambda stream: quantise(x, 3, stream))(streams))
    assert set(np.unique(rounded)) == {-1, 0, 1, 2, 3}
    assert_close((rounded.mean(axis=0), rounded.var(axis=0)), (x, np.array([0, 0.25 * 0.75, 0.25, 0])), 5e-3)
    assert not quantise(0 * x, 3, Stream(jnp.uint32(1), jnp.uint32(2))).any()


def test_compression_chains_and_its_bytes_count_indices_and_scales(tiny):
    plain = fr.build(data=tiny, config=GENTLE)
    whole = sent(plain, trained(plain, 0))
    result = fr.run(data=tiny, config=GENTLE | {"upload.top": 3, "upload.rank": 2, "upload.bits": 8}, rounds=1)
    small = sent(result.sim, trained(result.sim, 0))
    assert result.bytes["upload_per_client"] == 3 * 2 + 3 * 4 + 4 and "show the client's history" in " ".join(
        result.notes()
    )
    for ours, theirs in zip(small, whole, strict=True):
        assert set(np.flatnonzero(np.abs(ours).sum(axis=1))) <= set(
            np.argsort(-np.linalg.norm(theirs, axis=1), kind="stable")[:5]
        )
    assert np.linalg.matrix_rank(small.reshape(-1, 4), 1e-6) == 2


class Constant(fr.methods.FedMF):
    whole_table = True

    def update(self, params, client):
        return params, {"Q": 0.01 * jnp.outer(1 + client.ids % 3, jnp.array([1.0, -2.0, 3.0, 0.5]))}


@pytest.mark.parametrize("keys", [{"upload.rank": 2}, {"upload.top": 10, "upload.rank": 2, "upload.feedback": True}])
@pytest.mark.slow
def test_a_low_rank_and_error_feedback_lose_nothing_in_the_long_run(tiny, keys):
    sim = fr.build(Constant, tiny, GENTLE | keys)
    mean = (trained(sim, 400).shared["Q"] - trained(sim, 0).shared["Q"]) / 400
    assert_allclose(mean, 0.01 * np.outer(1 + np.arange(30) % 3, [1, -2, 3, 0.5]), atol=0.012)


@pytest.mark.slow
def test_compression_does_not_depend_on_padding():
    fr.check(config=GENTLE | {"upload.top": 7, "upload.bits": 8, "upload.feedback": True})


@pytest.mark.parametrize(
    ("epsilon", "chance", "s"), [(1, 0.59, 2.516), (8, 0.90, 0.365), (32, 0.98, 0.141), (1000, 0.99, 0.0227)]
)
def test_privunit_is_unbiased_with_the_formulas_variance(epsilon, chance, s):
    ratio, x = privunit.ratio_for(epsilon), jnp.array([1.2, 0.0, -1.6])
    assert 1 / ratio == pytest.approx(s, rel=5e-3) and privunit.parameters(ratio)[1] == pytest.approx(chance, abs=0.01)
    draws = np.asarray(
        jax.vmap(lambda key: one_clients_privunit(key, x, 2.0, 2 / ratio))(
            jax.random.split(jax.random.key(0), 200_000)
        ),
        float,
    )
    assert_close(draws.mean(axis=0), np.asarray(x), 0.02 * s + 2e-3)
    # E[a²] is 1 + γ/s, so the part along the upload has the variance s² + γs - 1.
    along = 1 / ratio**2 + privunit.parameters(ratio)[2] / ratio - 1
    assert [draws[:, 1].var(), (draws @ x / 2).var()] == pytest.approx([4 / ratio**2, 4 * along], rel=0.08)


def lower_bound(first, second, thresholds):
    """On ε, with 99.9% confidence, from how often each sample is above a threshold."""
    (hits, misses), n = ((x[:, None] > thresholds).sum(axis=0) for x in (first, second)), len(first)
    risk = 0.001 / (2 * len(thresholds))
    return np.log(stats.beta.ppf(risk, hits, n - hits + 1) / stats.beta.isf(risk, misses + 1, n - misses)).max()


@pytest.mark.slow
def test_privunits_epsilon_survives_an_attack_that_nearly_reaches_it():
    noise, keys = 1 / privunit.ratio_for(2), jax.random.split(jax.random.key(0), (2, 400_000))
    draws = [
        jax.vmap(lambda key, x=x: one_clients_privunit(key, jnp.array([x, 0]), 1.0, noise)[0])(own)
        for x, own in zip((1.0, -1.0), keys, strict=True)
    ]
    assert 1.8 < lower_bound(*map(np.asarray, draws), noise * np.linspace(0, 2, 9)) <= 2


@pytest.mark.slow
def test_pooled_privunit_is_the_sum_of_each_clients(tiny):
    sim = fr.build(
        data=tiny, config=GENTLE | {"privacy.mechanism": "privunit", "privacy.clip": 0.01, "privacy.epsilon": 100}
    )
    state = trained(sim, 0)
    clipped = sent(replace(sim, hyper=sim.placed({"privacy.noise": 0})), state).reshape(13, -1)
    own = jax.vmap(jax.vmap(lambda key, x: one_clients_privunit(key, x, 0.01, sim.hyper["privacy.noise"])), (0, None))
    exact = np.asarray(own(jax.random.split(jax.random.key(0), (300, 13)), clipped).mean(axis=1))

    class Repeated(fr.methods.FedMF):
        def update(self, params, client):
            return params, {"Q": jnp.asarray(clipped.reshape(13, 30, 4))[client.user, client.ids]}

        whole_table = True

    sim = fr.build(
        Repeated, tiny, GENTLE | {"privacy.mechanism": "privunit", "privacy.clip": 0.01, "privacy.epsilon": 100}
    )
    tables = jax.lax.scan(lambda x, _: (sim.round(x, {})[0], x.shared["Q"].ravel()), trained(sim, 0), length=301)[1]
    pooled = np.diff(tables, axis=0)
    assert pooled.var(axis=0).mean() == pytest.approx(exact.var(axis=0).mean(), rel=0.04)
    assert_close(pooled.mean(axis=0), clipped.mean(axis=0), 4.5 * pooled.std(axis=0).max() / 300**0.5)


@pytest.mark.parametrize("epsilon", [0.001, 10_000])
@pytest.mark.slow
def test_extreme_budgets_and_empty_uploads_stay_finite_and_can_be_audited(tiny, epsilon):
    keys = {
        "privacy.mechanism": "privunit",
        "privacy.clip": 1e-6,
        "privacy.clip_quantile": 0.5,
        "client.lr": 0,
        "rounds": 2,
    }
    table = fr.privacy.audit(data=tiny, config=GENTLE | keys | {"privacy.epsilon": epsilon}).table
    assert (table["status"][0], table["epsilon"][0]) == ("ok", epsilon) and np.isfinite(table["auc"][0])


@pytest.mark.slow
def test_the_clip_follows_its_quantile():
    keys = {
        "data.clients": 200,
        "data.items": 60,
        "privacy.clip": 0.01,
        "privacy.clip_quantile": 0.7,
        "server.lr": 0,
        "private.lr_scale": 0,
    }
    history = fr.run(
        config=GENTLE | keys | {"privacy.mechanism": "central-gaussian", "privacy.epsilon": 5}, rounds=80
    ).history
    assert history["clipped"][0] == 1 and history["clipped"][-20:].mean() == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("name", ["laplace", "gaussian", "central-gaussian"])
def test_the_bit_of_adaptive_clipping_is_within_the_accounted_epsilon(name):
    config = resolve(
        [{"privacy.mechanism": name, "privacy.clip": 1, "privacy.epsilon": 2, "privacy.clip_quantile": 0.5}]
    )
    mechanism, noise = config.mechanism, config.bind(None).config["privacy.noise"]
    span = 1 + mechanism.local  # the sensitivity, in clips
    keys = jax.random.split(jax.random.key(0), 100_000)
    bits = np.asarray(jax.vmap(lambda key: mechanism.bit_noise(key, 1 / noise, 1))(keys))
    event, spread = (
        (dp_accounting.LaplaceDpEvent, np.abs(bits).mean())
        if name == "laplace"
        else (dp_accounting.GaussianDpEvent, bits.std())
    )
    both = dp_accounting.ComposedDpEvent([event(noise / span), event(float(spread) / (span / 2))])
    theirs = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3).compose(both).get_epsilon(1e-5)
    assert privacy_of(config, config.bind(None), 1)["epsilon_per_round"] == 2 == pytest.approx(theirs, rel=0.01)
    # The worst pair differs in the upload and in the bit. The likelihood ratio's test tells them apart.
    upload, shift = np.asarray(mechanism.perturb(keys[0], np.zeros(len(bits)), noise, ())[0]), span
    second = upload / noise**2 * shift + bits / spread**2 * shift / 2
    first = second + (shift / noise) ** 2 + (shift / 2 / spread) ** 2
    assert 0.5 < lower_bound(first, second, np.quantile(first, [0.5, 0.9, 0.99])) <= 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"upload.bits": 1}, "at least 2"),
        ({"upload.bits": 33}, "at most 32"),
        ({"upload.rank": 4}, "below the length of a row, 4"),
        ({"upload.feedback": True}, "needs upload.top"),
        ({"privacy.clip_quantile": 1}, "at most"),
        ({"privacy.clip_quantile": 0.5}, "needs a clip"),
        ({"upload.bits": 4, "privacy.mechanism": "central-gaussian", "privacy.noise": 1}, "voids the clip's bound"),
    ],
)
def test_a_bad_setting_gets_its_cause(keys, message):
    with pytest.raises(fr.InputError, match=message):
        fr.build(config=GENTLE | keys)


def test_a_delta_that_is_too_large_for_the_users_is_pointed_out(tiny):
    result = fr.run(data=tiny, config=SMALL | {"privacy.mechanism": "gaussian", "privacy.delta": 0.1}, rounds=1)
    assert "δ = 0.1 is not below 1 over the 13 users" in " ".join(result.notes())


def test_many_rounds_that_nobody_waits_for_do_not_deadlock(tiny):
    assert trained(fr.build(data=tiny, config=GENTLE), 300).round == 300


def test_a_low_rank_compresses_rows_that_are_matrices_as_it_counts_them(tiny):
    class Matrices(fr.Method):
        def parameters(self):
            return {"M": fr.Parameter(jax.nn.initializers.zeros, (2, 3), shared=True, rows="all")}

        def score(self, params):
            return params["M"].sum(axis=(1, 2))

        def update(self, params, client):
            return params, {"M": jax.vmap(lambda key: jax.random.normal(key, (2, 3)))(client.row_keys("M"))}

    result = fr.run(Matrices, tiny, {"upload.rank": 2}, rounds=1)
    assert result.bytes["upload_per_client"] == tiny.items * 2 * 4
    assert np.linalg.matrix_rank(np.reshape(result.state.shared["M"], (tiny.items, 6)), tol=1e-4) == 2
