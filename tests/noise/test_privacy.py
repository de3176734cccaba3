from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_close, small, suited, trained
from scipy import stats

import fedjax_rec as fr
from fedjax_rec.config.resolver import resolve
from fedjax_rec.engine import watching


@pytest.mark.parametrize("clients", [1, 3, 9, 10, 100])
def test_pooled_noise_has_the_distribution_of_per_client_noise(clients):
    pooled = fr.privacy.pooled_laplace_noise(jax.random.key(0), (50_000,), 0.5, clients)
    summed = np.asarray(fr.privacy.laplace_noise(jax.random.key(1), (clients, 50_000), 0.5)).sum(axis=0)
    assert stats.ks_2samp(pooled, summed).pvalue > 0.001
    assert np.var(pooled) == pytest.approx(2 * 0.25 * clients, rel=0.04)
    assert stats.kurtosis(pooled) == pytest.approx(3 / clients, rel=0.15, abs=0.07)


def test_a_round_puts_fresh_noise_of_the_right_size_on_every_coordinate(tiny):
    keys = {"model.dim": 64, "client.lr": 0, "client.epochs": 1, "server.lr": 1, "privacy.noise": 0.5}
    sim = fr.build("fedmf", tiny, SMALL | keys | {"server.weight_decay": 0})
    first, second = np.diff([trained(sim, rounds).shared["Q"].ravel() for rounds in range(3)], axis=0)
    assert (first != 0).all()
    assert first.std() == pytest.approx(0.5 * np.sqrt(2 / 13), rel=0.06)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.08


@pytest.mark.parametrize(("bound", "scale"), [(0.5, 0.5), (1, 1), (2, 1), (0, 1)])
@pytest.mark.parametrize(("clip", "size"), [(fr.privacy.clip_l1, 11), (fr.privacy.clip_l2, 7)])
def test_a_clip_is_one_bound_over_all_parts(clip, size, bound, scale):
    upload = {"a": jnp.array([2.0, -3.0]), "b": jnp.array([[6.0]])}
    clipped, norm = clip(upload, bound * size)
    assert norm == size
    assert_close(clipped, jax.tree.map(lambda x: x * scale, upload))


def sent(sim, state, hyper):
    """Every client's upload as the server would see it, as `[clients, coordinates]`."""
    seen = dict(watching.uploads(replace(sim, hyper=sim.placed(hyper)), state, np.arange(sim.clients)))
    return np.stack([np.concatenate([x.ravel() for x in jax.tree.leaves(seen[user])]) for user in range(sim.clients)])


NOISY = [
    name for name, method in fr.methods.METHODS.items() if method.uploads and method.federated and not method.aggregator
]
UPLOADING = [
    pytest.param(*case, marks=() if case[0] == "calibrated-sam" else pytest.mark.slow)
    for case in [*((name, "laplace") for name in NOISY), ("fedncf", "gaussian")]
]


@pytest.mark.parametrize(("method", "mechanism"), UPLOADING)
def test_no_upload_exceeds_the_clip_and_noise_covers_every_coordinate(tiny, method, mechanism):
    tiny = suited(tiny, method)
    over_all = {"server.average": "all"} if method == "fedrec" else {}  # its own mean cannot have noise
    sim = fr.build(data=tiny, config=small(method) | over_all | {"privacy.mechanism": mechanism})
    state, order = trained(sim, 1), 1 if mechanism == "laplace" else 2
    free, clipped = (sent(sim, state, {"privacy.clip": clip}) for clip in (0, 1e-3))
    assert np.linalg.norm(free, order, axis=1).min() > 1e-3
    assert np.linalg.norm(clipped, order, axis=1) == pytest.approx(1e-3, rel=1e-5)

    # Without noise the support shows the samples; with it, it is every coordinate, whatever the history.
    noisy = sent(sim, state, {"privacy.clip": 1e-3, "privacy.noise": 0.5})
    assert (noisy != 0).all() and len(np.unique(noisy[:, 0])) == tiny.users
    assert (noisy - clipped).std() == pytest.approx(0.5 * np.sqrt(2 / order), rel=0.1)


def test_the_audited_uploads_are_those_that_the_round_sums_and_measures(tiny):
    sim = fr.build(data=tiny, config=small("fedmf"))
    state = trained(sim, 1)
    norms = np.abs(sent(sim, state, {})).sum(axis=1)
    hyper = {"participation": 1, "privacy.clip": np.sort(norms)[8:10].mean()}
    after, metrics = sim.round(state, hyper)
    assert_close((after.shared["Q"] - state.shared["Q"]).ravel(), sent(sim, state, hyper).mean(axis=0), 1e-6)
    assert metrics["clipped"] == pytest.approx(4 / 13)
    quantiles = np.quantile(norms, [0.1, 0.5, 0.9], method="inverted_cdf")
    assert [metrics[f"upload_norm_q{q}"] for q in (10, 50, 90)] == pytest.approx(quantiles, rel=0.016)


def empirical_epsilon(mechanism, noise, delta, trials=400_000):
    """A lower bound on ε that holds with 99.9% confidence, from telling the worst pair of uploads apart."""
    worst = jnp.array([100.0, 0.0])
    clip = fr.privacy.clip_l1 if mechanism.norm == "L1" else fr.privacy.clip_l2
    pair = clip(worst, 1)[0], clip(-worst if mechanism.local else 0 * worst, 1)[0]
    first, second = (
        np.asarray(mechanism.perturb(jax.random.key(i), jnp.tile(upload, (trials, 1)), noise, ())[0])[:, 0]
        for i, upload in enumerate(pair)
    )
    thresholds = 1 + noise * np.linspace(0, 3, 7)
    hits, misses = ((x[:, None] > thresholds).sum(axis=0) for x in (first, second))
    risk = 0.001 / (2 * len(thresholds))  # Clopper and Pearson's bounds, for each threshold and side
    low, high = stats.beta.ppf(risk, hits, trials - hits + 1), stats.beta.isf(risk, misses + 1, trials - misses)
    return np.log(np.maximum(low - delta, 1e-300) / high).max()


@pytest.mark.parametrize("name", ["laplace", "gaussian", "central-gaussian"])  # PrivUnitG's is with the uploads
def test_the_claimed_epsilon_survives_an_attack_that_catches_half_the_noise(name):
    keys = {"privacy.mechanism": name, "privacy.clip": 1, "privacy.epsilon": 1}
    config = resolve([keys | ({} if name == "laplace" else {"privacy.delta": 1e-3})])
    noise, delta = config.bind(None).config["privacy.noise"], config.values.get("privacy.delta", 0)
    assert 0.7 < empirical_epsilon(config.mechanism, noise, delta) <= 1
    assert empirical_epsilon(config.mechanism, noise / 2, delta) > 1.5
