"""`gfcf` against a float64 twin that uses LAPACK, and against an eigensolver."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, trained
from twin import pooled
from twin_draws import noise_key

import fedjax_rec as fr
from fedjax_rec.engine.arrays.random import in_cohort
from fedjax_rec.engine.rounds.state import round_streams

KEYS = {"model.dim": 4, "gfcf.popularity": 0.4, "gfcf.sharpness": 1.5, "gfcf.kept": 0.75, "engine.chunk_rows": 60}


def histories(data):
    return 1.0 * data.train.matrix(data.items).toarray()


def degrees(share, users):
    share = np.maximum(share, min(1 / users, np.abs(share).mean() / 10) + 1e-30)
    return share / share.mean()


def filtered(X, V, w, D):
    return (X * D**-0.4) @ (V[:, :3] * (w[:3] / w[0]) ** 1.5) @ (V.T * D**0.4)[:3]


def test_it_finds_the_leading_eigenvectors_of_the_normalised_graph(tiny):
    X = histories(tiny)
    counts = X.sum(axis=0).clip(1)
    scaled = X / np.sqrt(X.sum(axis=1, keepdims=True) * counts)
    values, vectors = (np.flip(x, -1) for x in np.linalg.eigh(scaled.T @ scaled))
    sim = fr.build("gfcf", tiny, KEYS | {"client.half_life": 2})
    state = trained(sim, 150)
    V, w = np.asarray(state.shared["V"]), np.asarray(state.shared["w"])
    assert_close((np.abs(V.T @ vectors[:, :4]), w / w[0]), (np.eye(4), values[:4]), 2e-3)
    recent = tiny.train.matrix(tiny.items).astype(float)
    recent.data = 0.5 ** (tiny.ages() / 2)
    assert_close(sim.scores(state, np.arange(13)), filtered(recent.toarray(), vectors, values, counts), 5e-3)


@pytest.mark.parametrize(("share", "clip", "noise"), [(1, 0, 0), (0.6, 0, 0), (0.6, 5, 0.01)])
def test_matches_its_twin_with_a_partial_cohort_a_clip_and_noise(tiny, share, clip, noise):
    sim, X = fr.build("gfcf", tiny, KEYS), histories(tiny)
    state = trained(sim, 0)
    known, w = np.zeros(tiny.items), np.zeros(4)
    for t in range(4):
        V = np.asarray(state.shared["V"], float)  # whose signs are free
        chosen = in_cohort(round_streams(state.seed, state.round).cohort, np.arange(13), round(13 * share), 13)
        uploads = []
        for x in X[np.asarray(chosen)]:
            scaled = x / np.sqrt(x.sum() * degrees(known, 13))
            upload = np.append(np.outer(scaled, scaled @ V) * (t > 0), x * (t == 0 or not noise))
            uploads.append(upload * min(1, (clip or np.inf) / np.abs(upload).sum()))
        total = sum(uploads) + np.asarray(pooled(noise_key(state, tiny), uploads[0].shape, noise, len(uploads)))
        product, counts = np.split(total / len(uploads), [V.size])
        exact = share == 1 and not noise
        known += (t == 0 if noise else 1 if exact else 1 / (t + 1)) * (counts - known)
        new = 1 if exact else 2 / (t + 2)
        w = np.abs(known).mean() / 10 if t == 1 else w
        V, w, _ = np.linalg.svd((1 - new) * V * w + new * product.reshape(V.shape) if t else V, full_matrices=False)
        state, _ = sim.round(state, {"participation": share, "privacy.clip": clip, "privacy.noise": noise})
        assert_close(sim.scores(state, np.arange(13)), filtered(X, V, w, degrees(known, 13)), 1e-3)


def test_a_rank_above_the_data_is_lowered_and_a_newcomer_is_filtered(tiny, tmp_path):
    keys = KEYS | {"model.dim": 10**6, "rounds": 3}
    result = fr.run("gfcf", tiny, keys, out=tmp_path / "run")
    assert result.config["model.dim"] == 13 and any("lowered to 13" in note for note in result.notes())
    assert fr.run("gfcf", tiny, keys | {"rounds": 4}, out=tmp_path / "run", resume=True).status == "ok"
    for _ in range(2):
        swept = fr.sweep("gfcf", tiny, KEYS, grid={"model.dim": [4, 99]}, out=tmp_path / "sweep", resume=True)
    assert list(swept["status"]) == ["ok", "ok"]
    own = result.recommend(tiny.user_ids[0], k=5)
    newcomer = result.recommend(items=list(tiny.item_ids[tiny.touched[0]]), k=5)
    assert_close(newcomer["score"].to_numpy(), own["score"].to_numpy())


@pytest.mark.slow
def test_scores_are_finite_with_unused_items_alike_users_and_counts_below_zero():
    alike = pd.DataFrame([(user, item) for user in range(9) for item in range(8)], columns=["user", "item"])
    unused = fr.load("synthetic", {"data.clients": 20, "data.items": 2000})
    noisy = {"privacy.mechanism": "central-gaussian", "privacy.epsilon_total": 0.1}
    for data, keys in ((alike, {}), (unused, {}), (unused, noisy)):
        result = fr.run("gfcf", data, keys)
        assert result.status == "ok" and np.isfinite(result.sim.scores(result.state, [0, 1])).all()
    assert jax.device_get(result.state.shared["share"]).min() < 0


def test_cohorts_smaller_than_the_rank_do_not_lower_it(tiny):
    state = trained(fr.build("gfcf", tiny, KEYS | {"participation": 0.15}), 4)
    assert_close(state.shared["V"].T @ state.shared["V"], np.eye(4), 1e-2)
